"""LSTM, GRU and plain recurrent layers, and packed sequences."""

from __future__ import annotations

from prunus.tracing.algebra.axes import Axis, concat
from prunus.tracing.operator_call import OperatorCall
from prunus.tracing.rules.table import rule
from prunus.tracing.tape import Role, Value


def _states(op: OperatorCall) -> list[Value]:
    return [op["hx"]] if isinstance(op["hx"], Value) else list(op["hx"])


def _gates(
    op: OperatorCall, tensors: list[Value], features: Axis, state: Axis, hidden: Axis
) -> None:
    """Couple the input weight, the recurrent weight and their biases: one run of rows a gate."""
    op.unify(tensors[0].axes[1], features)
    op.unify(tensors[1].axes[1], state)
    for tensor in tensors:
        op.unify(tensor.axes[0], concat([hidden] * (tensor.shape[0] // hidden.size)))


def _describe(
    op: OperatorCall, weights: list[Value], states: list[Value], steps: tuple[Axis, ...]
) -> None:
    node, widths = op.node, tuple(state.axes[-1] for state in states)
    node.weight, node.made, node.summed = weights[0], widths, (op.x.axes[-1], *widths)
    node.macs = tuple((*steps, *weight.axes) for weight in weights if len(weight.shape) == 2)


@rule(Role.RECURRENCE, "lstm gru rnn_tanh rnn_relu")
def recurrent(op: OperatorCall) -> None:
    states = _states(op)
    state, hidden = states[0].axes[-1], states[-1].axes[-1]  # they differ under a projection
    directions, weights = 1 + op["bidirectional"], op["params"]
    each = len(weights) // (op["num_layers"] * directions)
    joined = concat([state] * directions)
    for index in range(0, len(weights), each):
        tensors = list(weights[index : index + each])
        if each % 2:
            projection = tensors.pop()
            op.unify(projection.axes[0], state)
            op.unify(projection.axes[1], hidden)
        _gates(op, tensors, op.x.axes[-1] if index < each * directions else joined, state, hidden)
    if each % 2:
        op.shape_env.note(op.width(hidden) - op.width(state), ">")
    else:
        op.unify(state, hidden)
    for value in (op.x, *states):
        op.freeze(value.axes[:-1])
    op.out.axes = (*op.x.axes[:-1], joined)
    for value, given in zip(op.node.outputs[1:], states, strict=True):
        value.axes = given.axes
    _describe(op, weights, states, op.x.axes[:-1])


@rule(Role.RECURRENCE, "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(op: OperatorCall) -> None:
    states = _states(op)
    weights = op.node.inputs[1 + len(states) :]
    batch = op.unify(op.x.axes[0], *(state.axes[0] for state in states))
    hidden = op.unify(*(state.axes[-1] for state in states))
    _gates(op, weights, op.x.axes[-1], hidden, hidden)
    for value in op.node.outputs:
        value.axes = (batch, hidden)
    _describe(op, weights, states, (batch,))


@rule(Role.MOVEMENT, "_pack_padded_sequence _pad_packed_sequence")
def packing(op: OperatorCall) -> None:
    features = min(len(op.x.shape), len(op.out.shape)) - 1
    data, result = (
        [None] * (len(value.shape) - features) + list(range(features)) for value in (op.x, op.out)
    )
    op.couple([(op.x, data), (op.node.inputs[1], [None])], result, [None])
