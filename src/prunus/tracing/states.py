"""Recurrent state that goes into or out of the model. Its width may change, if the user asks."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from torch import Tensor

from prunus.tracing.algebra.axes import Axis, Reason, find, freeze, unify
from prunus.tracing.recorder import Recorder
from prunus.tracing.tape import Node, Role, Run, Tape, Trait, Value

_USED = Reason("it is a recurrent state that comes from outside, where other code may use it")


def origin_of(value: Value) -> Value:
    """What a value is a view, a piece or a copy of."""
    while value.source and value.source.role is Role.MOVEMENT:
        value = value.source.inputs[0]
    return value


def free_given_state(recorder: Recorder, state: Tensor) -> Tensor:
    """A state from outside is frozen. Its layer gets it with a width of its own, for now."""
    origin = origin_of(recorder.value(state))
    if origin.source or origin.weight:
        return state
    alias = state.detach()
    value = replace(recorder.value(alias), source=None)
    value.axes = (*value.axes[:-1], Axis(value.shape[-1]))
    recorder.values[alias] = value
    recorder.run.given_states.append((origin, value.axes[-1]))
    return alias


def fixed_output_axes(tape: Tape, output: Value) -> list[Axis]:
    """The axes of one of the model's outputs that must stay. Others are noted as states."""
    origin = origin_of(output)
    node = origin.source
    width = None
    if node and node.role is Role.RECURRENCE:
        states = node.outputs if node.name.endswith("_cell") else node.outputs[1:]
        width = find(origin.axes[-1]) if origin in states else None
    fixed = [axis for axis in output.axes if find(axis) is not width]
    if width and len(fixed) < len(output.axes):
        tape.states.append(width)
    return [*fixed, *filter(None, [output.refers])]


def follow_given_states(tape: Tape, run: Run) -> None:
    """A given state may shrink if it is an argument that only recurrent layers compute with."""
    widths: dict[Value, list[Axis]] = defaultdict(list)
    for given, width in run.given_states:
        widths[given].append(width)
    for given, axes in widths.items():
        is_free = given in run.inputs and not any(_computes(node, given) for node in run.nodes)
        for axis in axes:
            if is_free and axis.size == axes[0].size:
                unify(axis, axes[0], _USED)
                tape.states.append(axis)
            else:
                freeze(axis, _USED)


def _computes(node: Node, given: Value) -> bool:
    """Whether the operator does more with it than to move it."""
    if node.role is Role.MOVEMENT and (len(node.inputs) == 1 or Trait.LOOKUP in node.traits):
        return False
    return any(origin_of(value) is given for value in node.inputs)
