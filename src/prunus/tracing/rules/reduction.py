"""Reductions and norms: the order of units does not matter to them, but their number does."""

from __future__ import annotations

from prunus.tracing.algebra.axes import ONE, product
from prunus.tracing.operator_call import OperatorCall, trailing
from prunus.tracing.rules.elementwise import pointwise
from prunus.tracing.rules.table import rule
from prunus.tracing.tape import Role, Trait


@rule(Role.REDUCTION, "sum", Trait.KEEPS_ZERO)
@rule(
    Role.REDUCTION, "mean nanmean amax amin max min median", Trait.KEEPS_ZERO | Trait.KEEPS_CONSTANT
)
@rule(
    Role.REDUCTION,
    """nansum prod aminmax var std var_mean std_mean logsumexp norm linalg_vector_norm
    frobenius_norm any all count_nonzero argmax argmin""",
)
def reduce(op: OperatorCall) -> None:
    dims = op.dims()
    gone = tuple(op.x.axes[dim] for dim in dims)
    keeps = len(op.out.shape) == len(op.x.shape)
    for value in op.node.outputs:
        result = (ONE if dim in dims else axis for dim, axis in enumerate(op.x.axes))
        value.axes = tuple(axis for dim, axis in enumerate(result) if keeps or dim not in dims)
    if op.node.name == "sum":
        op.node.summed = gone
    else:
        op.node.mixed = gone
    picks = op.node.name in ("max", "min", "median") and len(op.node.outputs) == 2
    if picks or op.node.name in ("argmax", "argmin"):
        op.node.outputs[-1].refers = product(gone)


@rule(Role.REDUCTION, "cosine_similarity")
def similarity(op: OperatorCall) -> None:
    labels = list(range(-max(len(value.shape) for value in op.node.inputs), 0))
    gone = labels.pop(op["dim"])
    op.node.mixed = (op.couple([(x, trailing(x)) for x in op.node.inputs], labels)[gone],)


@rule(Role.REDUCTION, "cdist")
def pairwise(op: OperatorCall) -> None:
    first, second = op.node.inputs
    inputs = [
        (first, [*trailing(first, 2), "a", "at"]),
        (second, [*trailing(second, 2), "b", "at"]),
    ]
    op.node.mixed = (op.couple(inputs, [*trailing(op.out, 2), "a", "b"])["at"],)


@rule(Role.REDUCTION, "mse_loss l1_loss smooth_l1_loss huber_loss")
def distance(op: OperatorCall) -> None:
    op.node.mixed = tuple(op.couple([(x, trailing(x)) for x in op.node.inputs]).values())
    if op.out.shape:
        pointwise(op)


@rule(Role.NORM, "softmax log_softmax _softmax _log_softmax _safe_softmax")
def softmax(op: OperatorCall) -> None:
    op.out.axes = op.x.axes
    op.node.mixed = tuple(op.x.axes[dim] for dim in op.dims())


@rule(Role.NORM, "layer_norm rms_norm")
def layer_norm(op: OperatorCall) -> None:
    pointwise(op)
    sizes = op.sizes("normalized_shape")
    op.node.mixed = tuple(map(op.require, op.x.axes[-len(sizes) :], sizes))


def _per_channel(op: OperatorCall) -> None:
    op.unify(op.x.axes[1], *(product(value.axes) for value in op.node.inputs[1:]))
    op.out.axes = op.x.axes


@rule(Role.NORM, "batch_norm", Trait.AFFINE)
@rule(Role.NORM, "instance_norm")
def batch_norm(op: OperatorCall) -> None:
    _per_channel(op)
    if op["training"] or op["use_input_stats"]:
        op.node.mixed = op.x.axes[2:] + (op.x.axes[:1] if op["training"] else ())


@rule(Role.NORM, "group_norm")
def group_norm(op: OperatorCall) -> None:
    _per_channel(op)
    groups, inner = op.split(op.x.axes[1], op.x.shape[1] // op["num_groups"])
    op.require(groups, op.size("num_groups"))
    op.node.mixed = (inner, *op.x.axes[2:])


@rule(Role.NORM, "_weight_norm")
def weight_norm(op: OperatorCall) -> None:
    pointwise(op)
    op.node.mixed = op.x.axes  # a row of zeros has no direction
