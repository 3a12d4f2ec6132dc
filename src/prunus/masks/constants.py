"""Forward over the tape: which channels hold the same number whatever the input is.

A value's state is a compact tensor with that number, or NaN where the channel is live. So most
operators carry it along by simply running on it. None means that every channel is live.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from prunus.algebra.axes import find
from prunus.masks.linear import Linear
from prunus.masks.units import Units, along, every
from prunus.structure import Group
from prunus.tracing.tape import Node, Origin, Role, Value, map_leaves

State = Tensor | None

LIVE = math.nan
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_LOOKUPS = ("select", "index", "index_select", "gather", "take_along_dim")
_RESAMPLING = ("max_pool", "adaptive", "upsample", "reflection_pad", "replication_pad", "roll")
_SCALES_ZERO = ("sum", "nansum")
_KEEPS_CONSTANT = ("mean", "nanmean", "amax", "amin", "max", "min", "median")
_FILLS = {"zeros": 0.0, "ones": 1.0}


class Constants:
    """``tensors`` are the model's, less any that it changes as it runs.

    With ``ignore_padding``, a convolution makes of a constant what it does away from the border.
    """

    def __init__(self, units: Units, tensors: Mapping[str, Tensor], ignore_padding: bool) -> None:
        self.units, self.tensors, self.ignore_padding = units, tensors, ignore_padding
        self.layers: dict[Node, Linear] = {}
        self._states: dict[Value, State] = {}

    def follow(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if layer := Linear.of(node, self.exact):
                self.layers[node] = layer
            # Views of weights wait until something asks for them.
            if node.outputs and node.outputs[0].origin is not Origin.WEIGHT:
                self._visit(node)

    def state(self, value: Value) -> State:
        if value not in self._states:
            if value.source:
                self._visit(value.source)
            else:
                self._set(value, self.exact(value))
        return self._states[value]

    def vector(self, value: Value, dim: int) -> Tensor:
        """The state of each position along one dimension, on the CPU."""
        state = _uniform(self._filled(value), [dim]).flatten()
        return state.expand(value.shape[dim]).to("cpu", _precision(value)).contiguous()

    def zero_units(self, value: Value, group: Group) -> Tensor:
        state = self.state(value)
        if state is None or group.atom not in self.units.atoms.of(value.axes):
            return every(group, False)
        return ~self.units.touched(value.axes, group, state != 0)

    def exact(self, value: Value) -> Tensor | None:
        """The whole of a weight, or of something that is computed from weights alone."""
        node = value.source
        if node is None:
            return self.tensors.get(value.weight or "")
        # A lookup in a stack of weights shows only the one that this example chose.
        if value.origin is not Origin.WEIGHT or node.name in _LOOKUPS or not _is_pure(node):
            return None
        given = {each: tensor for each in node.inputs if (tensor := self.exact(each)) is not None}
        if len(given) < len(set(node.inputs)):
            return None
        results = _replay(node, given.__getitem__)
        return results[node.outputs.index(value)] if results else None

    def _visit(self, node: Node) -> None:
        states: Sequence[State] = ()
        if node.outputs[0].dtype.is_floating_point and 0 not in node.outputs[0].shape:
            states = self._apply(node)
        for index, value in enumerate(node.outputs):
            self._set(value, states[index] if index < len(states) else None)

    def _set(self, value: Value, state: State) -> None:
        if state is not None and state.is_floating_point() and state.numel():
            state = state.reshape([1] * (len(value.shape) - state.dim()) + [*state.shape])
            state = _uniform(state, self.units.dims(value))
            self._states[value] = None if state.isnan().all() else state
        else:
            self._states[value] = None

    def _filled(self, value: Value) -> Tensor:
        state = self.state(value)
        if state is None:
            return _full(value, LIVE)
        return state.to(_precision(value))

    def _apply(self, node: Node) -> Sequence[State]:
        if node in self.layers:
            return [self._linear(self.layers[node])]
        if node.role is Role.SOURCE:
            word = node.name.removeprefix("new_").removesuffix("_like")
            return [_full(node.outputs[0], _FILLS.get(word, LIVE))]
        if all(self.state(value) is None for value in node.inputs):
            return ()
        match node.role:
            case Role.MOVEMENT:
                return self._movement(node)
            case Role.POINTWISE:
                return [self._pointwise(node)]
            case Role.NORM:
                return [self._norm(node)]
            case Role.WINDOW | Role.REDUCTION:
                return [self._pooled(node)]
            case Role.CONTRACTION | Role.ATTENTION:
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
        if not others or node.name in _LOOKUPS:
            carried = [self._carried(x, out) for out in node.outputs]
            if others or all(state is not None for state in carried):
                return carried
        if node.name == "alias" or not all(v.dtype.is_floating_point for v in node.inputs):
            return ()
        return _replay(node, lambda value: self._filled(value).expand(value.shape).clone())

    def _carried(self, x: Value, out: Value) -> State:
        """The state of ``x``, if ``out`` has the same channels in the same order."""
        ours, theirs = self.units.dims(x), self.units.dims(out)
        state = self.state(x)
        if state is None or [find(x.axes[d]) for d in ours] != [find(out.axes[d]) for d in theirs]:
            return None
        # With two equal axes, a transpose would look like no change.
        if len({find(x.axes[dim]) for dim in ours}) < len(ours):
            return _uniform(state, [])
        sizes = dict(zip(theirs, (state.shape[dim] for dim in ours), strict=True))
        return state.reshape([sizes.get(dim, 1) for dim in range(len(out.shape))]).to(out.device)

    def _pointwise(self, node: Node) -> State:
        if node.name in _DROPOUTS:
            return self.state(node.inputs[0])
        if torch.Tag.nondeterministic_seeded in node.func.tags:
            return None
        numbers = [value for value in node.inputs if value.dtype != torch.bool]
        if any(value.dtype.is_complex for value in numbers):
            return None
        given = {value: self._filled(value).to(node.outputs[0].device) for value in numbers}
        if node.name == "prelu":
            x, slope = (given[value] for value in node.inputs)
            return torch.where(x < 0, x * along(slope, min(1, x.dim() - 1), x.dim()), x)
        if node.name == "glu":
            x = node.inputs[0]
            given[x], dim = given[x].expand(x.shape), node.argument("dim")
            first, gate = given[x].chunk(2, dim)
            return torch.where(first == 0, 0, first * gate.sigmoid())
        given = dict(zip(given, torch.broadcast_tensors(*given.values()), strict=True))
        tensors = list(given.values())
        # A condition may go either way.
        outcomes = [
            _replay(node, lambda v: given[v].clone() if v in given else _like(tensors[0], side))  # noqa: B023
            for side in ([False, True] if len(numbers) < len(node.inputs) else [False])
        ]
        if not all(outcomes) or len(node.inputs) - len(numbers) > 1:
            return None
        result = _uniform(torch.stack([each[0] for each in outcomes]), range(1, 99))[0]
        result = result.masked_fill(torch.stack(tensors).isnan().any(0), LIVE)
        factors = {"mul": numbers, "div": node.inputs[:1]}.get(node.name, [])
        for factor in (given[value] for value in factors if value in given):
            result = result.masked_fill(factor == 0, 0)
        return result

    def _norm(self, node: Node) -> State:
        if node.name not in ("batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm"):
            return None
        x = self._filled(node.inputs[0])

        def given(name: str, default: float) -> Tensor:
            value = node.argument(name)
            if value is None:
                return x.new_tensor(default)
            # Their channels count even where they are frozen, so this is no compact state.
            tensor = self.exact(value)
            tensor = x.new_tensor(LIVE) if tensor is None else tensor.to(x)
            return tensor if node.name in ("layer_norm", "rms_norm") else along(tensor, 1, x.dim())

        if node.name == "rms_norm":
            normal = torch.where(x == 0, x, LIVE)
        elif node.name == "layer_norm":
            normal = x * LIVE
        elif node.name == "group_norm":
            channels = self.vector(node.inputs[0], 1).to(x).view(1, node.argument("num_groups"), -1)
            normal = torch.nn.functional.layer_norm(
                channels, channels.shape[-1:], eps=node.argument("eps")
            )
            normal = along(normal, 1, x.dim())
        elif node.mixed:
            normal = along(self.vector(node.inputs[0], 1).to(x) * 0, 1, x.dim())
        else:
            spread = (given("running_var", 1) + node.argument("eps")).sqrt()
            normal = (x - given("running_mean", 0)) / spread
        weight = given("weight", 1)
        return torch.where(weight == 0, 0, normal * weight) + given("bias", 0)

    def _pooled(self, node: Node) -> State:
        """Operators that combine positions, channel by channel."""
        state, name = self._carried(node.inputs[0], node.outputs[0]), node.name.lstrip("_")
        if state is None or self.units.atoms.of(node.summed + node.mixed):
            return None
        pads = "pad" in name and node.argument("mode") in (None, "constant")
        if name.startswith(_RESAMPLING) or name in _KEEPS_CONSTANT or (name == "pad" and not pads):
            return state
        if name.startswith("avg_pool"):
            padded = any(node.argument("padding")) and node.argument("count_include_pad")
            if not (padded and not self.ignore_padding) and not node.argument("divisor_override"):
                return state
        if node.role is Role.REDUCTION and name not in _SCALES_ZERO:
            return None
        if pads and self.ignore_padding:
            return state
        is_linear = name not in ("cumprod", "logcumsumexp") and not node.mixed
        fill = (node.argument("value") or 0) if pads else 0
        return torch.where(state == fill, state, LIVE) if is_linear else None

    def _product(self, node: Node) -> State:
        """Contractions other than plain layers."""
        out = node.outputs[0]
        if node.name == "embedding":
            return self._carried(node.inputs[0], out)
        if node.role is Role.ATTENTION:
            state = self.state(node.inputs[2])
            if state is None or state.dim() < 3 or state.shape[-3] in (1, out.shape[-3]):
                return state
            return state.repeat_interleave(out.shape[-3] // state.shape[-3], -3)
        if node.name in ("matmul", "bmm") and _sums_to_one(node.inputs[0]):
            state = self.state(node.inputs[1])
            return state if state is not None and state.shape[-2:-1] == (1,) else None
        if node.mixed or node.name.startswith(("add", "badd")) or node.argument("bias"):
            return None
        carried = [
            g for g in self.units.groups(out.axes) if g not in self.units.groups(node.summed)
        ]
        return self._zero_at(
            out, carried, lambda g: torch.stack([self.zero_units(v, g) for v in node.inputs]).any(0)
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
        result = _full(out, LIVE)
        for group in groups:
            if (ids := self.units.ids(out.axes, group)) is not None:
                result = torch.where((zero(group)[ids] & (ids >= 0)).to(out.device), 0, result)
        return result


def _sums_to_one(value: Value) -> bool:
    """Whether these are attention's probabilities, under which a constant value stays itself."""
    node, same = value.source, ("to", "_to_copy", "type_as", "view", "reshape", "contiguous")
    while (
        node and node.name in (*same, "dropout") and node.inputs[0].shape[-1:] == value.shape[-1:]
    ):
        node = node.inputs[0].source
    if node is None or node.name not in ("softmax", "_softmax"):
        return False
    return node.argument("dim") in (-1, len(node.inputs[0].shape) - 1)


