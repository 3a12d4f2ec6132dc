"""Lookups. An indexed dimension is frozen, unless the model chose the indices along it itself."""

from __future__ import annotations

import torch

from prunus.tracing.algebra.axes import Axis, frozen
from prunus.tracing.operator_call import Label, OperatorCall, replaced, trailing
from prunus.tracing.rules.table import freeze_all, rule
from prunus.tracing.tape import Role, Trait, Value


def look_up(op: OperatorCall, axis: Axis, index: Value) -> None:
    named = index.refers
    if written := _written_from_the_end(index):
        _, axis = op.cut(axis, [axis.size - written, written])
    if named is None or frozen(named) or named.size < axis.size:
        op.freeze([axis], "it is indexed by position", routine=op.node.name == "embedding")
        return
    # A table of indices may end in a spare entry that stands for "none".
    op.node.chosen += (op.unify(axis, op.cut(named, [axis.size, named.size - axis.size])[0]),)
    op.followed.append(index)


def _written_from_the_end(index: Value) -> int:
    """How far back a list such as ``x[..., [-2]]`` reaches, which leaves all before it free."""
    is_list = index.source is not None and index.source.name == "lift_fresh"
    if not is_list or index.sample is None or index.sample.is_meta or not index.sample.numel():
        return 0
    return -int(index.sample.min()) if index.sample.max() < 0 else 0


@rule(Role.CONTRACTION, "embedding", Trait.KEEPS_ZERO)
def embedding(op: OperatorCall) -> None:
    look_up(op, op.x.axes[0], op["indices"])
    op.out.axes = (*op["indices"].axes, op.x.axes[1])
    op.node.weight, op.node.made = op.x, op.x.axes[1:]


@rule(Role.CONTRACTION, "embedding_bag", Trait.KEEPS_ZERO)
def embedding_bag(op: OperatorCall) -> None:
    others = [(value, [None] * len(value.shape)) for value in op.node.inputs[1:]]
    extras = ([None] * len(value.shape) for value in op.node.outputs[1:])
    op.couple([(op.x, [None, "feature"]), *others], [None, "feature"], *extras)
    op.node.weight, op.node.made = op.x, op.x.axes[1:]


@rule(Role.MOVEMENT, "select", Trait.PIECE | Trait.LOOKUP)
def select(op: OperatorCall) -> None:
    axis, index = op.x.axes[op.dim()], op.size_arguments.index
    if index:
        look_up(op, axis, index)
        op.node.inputs.append(index)
    else:
        op.freeze([axis], "the code picks a fixed index from it", routine=True)
    op.out.axes = replaced(op.x.axes, op.dim())


@rule(Role.MOVEMENT, "index_select", Trait.LOOKUP)
def index_select(op: OperatorCall) -> None:
    look_up(op, op.x.axes[op.dim()], op["index"])
    op.out.axes = replaced(op.x.axes, op.dim(), *(op["index"].axes or [Axis(1)]))


@rule(Role.MOVEMENT, "index_add index_copy index_fill")
def index_write(op: OperatorCall) -> None:
    dim, source = op.dim(), op["source"]
    look_up(op, op.x.axes[dim], op["index"])
    op.freeze(op["index"].axes)
    labels = trailing(op.x)
    op.couple(
        [(op.x, labels), *([(source, replaced(labels, dim, None))] if source else [])], labels
    )


@rule(Role.MOVEMENT, "gather take_along_dim", Trait.LOOKUP)
def gather(op: OperatorCall) -> None:
    if op["dim"] is None:
        return freeze_all(op)
    dim, index = op.dim(), op.node.inputs[1]
    look_up(op, op.x.axes[dim], index)
    labels = trailing(op.x)
    op.couple([(op.x, replaced(labels, dim, "table")), (index, labels)], labels)
    return None


@rule(Role.MOVEMENT, "scatter scatter_add scatter_reduce")
def scatter(op: OperatorCall) -> None:
    dim, labels = op.dim(), trailing(op.x)
    look_up(op, op.x.axes[dim], op["index"])
    for value in op.node.inputs[1:]:
        op.freeze([value.axes[dim]])
        for other, (ours, theirs) in enumerate(zip(op.x.axes, value.axes, strict=True)):
            if other != dim:
                op.unify(ours, theirs)
    op.couple([(op.x, labels)], labels)


def _indexed(op: OperatorCall) -> tuple[Axis, ...]:
    """The axes of ``x[indices]``, with a size of 1 for the count of a mask's hits."""
    kept: list[Axis] = []
    indices: list[tuple[Value, list[Label]]] = []
    places, dim = [], 0
    for index in op["indices"]:
        if index is None:
            kept.append(op.x.axes[dim])
            dim += 1
            continue
        places.append(len(kept))
        if index.dtype in (torch.bool, torch.uint8):
            op.freeze(
                [*index.axes, *op.x.axes[dim : dim + len(index.shape)]], "a mask selects along it"
            )
            indices.append((Value((1,), index.dtype, index.device, (Axis(1),)), [-1]))
            dim += len(index.shape)
        else:
            look_up(op, op.x.axes[dim], index)
            indices.append((index, trailing(index)))
            dim += 1
    found = op.couple(indices)
    place = places[0] if len(set(places)) == 1 else 0
    shared = [found[label] for label in range(-len(found), 0)]
    return (*kept[:place], *shared, *kept[place:], *op.x.axes[dim:])


@rule(Role.MOVEMENT, "index", Trait.LOOKUP)
def index(op: OperatorCall) -> None:
    pairs = zip(_indexed(op), op.out.shape, strict=True)
    op.out.axes = tuple(axis if axis.size == size else op.fixed(size) for axis, size in pairs)


@rule(Role.MOVEMENT, "index_put _index_put_impl")
def index_put(op: OperatorCall) -> None:
    for given, axis in zip(op["values"].axes[::-1], _indexed(op)[::-1], strict=False):
        if given.size > 1:
            op.unify(axis, given)
    op.out.axes = op.x.axes


@rule(Role.MOVEMENT, "masked_scatter")
def masked_scatter(op: OperatorCall) -> None:
    """Whole rows move if the mask is the same all along the last dimension."""
    x, mask, source = op.node.inputs
    rows = mask.shape[-1:] == (1,) or (
        mask.sample is not None and mask.sample.stride()[-1:] == (0,)
    )
    last = "feature" if rows and x.shape[-1:] == source.shape[-1:] else None
    labels = [[last if dim == -1 else None for dim in trailing(v)] for v in op.node.inputs]
    op.couple(zip(op.node.inputs, labels, strict=True), labels[0])
