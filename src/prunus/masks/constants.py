"""Forward over the tape: how each kind of operator turns constant channels into constant ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from prunus.coupling.structure import Group
from prunus.masks.linear import Linear
from prunus.masks.states import LIVE, State, States, full, replay
from prunus.masks.units import Units, along, every
from prunus.tracing.tape import Node, Origin, Role, Trait, Value

_FILLS = {"zeros": 0.0, "ones": 1.0}


class Constants(States):
    """With ``ignore_padding``, a constant comes out of a window as it does away from the border."""

    def __init__(self, units: Units, tensors: Mapping[str, Tensor], ignore_padding: bool) -> None:
        super().__init__(units, tensors)
        self.ignore_padding = ignore_padding
        self.layers: dict[Node, Linear] = {}

    def follow(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if layer := Linear.of(node, self.exact):
                self.layers[node] = layer
            # Views of weights wait until something asks for them.
            if node.outputs and node.outputs[0].origin is not Origin.WEIGHT:
                self.state(node.outputs[0])

    def apply(self, node: Node) -> Sequence[State]:
        if node in self.layers:
            return [self._linear(self.layers[node])]
        if node.role is Role.SOURCE:
            word = node.name.removeprefix("new_").removesuffix("_like")
            return [full(node.outputs[0], _FILLS.get(word, LIVE))]
        if all(self.state(value) is None for value in node.inputs):
            return ()
        match node.role:
            case Role.MOVEMENT:
                return self._movement(node)
            case Role.POINTWISE:
                return [self._pointwise(node)]
            case Role.NORM if node.name.endswith("_norm") and node.name != "_weight_norm":
                return [self._norm(node)]
            case Role.WINDOW | Role.REDUCTION:
                return [self._pooled(node)]
            case Role.ATTENTION:
                return [self._attention(node)]
            case Role.CONTRACTION:
                return [self._product(node)]
            case Role.RECURRENCE:
                return [self._recurrent(node, value) for value in node.outputs]
        return ()

    def _linear(self, layer: Linear) -> Tensor:
        x, out = self.vector(layer.x, layer.dim), layer.node.outputs[0]
        live = x.isnan() if layer.even or self.ignore_padding else x != 0
        result = layer.times(x.nan_to_num(0))
        if layer.bias is not None:
            result += layer.bias.to(result)
        result[layer.fed_by(live)] = LIVE
        return along(result, layer.dim, len(out.shape)).to(out.device)

    def _movement(self, node: Node) -> Sequence[State]:
        x, *others = node.inputs
        carried = [self.carried(x, out) for out in node.outputs]
        if Trait.LOOKUP in node.traits or not (others or any(state is None for state in carried)):
            return carried
        if node.name == "alias" or not all(v.dtype.is_floating_point for v in node.inputs):
            return ()
        return replay(node, lambda value: self.filled(value).expand(value.shape).clone())

    def _pointwise(self, node: Node) -> State:
        if Trait.SAME_VALUES in node.traits:
            return self.state(node.inputs[0])
        if node.name == "prelu":
            x, slope = map(self.filled, node.inputs)
            return torch.where(x < 0, x * along(slope, min(1, x.dim() - 1), x.dim()), x)
        if node.name == "glu":
            x = self.filled(node.inputs[0]).expand(node.inputs[0].shape)
            first, gate = x.chunk(2, node.argument("dim"))
            return torch.where(first == 0, 0, first * gate.sigmoid())
        numbers = [value for value in node.inputs if value.dtype != torch.bool]
        if (
            torch.Tag.nondeterministic_seeded in node.func.tags
            or any(value.dtype.is_complex for value in numbers)
            or len(node.inputs) > len(numbers) + 1
        ):
            return None
        device = node.outputs[0].device
        tensors = torch.broadcast_tensors(*(self.filled(value).to(device) for value in numbers))
        given = dict(zip(numbers, tensors, strict=True))

        def outcome(condition: bool) -> Tensor:
            flags = torch.full_like(tensors[0], condition, dtype=torch.bool)
            results = replay(node, lambda value: given.get(value, flags).clone())
            return results[0] if results else tensors[0] * LIVE

        result, live = outcome(False), torch.stack(tensors).isnan().any(0)
        if len(numbers) < len(node.inputs):
            live |= result != outcome(True)
        result = result.masked_fill(live, LIVE)
        for factor in {"mul": numbers, "div": node.inputs[:1]}.get(node.name, []):
            result = result.masked_fill(given[factor] == 0, 0) if factor in given else result
        return result

    def _norm(self, node: Node) -> State:
        x = self.filled(node.inputs[0])

        def given(name: str, default: float) -> Tensor:
            if (value := node.argument(name)) is None:
                return x.new_tensor(default)
            tensor = self.exact(value)
            tensor = x.new_tensor(LIVE) if tensor is None else tensor.to(x)
            return tensor if node.name in ("layer_norm", "rms_norm") else along(tensor, 1, x.dim())

        if node.name == "rms_norm":
            normal = torch.where(x == 0, x, LIVE)
        elif node.name == "layer_norm":
            normal = x * LIVE
        elif node.name == "group_norm":
            runs = self.vector(node.inputs[0], 1).to(x).view(node.argument("num_groups"), -1)
            normal = functional.layer_norm(runs, runs.shape[1:], eps=node.argument("eps"))
            normal = along(normal, 1, x.dim())
        elif node.mixed:  # a constant is its own mean
            normal = along(self.vector(node.inputs[0], 1).to(x) * 0, 1, x.dim())
        else:
            spread = (given("running_var", 1) + node.argument("eps")).sqrt()
            normal = (x - given("running_mean", 0)) / spread
        weight = given("weight", 1)
        return torch.where(weight == 0, 0, normal * weight) + given("bias", 0)

    def _pooled(self, node: Node) -> State:
        """Operators that combine positions, channel by channel."""
        state, name = self.carried(node.inputs[0], node.outputs[0]), node.name.lstrip("_")
        if state is None or self.units.atoms.of(node.summed + node.mixed):
            return None
        if Trait.KEEPS_CONSTANT in node.traits:
            return state
        survives = 0
        if name in ("pad", "constant_pad_nd"):
            if self.ignore_padding or node.argument("mode") not in (None, "constant"):
                return state
            survives = node.argument("value") or 0
        elif name.startswith("avg_pool") and not node.argument("divisor_override"):
            padded = any(node.argument("padding")) and node.argument("count_include_pad")
            if self.ignore_padding or not padded:
                return state
        elif Trait.KEEPS_ZERO not in node.traits:
            return None
        return torch.where(state == survives, state, LIVE)

    def _attention(self, node: Node) -> State:
        state, shape = self.state(node.inputs[2]), node.outputs[0].shape
        if state is None or state.dim() < 3 or state.shape[-3] in (1, shape[-3]):
            return state
        return state.repeat_interleave(shape[-3] // state.shape[-3], -3)

    def _product(self, node: Node) -> State:
        """Contractions other than plain layers."""
        out, groups = node.outputs[0], self.units.groups
        if node.name == "embedding":
            return self.carried(node.inputs[0], out)
        if node.name in ("matmul", "bmm") and _sums_to_one(node.inputs[0]):
            state = self.state(node.inputs[1])
            return state if state is not None and state.shape[-2:-1] == (1,) else None
        has_bias = node.name.startswith(("add", "badd")) or node.argument("bias")
        if has_bias or Trait.MULTIPLIES not in node.traits:
            return None

        def zero(group: Group) -> Tensor:
            return torch.stack([self.zero_units(value, group) for value in node.inputs]).any(0)

        return self._zero_at(
            out, [g for g in groups(out.axes) if g not in groups(node.summed)], zero
        )

    def _recurrent(self, node: Node, out: Value) -> State:
        """A unit that starts at zero and whose gates have no weights stays there."""
        starts = node.inputs[1 : node.inputs.index(node.weight)] if node.weight else []

        def zero(group: Group) -> Tensor:
            result = every(group, True)
            for value in (v for v in starts if group in self.units.groups(v.axes)):
                result &= self.zero_units(value, group)
            for value in node.inputs[1 + len(starts) :]:
                if group in self.units.groups(value.axes[:1]):
                    rows = self.vector(value, 0) != 0
                    result &= ~self.units.touched(value.axes[:1], group, rows)
            return result

        return self._zero_at(out, self.units.groups(out.axes[-1:]), zero)

    def _zero_at(self, out: Value, groups: list[Group], zero: Callable[[Group], Tensor]) -> State:
        result = full(out, LIVE)
        for group in groups:
            if (ids := self.units.ids(out.axes, group)) is not None:
                result = torch.where((zero(group)[ids] & (ids >= 0)).to(out.device), 0, result)
        return result


def _sums_to_one(value: Value) -> bool:
    """Whether these are attention's probabilities, under which a constant value stays itself."""
    node = value.source
    while (
        node and Trait.SAME_VALUES in node.traits and node.inputs[0].shape[-1:] == value.shape[-1:]
    ):
        node = node.inputs[0].source
    if node is None or node.name not in ("softmax", "_softmax"):
        return False
    return node.argument("dim") in (-1, len(node.inputs[0].shape) - 1)
