"""The channels whose size is free: one tensor may make them larger if others make up for it.

Each output of a layer or of a norm's weight gets a number, which follows it along the tape through
whatever lets a factor pass, to the layers that sum over it. A channel that meets anything else is
stuck. So the factors change nothing that the model computes.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from prunus.base.private import schema
from prunus.calibration.watching import View
from prunus.coupling.matrices import LinearMap, is_transposed, linear_map
from prunus.quantization.views import filled_like, is_view, replay, view_of
from prunus.tracing.tape import Node, Role, Run, Tape, Trait, Value

# Tensors of channel numbers broadcast to what they describe. 0 stands for no channel.
NONE = torch.zeros((), dtype=torch.int32, device="cpu")


@dataclass(frozen=True)
class Channels:
    sources: list[range]  # the channels that one operator makes
    is_free: Tensor  # by channel
    makers: dict[str, Tensor]  # for a tensor, the channel that each element is a factor of
    users: dict[str, Tensor]  # for a layer's weight, the channel that each element multiplies
    inputs: dict[str, Tensor]  # for a layer's weight, the channels of its activation in order


def find_channels(tape: Tape, parameters: Mapping[str, Tensor], held: Collection[str]) -> Channels:
    """No channel is free that would change one of the ``held`` parameters."""
    walk = _Walk(parameters)
    runs = [run for run in tape.runs if run.finished]
    for run in runs:
        walk.follow(run)
    read = walk.made.keys() | {name for name in parameters if parameters[name].numel() < 2}
    walk.stick_near(runs, parameters.keys() - read)
    makers, users = walk.merged(walk.made, held), walk.merged(walk.used, held)
    is_free = torch.zeros(walk.count, dtype=torch.bool, device="cpu")
    for numbers in users.values():
        is_free[numbers.flatten()] = True
    for numbers in (NONE, *walk.stuck):
        is_free[numbers.flatten()] = False
    return Channels(list(walk.sources.values()), is_free, makers, users, walk.inputs)


# For each tensor, the numbers that each operator which reads it gives to the part that it reads.
Claims = dict[str, list[tuple[View | None, Tensor]]]


class _Walk:
    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters, self.count = parameters, 1
        self.sources: dict[View, range] = {}
        self.numbers: dict[Value, Tensor] = {}
        self.stuck: list[Tensor] = []
        self.made: Claims = defaultdict(list)
        self.used: Claims = defaultdict(list)
        self.inputs: dict[str, Tensor] = {}
        # What the present operator claims of its own parameters.
        self._makes: dict[Value, Tensor] = {}
        self._uses: dict[Value, Tensor] = {}

    def follow(self, run: Run) -> None:
        last = next((node for node in reversed(run.nodes) if node.activation), None)
        for node in run.nodes:
            if is_view(node):
                continue
            self._makes, self._uses = {}, {}
            layer = linear_map(node)
            # What the last layer takes is often read as the model's features.
            passed = self._layer(node, layer) if layer and node is not last else self._other(node)
            self._stick([value for value in node.inputs if value not in passed])
            if len(set(node.inputs)) < len(node.inputs) and node.role is not Role.MOVEMENT:
                self._stick(node.inputs)  # as in x * x, where a factor would count twice
            for value in node.inputs:
                if value.weight in self.parameters:
                    self._claim(self.made, value, self._makes.get(value, NONE))
                    self._claim(self.used, value, self._uses.get(value, NONE))
        self._stick(run.outputs + run.read_out)

    def stick_near(self, runs: list[Run], unread: Collection[str]) -> None:
        """The code that reads such a tensor did not run. It lies in the nearest module that did."""
        ran = {scope.name for run in runs for scope in run.scopes}
        modules = set()
        for name in unread:
            while name not in ran:
                name = name.rpartition(".")[0]
            modules.add(name)
        for run in runs:
            for scope in run.scopes:
                if scope.name in modules or (scope.parent and scope.parent.name in modules):
                    self._stick(scope.inputs + scope.outputs)
            for node in run.nodes:
                if node.scope.name in modules:
                    self._stick(node.inputs)

    def merged(self, claims: Claims, held: Collection[str]) -> dict[str, Tensor]:
        """One tensor of numbers for each parameter. Channels are stuck where reads disagree."""
        found = {}
        for name, own in claims.items():
            if not any(numbers.any() for _, numbers in own):
                continue
            whole = filled_like(self.parameters[name], -1)
            agree = name not in held and all(_write(whole, *claim) for claim in own)
            if agree and whole.min() >= 0:
                found[name] = _compact(whole)
            else:
                self.stuck += [numbers for _, numbers in own]
        return found

    def _stick(self, values: list[Value]) -> None:
        self.stuck += [self.numbers[value] for value in values if value in self.numbers]

    def _claim(self, claims: Claims, value: Value, numbers: Tensor) -> None:
        own, view = claims[str(value.weight)], view_of(value, self.parameters)
        if not any(view == other and torch.equal(numbers, theirs) for other, theirs in own):
            own.append((view, numbers))

    def _make(self, out: Value, dim: int, factors: Mapping[Value, int]) -> None:
        """``out`` is proportional, along ``dim``, to these parameters along theirs."""
        size = out.shape[dim]
        views = [view_of(value, self.parameters) for value in factors]
        fits = all(value.shape[own] == size for value, own in factors.items())
        if views[0] is None or not all(views) or not fits:
            return
        if views[0] not in self.sources:
            self.sources[views[0]] = range(self.count, self.count + size)
            self.count += size
        source = self.sources[views[0]]
        numbers = torch.arange(source.start, source.stop, dtype=torch.int32, device="cpu")
        self.numbers[out] = _along(numbers, dim, out)
        self._makes = {value: _along(numbers, own, value) for value, own in factors.items()}

    def _layer(self, node: Node, layer: LinearMap) -> list[Value]:
        """Returns the inputs whose channels are accounted for, as the methods below do."""
        x, weight, out = node.activation, node.weight, node.outputs[0]
        assert x and weight
        is_convolution = node.name.startswith("conv")
        is_plain = len(weight.shape) == 2 and not layer.weight_dims.stack
        if not (is_plain or is_convolution) or len(layer.input_dims.features) > 1:
            return []
        columns = layer.weight_dims.features[0] % len(weight.shape)
        factors = {weight: 1 - columns} | ({node.bias: -1} if node.bias else {})
        self._make(out, layer.output_dims.features[0], factors)
        dim, numbers = layer.input_dims.features[0], self.numbers.get(x)
        if numbers is None or weight.weight not in self.parameters:
            return []
        if not numbers.numel() == numbers.shape[dim] == x.shape[dim]:
            return []
        self.inputs.setdefault(str(weight.weight), numbers.flatten())
        if layer.groups == 1 or is_transposed(node):
            self._uses = {weight: _along(numbers, columns, weight)}
        else:
            rows = numbers.view(layer.groups, -1)
            rows = rows.repeat_interleave(weight.shape[0] // layer.groups, 0)
            self._uses = {weight: rows.view(*rows.shape, *[1] * (len(weight.shape) - 2))}
        return [x]

    def _other(self, node: Node) -> list[Value]:
        if not node.outputs or not node.outputs[0].dtype.is_floating_point:
            return []
        if node.role is Role.NORM:
            self._norm(node)
            return []
        if node.name == "mul" and self._gain(node):
            return []
        carriers = [value for value in node.inputs if value in self.numbers]
        if not carriers:
            return []
        if node.role is Role.MOVEMENT:
            return self._move(node)
        if node.role is Role.ATTENTION:
            return self._mix(node, node.inputs[2])
        if node.name in ("matmul", "bmm") and not node.weight:
            return self._mix(node, node.inputs[1])
        if node.name == "mul":
            return self._keep(node, carriers[-1])
        return self._keep(node, node.inputs[0]) if _keeps_factor(node) else []

    def _norm(self, node: Node) -> None:
        weight, bias = node.argument("weight"), node.argument("bias")
        if weight and len(weight.shape) == 1:
            dim = -1 if node.argument("normalized_shape") else 1
            self._make(node.outputs[0], dim, {each: 0 for each in (weight, bias) if each})

    def _gain(self, node: Node) -> bool:
        """A product with a learned vector, as a norm that is written out ends in."""
        learned = [value for value in node.inputs if value.weight in self.parameters]
        if len(learned) != 1 or not learned[0].shape:
            return False
        shape = learned[0].shape
        if max(shape) == math.prod(shape) > 1:
            dim = shape.index(max(shape)) - len(shape)
            self._make(node.outputs[0], dim, {learned[0]: dim})
        return node.outputs[0] in self.numbers

    def _move(self, node: Node) -> list[Value]:
        is_join = node.name in ("cat", "concat", "concatenate", "stack")
        if schema(node.func).is_mutable or (len(node.inputs) > 1 and not is_join):
            return []
        if node.name == "as_strided":  # it depends on how its input lies in memory
            return []
        moved = replay(node, lambda value: self.numbers.get(value, NONE).expand(value.shape))
        for out, numbers in zip(node.outputs, moved, strict=True):
            if numbers.numel():
                self.numbers[out] = _compact(numbers)
        return node.inputs

    def _mix(self, node: Node, values: Value) -> list[Value]:
        """Attention averages its values over the positions."""
        numbers, out = self.numbers.get(values), node.outputs[0]
        if numbers is None or not 2 <= numbers.dim() == len(out.shape) or numbers.shape[-2] > 1:
            return []
        if numbers.dim() > 2 and numbers.shape[-3] > 1:  # several heads may share their values
            numbers = numbers.repeat_interleave(out.shape[-3] // numbers.shape[-3], -3)
        self.numbers[out] = numbers
        return [values]

    def _keep(self, node: Node, x: Value) -> list[Value]:
        """Each channel of ``x`` stays on its own axis."""
        numbers, out = self.numbers.get(x), node.outputs[0]
        if numbers is None:
            return []
        shape = [1] * len(out.shape)
        for dim, size in enumerate(numbers.shape):
            places = [at for at, axis in enumerate(out.axes) if axis is x.axes[dim]]
            if node.role is Role.POINTWISE:
                places = [dim - numbers.dim()]
            if size > 1 and len(places) != 1:
                return []
            if size > 1:
                shape[places[0]] = size
        self.numbers[out] = numbers.reshape(shape)
        return [x]


def _keeps_factor(node: Node) -> bool:
    if node.role is Role.REDUCTION:
        return Trait.KEEPS_ZERO in node.traits
    is_rounded = node.argument("rounding_mode") is not None
    return bool(node.traits & (Trait.KEEPS_FACTOR | Trait.SAME_VALUES)) and not is_rounded


def _along(numbers: Tensor, dim: int, value: Value) -> Tensor:
    shape = [1] * len(value.shape)
    shape[dim] = -1
    return numbers.view(shape)


def _compact(numbers: Tensor) -> Tensor:
    """With size 1 in each dimension along which nothing changes."""
    for dim in range(numbers.dim()):
        first = numbers.narrow(dim, 0, 1)
        if not numbers.stride(dim) or torch.equal(numbers, first.expand_as(numbers)):
            numbers = first
    return numbers.clone(memory_format=torch.contiguous_format)


def _write(whole: Tensor, view: View | None, numbers: Tensor) -> bool:
    """False if another read has given this part other numbers."""
    if view is None or any(
        n > 1 and not step for n, step in zip(view.shape, view.stride, strict=True)
    ):
        return False
    part = view.of(whole)
    if part.max() >= 0 and ((part >= 0) & (part != numbers)).any():
        return False
    part.copy_(numbers)
    return True
