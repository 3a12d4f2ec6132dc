"""Operators that rearrange values: views, copies, splits and joins."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

from prunus.tracing.algebra.axes import ONE, Axis, concat, find, product
from prunus.tracing.algebra.polynomial import WHOLE, Polynomial
from prunus.tracing.branches import plain
from prunus.tracing.operator_call import OperatorCall, replaced
from prunus.tracing.rules.table import freeze_all, rule
from prunus.tracing.sizes import Size
from prunus.tracing.tape import Role, Trait


@rule(
    Role.MOVEMENT,
    """alias clone contiguous to _to_copy type_as lift_fresh lift_fresh_copy pin_memory
    _autocast_to_reduced_precision _autocast_to_full_precision""",
    Trait.SAME_VALUES,
)
@rule(Role.MOVEMENT, "_to_sparse _to_sparse_csr _to_dense")
@rule(Role.MOVEMENT, "detach requires_grad resolve_conj resolve_neg _conj conj")
def same(op: OperatorCall) -> None:
    op.out.axes = op.x.axes


def regroup(op: OperatorCall, before: Sequence[Axis], shape: Sequence[int]) -> tuple[Axis, ...]:
    """The axes of the same elements under another shape."""
    before, sizes = list(before), list(shape)
    left: list[Axis] = []
    right: list[Axis] = []
    while before and sizes and before[-1].size == sizes[-1]:
        right.insert(0, before.pop())
        sizes.pop()
    while before and sizes and before[0].size == sizes[0]:
        left.append(before.pop(0))
        sizes.pop(0)
    rest = product(before)
    if rest.size == 0 or rest.size != math.prod(sizes):
        op.freeze(before, "it is reshaped in an empty tensor")
        return (*left, *map(op.fixed, sizes), *right)
    for size in reversed(sizes):
        rest, axis = op.split(rest, size)
        right.insert(0, axis)
    return (*left, *right)


@rule(Role.MOVEMENT, "view reshape _unsafe_view", Trait.SAME_VALUES)
def reshape(op: OperatorCall) -> None:
    op.out.axes = regroup(op, op.x.axes, op.out.shape)
    for axis, size in zip(op.out.axes, op.sizes("size" if op["shape"] is None else "shape")):  # noqa: B905
        op.require(axis, size)


rule(Role.OPAQUE, "view.dtype")(freeze_all)


@rule(Role.MOVEMENT, "view_as reshape_as", Trait.SAME_VALUES)
def reshape_as(op: OperatorCall) -> None:
    op.out.axes = regroup(op, op.x.axes, op.out.shape)
    for axis, other in zip(op.out.axes, op["other"].axes, strict=True):
        op.shape_env.note(op.width(axis) - op.width(other), "==")


@rule(Role.MOVEMENT, "flatten ravel unsqueeze", Trait.SAME_VALUES)
def flatten(op: OperatorCall) -> None:
    op.out.axes = regroup(op, op.x.axes, op.out.shape)


@rule(Role.MOVEMENT, "squeeze", Trait.SAME_VALUES)
def squeeze(op: OperatorCall) -> None:
    flatten(op)
    for dim in op.dims():
        if op.x.shape[dim] > 1:  # at a count of 1 it would vanish too
            op.shape_env.note(op.width(op.x.axes[dim]) - Polynomial.constant(1), ">")


@rule(Role.MOVEMENT, "unflatten", Trait.SAME_VALUES)
def unflatten(op: OperatorCall) -> None:
    dim, sizes = op.dim(), op.sizes("sizes")
    parts = regroup(op, [op.x.axes[dim]], op.out.shape[dim : dim + len(sizes)])
    op.out.axes = replaced(op.x.axes, dim, *map(op.require, parts, sizes))


@rule(Role.MOVEMENT, "permute")
def permute(op: OperatorCall) -> None:
    op.out.axes = tuple(op.x.axes[dim] for dim in op["dims"])


@rule(Role.MOVEMENT, "transpose")
def transpose(op: OperatorCall) -> None:
    order = list(op.x.axes)
    if order:
        first, second = op["dim0"], op["dim1"]
        order[first], order[second] = order[second], order[first]
    op.out.axes = tuple(order)


@rule(Role.MOVEMENT, "t numpy_T")
def reverse(op: OperatorCall) -> None:
    op.out.axes = op.x.axes[::-1]


@rule(Role.MOVEMENT, "expand broadcast_to")
def expand(op: OperatorCall) -> None:
    op.out.axes = tuple(
        op.new_axis(size) if axis.size == 1 and plain(size) != -1 else op.require(axis, size)
        for axis, size in zip(_padded(op), op.sizes("size"), strict=True)
    )


@rule(Role.MOVEMENT, "expand_as")
def expand_as(op: OperatorCall) -> None:
    result = []
    for axis, other in zip(_padded(op), op["other"].axes, strict=True):
        result.append(Axis(other.size) if axis.size == 1 else axis)
        op.shape_env.note(op.width(result[-1]) - op.width(other), "==")
    op.out.axes = tuple(result)


@rule(Role.MOVEMENT, "broadcast_tensors")
def broadcast(op: OperatorCall) -> None:
    labels = [range(-len(value.shape), 0) for value in op.node.inputs]
    whole = range(-len(op.out.shape), 0)
    op.couple(zip(op.node.inputs, labels, strict=True), *[whole] * len(labels))


@rule(Role.MOVEMENT, "repeat tile")
def repeat(op: OperatorCall) -> None:
    counts = op.sizes("dims" if op["repeats"] is None else "repeats")
    counts = [1] * (len(op.out.shape) - len(counts)) + counts
    pairs = zip(counts, _padded(op), strict=True)
    op.out.axes = tuple(product([op.new_axis(count), axis]) for count, axis in pairs)


@rule(Role.MOVEMENT, "repeat_interleave.self_int")
def repeat_interleave(op: OperatorCall) -> None:
    before, dim = ((product(op.x.axes),), 0) if op["dim"] is None else (op.x.axes, op.dim())
    axis = product([before[dim], op.new_axis(op.size("repeats"))])
    if op["output_size"] is not None:
        op.require(axis, op.size("output_size"))
    op.out.axes = replaced(before, dim, axis)


def _padded(op: OperatorCall) -> tuple[Axis, ...]:
    return (ONE,) * (len(op.out.shape) - len(op.x.shape)) + op.x.axes


@rule(Role.MOVEMENT, "cat concat concatenate")
def cat(op: OperatorCall) -> None:
    parts = [value.axes for value in op["tensors"] if value.shape != (0,)] or [op.x.axes]
    dim = op.dim(of=op.out)
    op.out.axes = tuple(
        concat(column) if index == dim else op.unify(*column)
        for index, column in enumerate(zip(*parts, strict=True))
    )


@rule(Role.MOVEMENT, "stack")
def stack(op: OperatorCall) -> None:
    parts, dim = [value.axes for value in op["tensors"]], op.dim(of=op.out)
    shared = [op.unify(*column) for column in zip(*parts, strict=True)]
    op.out.axes = (
        *shared[:dim],
        op.fixed(len(parts), "it counts stacked tensors", routine=True),
        *shared[dim:],
    )


@rule(Role.MOVEMENT, "unbind", Trait.PIECE)
def unbind(op: OperatorCall) -> None:
    op.freeze([op.x.axes[op.dim()]], "the code takes it apart one index at a time", routine=True)
    for value in op.node.outputs:
        value.axes = replaced(op.x.axes, op.dim())


def _pieces(op: OperatorCall) -> list[Axis]:
    dim = op.dim()
    pieces = op.cut(op.x.axes[dim], [value.shape[dim] for value in op.node.outputs])
    for value, piece in zip(op.node.outputs, pieces, strict=True):
        value.axes = replaced(op.x.axes, dim, piece)
    return pieces


@rule(Role.MOVEMENT, "chunk unsafe_chunk tensor_split.sections", Trait.PIECE)
def chunk(op: OperatorCall) -> None:
    first, *others = _pieces(op)
    if first.size * (op["chunks"] or op["sections"]) != op.x.shape[op.dim()]:
        op.freeze([first, *others], "it is chunked into unequal pieces")
    for other in others:
        op.shape_env.note(op.width(first) - op.width(other), "==")


@rule(Role.MOVEMENT, "split.Tensor unsafe_split", Trait.PIECE)
def split_evenly(op: OperatorCall) -> None:
    size = op.size("split_size")
    _distrust_literals(op, [size])
    for piece in _pieces(op):
        if piece.size == plain(size):
            op.require(piece, size)
        else:
            op.shape_env.note(op.shape_env.formula(size) - op.width(piece), ">=")


@rule(Role.MOVEMENT, "split.sizes split_with_sizes unsafe_split_with_sizes", Trait.PIECE)
def split_by_sizes(op: OperatorCall) -> None:
    sizes = op.sizes("split_size" if op["split_sizes"] is None else "split_sizes")
    _distrust_literals(op, sizes)
    for piece, size in zip(_pieces(op), sizes, strict=True):
        op.require(piece, size)


@rule(Role.MOVEMENT, "slice", Trait.PIECE)
def slice_(op: OperatorCall) -> None:
    dim, step = op.dim(), op["step"]
    axis = op.x.axes[dim]
    bounds = op["start"] or 0, sys.maxsize if op["end"] is None else op["end"]
    start, stop, _ = slice(*bounds).indices(axis.size)
    if step == 1 and start <= stop:
        before, axis, after = op.cut(axis, [start, stop - start, axis.size - stop])
        first, last = op.size_arguments.bounds(*bounds)
        _distrust_literals(op, [first, last])
        _require_bound(op, first, [before], [axis, after])
        _require_bound(op, last, [before, axis], [after])
    elif start < step and stop == axis.size and stop % step == 0 and bounds[0] >= 0 < stop:
        axis, phase = op.split(axis, step)
        op.freeze([phase], "the code slices it with a step", routine=True)
    else:
        op.freeze([axis])
        axis = op.fixed(op.out.shape[dim])
    op.out.axes = replaced(op.x.axes, dim, axis)


def _distrust_literals(op: OperatorCall, numbers: list[int]) -> None:
    """Once Python has read the size, a plain number may be ``int(0.5 * size)``, and would move."""
    axis = op.x.axes[op.dim()]
    literals = [plain(number) for number in numbers if not isinstance(number, Size)]
    if find(axis).was_read and any(2 < abs(number) < axis.size for number in literals):
        op.freeze([axis], "the code divides it at a literal, or at a number made through floats")


def _require_bound(op: OperatorCall, bound: int, before: list[Axis], after: list[Axis]) -> None:
    sign, parts = (1, before) if plain(bound) >= 0 else (-1, after)
    excess = sign * plain(bound) - sum(part.size for part in parts)
    at_end = not any(part.size for part in (after if sign > 0 else before))
    if isinstance(bound, Size) or not at_end:  # a literal past the end stays past it
        gap = op.shape_env.formula(bound) * Polynomial.constant(sign) - op.width(*parts)
        op.shape_env.note(gap, ">=" if excess else "==")


@rule(Role.MOVEMENT, "narrow.default", Trait.PIECE)
def narrow(op: OperatorCall) -> None:
    dim, length = op.dim(), op["length"]
    axis = op.x.axes[dim]
    start = op["start"] + axis.size * (op["start"] < 0)
    before, axis, after = op.cut(axis, [start, length, axis.size - start - length])
    _distrust_literals(op, [op.size("start"), op.size("length")])
    _require_bound(op, op.size("start"), [before], [axis, after])
    op.out.axes = replaced(op.x.axes, dim, op.require(axis, op.size("length")))


@rule(Role.MOVEMENT, "unfold")
def unfold(op: OperatorCall) -> None:
    dim = op.dim("dimension")
    op.freeze([op.x.axes[dim]])
    windows = replaced(op.x.axes, dim, op.fixed(op.out.shape[dim]))
    op.out.axes = (*windows, op.fixed(op.out.shape[-1]))


@rule(Role.MOVEMENT, "pixel_shuffle")
def pixel_shuffle(op: OperatorCall) -> None:
    *batch, channels, height, width = op.x.axes
    channels, pixels = op.split(channels, op["upscale_factor"] ** 2)
    op.freeze([pixels, height, width], routine=True)
    op.out.axes = (*batch, channels, *map(op.fixed, op.out.shape[-2:]))


@rule(Role.MOVEMENT, "pixel_unshuffle")
def pixel_unshuffle(op: OperatorCall) -> None:
    *batch, channels, height, width = op.x.axes
    op.freeze([height, width])
    channels = product([channels, op.fixed(op["downscale_factor"] ** 2)])
    op.out.axes = (*batch, channels, *map(op.fixed, op.out.shape[-2:]))


@rule(Role.MOVEMENT, "channel_shuffle native_channel_shuffle")
def channel_shuffle(op: OperatorCall) -> None:
    groups, inner = op.split(op.x.axes[1], op.x.shape[1] // op["groups"])
    op.out.axes = replaced(op.x.axes, 1, product([inner, op.require(groups, op.size("groups"))]))


@rule(Role.MOVEMENT, "view_as_real")
def as_real(op: OperatorCall) -> None:
    op.out.axes = (*op.x.axes, op.fixed(2))


@rule(Role.MOVEMENT, "view_as_complex")
def as_complex(op: OperatorCall) -> None:
    op.freeze(op.x.axes[-1:], routine=True)
    op.out.axes = op.x.axes[:-1]
    # The pairs must stay aligned in memory, so whatever they are a view of stays even.
    node = op.x.source
    while node and node.role is Role.MOVEMENT and len(node.inputs) == 1:
        for axis in (value.axes[-1] for value in (*node.inputs, *node.outputs) if value.shape):
            if axis.size % 2 == 0:
                op.shape_env.note(op.width(axis) * Polynomial.constant(2).inverse(), WHOLE)
        node = node.inputs[0].source
