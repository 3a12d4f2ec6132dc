"""What is known of each value on the tape, whatever the model's input is.

A state is a compact tensor with the number that each channel always holds, or NaN where the
channel is live. So most operators carry it along by simply running on it. None means all live.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from prunus.base.nested import leaves
from prunus.base.private import schema
from prunus.coupling.structure import Group
from prunus.masks.units import Units, every
from prunus.tracing.algebra.axes import find
from prunus.tracing.tape import Node, Origin, Trait, Value

State = Tensor | None

LIVE = math.nan


class States:
    """``tensors`` are the model's, less those that it changes. Override ``apply``."""

    def __init__(self, units: Units, tensors: Mapping[str, Tensor]) -> None:
        self.units, self.tensors = units, tensors
        self._states: dict[Value, State] = {}

    def apply(self, node: Node) -> Sequence[State]:
        """The states of the operator's first outputs."""
        return ()

    def state(self, value: Value) -> State:
        if value not in self._states:
            node = value.source
            if node is None:
                self._set(value, self.exact(value))
            else:
                first = node.outputs[0]
                states = (
                    self.apply(node) if first.dtype.is_floating_point and all(first.shape) else ()
                )
                for index, each in enumerate(node.outputs):
                    self._set(each, states[index] if index < len(states) else None)
        return self._states[value]

    def filled(self, value: Value) -> Tensor:
        state = self.state(value)
        return full(value, LIVE) if state is None else state.to(_precision(value))

    def vector(self, value: Value, dim: int) -> Tensor:
        """The state of each position along one dimension, on the CPU."""
        state = uniform(self.filled(value), [dim]).flatten()
        return state.expand(value.shape[dim]).cpu().contiguous()

    def zero_units(self, value: Value, group: Group) -> Tensor:
        state = self.state(value)
        if state is None or group.atom not in self.units.atoms.of(value.axes):
            return every(group, False)
        return ~self.units.touched(value.axes, group, state != 0)

    def carried(self, x: Value, out: Value) -> State:
        """The state of ``x``, if it has the channels of ``out`` in the same order."""
        theirs = self.units.dims(out)
        axes = [find(out.axes[dim]) for dim in theirs]
        ours = [dim for dim in self.units.dims(x) if find(x.axes[dim]) in axes]
        state = self.state(x)
        if state is None or [find(x.axes[dim]) for dim in ours] != axes:
            return None
        # With two equal axes, a transpose would look like no change.
        state = uniform(state, ours if len(set(axes)) == len(axes) else [])
        sizes = dict(zip(theirs, (state.shape[dim] for dim in ours), strict=True))
        return state.reshape([sizes.get(dim, 1) for dim in range(len(out.shape))]).to(out.device)

    def exact(self, value: Value) -> Tensor | None:
        """The whole of a weight, or of something that is computed from weights alone."""
        node = value.source
        if node is None:
            return self.tensors.get(value.weight or "")
        # A lookup in a stack of weights shows only the one that this example chose.
        if value.origin is not Origin.WEIGHT or Trait.LOOKUP in node.traits or not _is_pure(node):
            return None
        given = {each: tensor for each in node.inputs if (tensor := self.exact(each)) is not None}
        if len(given) < len(set(node.inputs)):
            return None
        results = replay(node, lambda each: given[each] if each in given else _form_of(each))
        return results[node.outputs.index(value)] if results else None

    def _set(self, value: Value, state: State) -> None:
        self._states[value] = None
        if state is not None and state.is_floating_point() and state.numel():
            state = state.reshape([1] * (len(value.shape) - state.dim()) + [*state.shape])
            state = uniform(state, self.units.dims(value))
            self._states[value] = None if state.isnan().all() else state


def uniform(state: Tensor, kept: Sequence[int]) -> Tensor:
    """Reduce the other dimensions to length 1. What varies along them is live."""
    dims = [dim for dim, size in enumerate(state.shape) if size > 1 and dim not in kept]
    if not dims:
        return state
    low = state.amin(dims, keepdim=True)
    return torch.where(low == state.amax(dims, keepdim=True), low, LIVE)


def full(value: Value, number: float) -> Tensor:
    return torch.full([1] * len(value.shape), number, dtype=_precision(value), device=value.device)


def replay(node: Node, supply: Callable[[Value], Tensor]) -> list[Tensor]:
    """The operator's results on stand-ins, or none if it does not take them."""
    args, kwargs = node.arguments(supply)
    try:
        return leaves(node.func(*args, **kwargs), Tensor)
    except (RuntimeError, IndexError):
        return []


def _is_pure(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in node.func.tags
    was_overwritten = node.name == "alias" and len(node.inputs) > 1
    return not (is_random or was_overwritten or schema(node.func).is_mutable)


def _form_of(value: Value) -> Tensor:
    """For ``type_as`` and its like, which read no values of their second tensor."""
    return torch.empty((), dtype=value.dtype, device=value.device).expand(value.shape)


def _precision(value: Value) -> torch.dtype:
    return torch.float64 if value.dtype == torch.float64 else torch.float32
