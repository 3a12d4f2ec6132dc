"""Indices that the model computes, as a router does for its experts.

Such a value ``refers`` to the axis that it was chosen along. Units of that axis can still be
removed, as long as the indices are only moved around, counted and used for lookups.
"""

from __future__ import annotations

from prunus.tracing.algebra.axes import Axis, concat, frozen
from prunus.tracing.algebra.polynomial import Polynomial
from prunus.tracing.branches import plain
from prunus.tracing.operator_call import OperatorCall, replaced
from prunus.tracing.rules.elementwise import along
from prunus.tracing.rules.table import freeze_all, rule
from prunus.tracing.sizes import Size
from prunus.tracing.tape import Role, Trait

_COUNTS = ("histc", "bincount")


@rule(Role.REDUCTION, "topk sort argsort")
def ranking(op: OperatorCall) -> None:
    if not op.x.shape:
        return
    dim = op.dim()
    axis, size = op.x.axes[dim], op.out.shape[dim]
    if op.node.name == "topk":
        op.shape_env.note(op.width(axis) - Polynomial.constant(size), ">=")
    else:
        op.freeze([axis])
    for value in op.node.outputs:
        value.axes = replaced(op.x.axes, dim, op.fixed(size))
    op.node.mixed, op.node.outputs[-1].refers = (axis,), axis
    if op.node.name != "topk":  # sorting only brings equal indices together
        op.followed.append(op.x)
        op.out.refers = op.out.refers or op.x.refers


def _classes(op: OperatorCall, name: str, size: int) -> Axis:
    """The axis that has one entry for each index."""
    named, count = op.x.refers, op.size(name)
    if named is None or frozen(named) or size < named.size or plain(count) != size:
        op.shape_env.pin(count, "it is a number of classes")
        return op.fixed(size)
    op.followed.append(op.x)
    op.node.chosen = (named,)
    return op.require(concat([named, op.fixed(size - named.size)]), count)


@rule(Role.REDUCTION, "one_hot")
def one_hot(op: OperatorCall) -> None:
    op.out.axes = (*op.x.axes, _classes(op, "num_classes", op.out.shape[-1]))


@rule(Role.REDUCTION, "histc bincount")
def histogram(op: OperatorCall) -> None:
    freeze_all(op)
    size = op.out.shape[0]
    if op.node.name == "bincount":
        op.out.axes = (_classes(op, "minlength", size),)
    elif op["min"] == 0 and op["max"] in (size - 1, size):
        op.out.axes = (_classes(op, "bins", size),)
        spare = Polynomial.constant(size - int(op["max"]))
        op.shape_env.note(
            op.width(*op.out.axes) - spare - op.shape_env.formula(op.size("max")), "=="
        )


@rule(Role.WINDOW, "cumsum", Trait.KEEPS_ZERO)
def offsets(op: OperatorCall) -> None:
    source = op.x.source
    while source and source.role is Role.MOVEMENT and source.inputs[0].shape == op.x.shape:
        source = source.inputs[0].source
    if source and source.name in _COUNTS:  # where each run of the sorted indices ends
        op.out.axes = op.node.chosen = op.x.axes
    else:
        along(op)


@rule(Role.REDUCTION, "nonzero")
def hits(op: OperatorCall) -> None:
    if len(op.x.shape) != 1:
        return freeze_all(op)
    op.out.axes, op.out.refers = tuple(map(op.fixed, op.out.shape)), op.x.axes[0]
    op.node.mixed = op.x.axes
    return None


def follow_indices(op: OperatorCall) -> None:
    """After the operator's own rule: pass on what indices refer to, or freeze it."""
    node = op.node
    for value in node.inputs:
        named = value.refers
        if named is None or value in op.followed or frozen(named):
            continue
        if node.role is Role.MOVEMENT and value is op.x and _is_only_data(op):
            for output in node.outputs:
                output.refers = named
        elif not _is_bound_check(op, named) and op.size_arguments.index is not value:
            op.freeze([named], f"{node.name} uses indices into it as numbers")


def _is_only_data(op: OperatorCall) -> bool:
    return len(op.node.inputs) == 1 or Trait.LOOKUP in op.node.traits


def _is_bound_check(op: OperatorCall, named: Axis) -> bool:
    """A comparison with the number of units, which tells real indices from the spare one."""
    if op.node.name not in ("eq", "ne", "ge", "lt") or not isinstance(op["other"], int):
        return False
    count = op.size("other")
    if not isinstance(count, Size) or named.size - plain(count) not in (0, 1):
        return False
    op.require(op.cut(named, [plain(count), named.size - plain(count)])[0], count)
    return True