def _uniform(state: Tensor, kept: Sequence[int]) -> Tensor:
    """Reduce the other dimensions to length 1. What varies along them is live."""
    dims = [dim for dim, size in enumerate(state.shape) if size > 1 and dim not in kept]
    if not dims:
        return state
    low = state.amin(dims, keepdim=True)
    return torch.where(low == state.amax(dims, keepdim=True), low, LIVE)


def _replay(node: Node, supply: Callable[[Value], Tensor]) -> list[Tensor]:
    """The operator's results on stand-ins, or none if it does not take them."""
    args, kwargs = node.arguments(supply)
    results: list[Tensor] = []
    try:
        map_leaves(node.func(*args, **kwargs), Tensor, results.append)
    except (RuntimeError, IndexError):
        return []
    return results


def _is_pure(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in node.func.tags
    was_overwritten = node.name == "alias" and len(node.inputs) > 1
    return not (is_random or was_overwritten or node.func._schema.is_mutable)


def _precision(value: Value) -> torch.dtype:
    return torch.float64 if value.dtype == torch.float64 else torch.float32


def _full(value: Value, number: float) -> Tensor:
    return torch.full([1] * len(value.shape), number, dtype=_precision(value), device=value.device)


def _like(tensor: Tensor, flag: bool) -> Tensor:
    return torch.full_like(tensor, flag, dtype=torch.bool)
