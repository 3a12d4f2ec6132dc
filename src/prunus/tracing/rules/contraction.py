"""Sums of products: linear layers, convolutions, matrix products and attention."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial

from prunus.tracing.algebra.axes import Axis, product
from prunus.tracing.algebra.polynomial import WHOLE, Polynomial
from prunus.tracing.operator_call import Label, OperatorCall, replaced, trailing
from prunus.tracing.rules.table import rule
from prunus.tracing.tape import Origin, Role, Trait, Value

Operand = tuple[Value, Sequence[Label]]


def contract(
    op: OperatorCall, operands: list[Operand], result: Sequence[Label], bias: Value | None = None
) -> None:
    """Multiply the operands and sum over the labels that the result lacks."""
    added = [(bias, result[len(result) - len(bias.shape) :])] if bias else []
    found = op.couple(operands + added, result)
    node = op.node
    node.summed = tuple(axis for label, axis in found.items() if label not in result)
    node.macs = (tuple(found.values()),) if len(operands) > 1 else ()
    if len(operands) != 2:
        return
    first, second = (
        {label for label, size in zip(labels, value.shape, strict=True) if size > 1}
        for value, labels in operands
    )
    node.batched = tuple(found[label] for label in result if label in first & second)
    if op.node.name != "linear" and operands[1][0].origin != Origin.WEIGHT:
        operands, first, second = operands[::-1], second, first
    if op.node.name == "linear" or operands[1][0].origin == Origin.WEIGHT:
        node.activation, node.weight, node.bias = operands[0][0], operands[1][0], bias
        node.made = tuple(found[label] for label in result if label in second - first)


@rule(Role.CONTRACTION, "linear", Trait.MULTIPLIES)
def linear(op: OperatorCall) -> None:
    batch, made = trailing(op.x, 1), ["out"] * (len(op["weight"].shape) - 1)
    operands: list[Operand] = [(op.x, [*batch, "in"]), (op["weight"], [*made, "in"])]
    contract(op, operands, [*batch, *made], op["bias"])


@rule(
    Role.CONTRACTION,
    "matmul linalg_matmul mm bmm mv dot addmm baddbmm addmv _sparse_mm _sparse_addmm",
    Trait.MULTIPLIES,
)
def matmul(op: OperatorCall) -> None:
    *bias, left, right = op.node.inputs[: 3 if "add" in op.node.name else 2]
    rows, columns = ["row"] * (len(left.shape) > 1), ["column"] * (len(right.shape) > 1)
    operands: list[Operand] = [
        (left, [*trailing(left, 2), *rows, "inner"]),
        (right, [*trailing(right, 2), "inner", *columns]),
    ]
    contract(op, operands, [*trailing(op.out, len(rows + columns)), *rows, *columns], *bias)


@rule(Role.CONTRACTION, "bilinear", Trait.MULTIPLIES)
def bilinear(op: OperatorCall) -> None:
    batch = trailing(op.x, 1)
    operands: list[Operand] = [(op.x, [*batch, "a"]), (op["input2"], [*batch, "b"])]
    contract(op, [*operands, (op["weight"], ["out", "a", "b"])], [*batch, "out"], op["bias"])
    op.node.weight, op.node.made = op["weight"], op["weight"].axes[:1]


@rule(Role.CONTRACTION, "tensordot", Trait.MULTIPLIES)
def tensordot(op: OperatorCall) -> None:
    left, right = op.node.inputs[:2]
    ours, theirs = trailing(left), list(range(len(right.shape)))
    for mine, other in zip(op["dims_self"], op["dims_other"], strict=True):
        theirs[other] = ours[mine]
    free = [label for label in (*ours, *theirs) if (label in ours) != (label in theirs)]
    contract(op, [(left, ours), (right, theirs)], free)


def parse_labels(term: str, rank: int) -> list[Label]:
    """One label for each dimension of an einsum term. Those under ``...`` are negative numbers."""
    before, dots, after = term.partition("...")
    spare = rank - len(before) - len(after)
    if spare < 0 or (spare and not dots):
        raise ValueError(f"'{term}' does not describe a tensor of {rank} dimensions")
    return [None if label == "_" else label for label in (*before, *range(-spare, 0), *after)]


@rule(Role.CONTRACTION, "einsum", Trait.MULTIPLIES)
def einsum(op: OperatorCall) -> None:
    left, arrow, right = op["equation"].replace(" ", "").partition("->")
    if not arrow:
        counts = Counter(letter for letter in left if letter.isalpha())
        right = "..." + "".join(sorted(letter for letter, n in counts.items() if n == 1))
    terms = zip(op["tensors"], left.split(","), strict=True)
    operands: list[Operand] = [
        (value, parse_labels(term, len(value.shape))) for value, term in terms
    ]
    contract(op, operands, parse_labels(right, len(op.out.shape)))


@rule(
    Role.CONTRACTION,
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution",
    Trait.MULTIPLIES,
)
def convolution(op: OperatorCall) -> None:
    weight, bias, node = op["weight"], op["bias"], op.node
    rows, columns, *kernel = weight.axes
    dim, count = len(op.x.shape) - len(kernel) - 1, op["groups"]
    op.freeze(kernel, "it is a kernel's extent", routine=True)
    groups, inner = op.split(op.x.axes[dim], op.x.shape[dim] // count)
    op.require(groups, op.size("groups"))
    transposed = op["transposed"] or "transpose" in node.name
    if transposed:
        op.unify(rows, op.x.axes[dim])
        made, channels = columns, product([groups, columns])
    else:
        row_groups, made = op.split(rows, rows.size // count)
        op.unify(groups, row_groups)
        op.unify(inner, columns)
        channels = rows
    if bias:
        op.unify(channels, bias.axes[0])
    places = map(partial(_slide, op), op.x.axes[dim + 1 :], op.out.shape[dim + 1 :], kernel)
    op.out.axes = (*op.x.axes[:dim], channels, *places)
    node.activation, node.weight, node.bias = op.x, weight, bias
    node.made, node.summed, node.batched = (made,), (inner,), (groups,)
    node.macs = ((*(op.x if transposed else op.out).axes, columns, *kernel),)
    if count > 1 and inner.size > 1:
        node.made = (channels,)  # whole groups can go, which is not so for a depthwise layer


@rule(Role.CONTRACTION, "torchvision::deform_conv2d", Trait.MULTIPLIES)
def deformable_convolution(op: OperatorCall) -> None:
    weight, bias, node = op["weight"], op["bias"], op.node
    channels, (rows, columns, *kernel) = op.x.axes[1], weight.axes
    op.freeze(kernel, "it is a kernel's extent", routine=True)
    op.freeze([*op.x.axes[2:], *op["offset"].axes, *op["mask"].axes], "it says where to sample")
    for name in ("offset_groups", "groups"):
        groups, inner = op.split(channels, channels.size // op[name])
        op.require(groups, op.size(name))
        if name == "offset_groups":
            op.freeze([groups], "each of these groups has offsets of its own", routine=True)
    row_groups, made = op.split(op.unify(rows, bias.axes[0]), rows.size // groups.size)
    op.unify(groups, row_groups)
    op.unify(inner, columns)
    op.out.axes = (op.x.axes[0], rows, *map(op.fixed, op.out.shape[2:]))
    # No activation: it samples its input, so it cannot be refitted as a matrix.
    node.weight, node.bias = weight, bias
    node.made, node.summed, node.batched = (made,), (inner,), (groups,)
    node.macs = ((*op.out.axes, columns, *kernel),)


def _slide(op: OperatorCall, axis: Axis, size: int, kernel: Axis) -> Axis:
    if kernel.size == 1 and axis.size == size and set(op["stride"]) <= {1}:
        return axis
    op.freeze([axis], "a convolution slides along it")
    return op.fixed(size, "it counts positions", routine=True)


@rule(Role.CONTRACTION, "_grouped_mm transformers::grouped_mm_fallback", Trait.MULTIPLIES)
def grouped_matmul(op: OperatorCall) -> None:
    """Runs of rows, each times its own matrix from a stack."""
    x, weight, *offsets = op.node.inputs
    stacked = len(x.shape) == 3
    operands: list[Operand] = [
        (x, ["group"] * stacked + ["row", "in"]),
        (weight, ["group", "in", "out"]),
    ]
    contract(op, operands, ["group"] * stacked + ["row", "out"])
    if offsets:
        op.node.chosen = (op.unify(weight.axes[0], offsets[0].axes[0]),)
        op.freeze(x.axes[:1])
        op.node.summed, op.node.macs = x.axes[1:], ((*x.axes, weight.axes[2]),)
    for axis in weight.axes[1:]:  # the kernel wants rows that are multiples of 16 bytes
        if axis.size * x.dtype.itemsize % 16 == 0:
            per_row = Polynomial.constant(16 // x.dtype.itemsize).inverse()
            op.shape_env.note(op.width(axis) * per_row, WHOLE)


@rule(Role.ATTENTION, "scaled_dot_product_attention")
def attention(op: OperatorCall) -> None:
    query, key, value, *mask = op.node.inputs
    heads = query.axes[-3] if len(query.shape) > 2 else None
    if heads and op["enable_gqa"]:
        key, value = (_repeated(op, each, heads) for each in (key, value))
    operands: list[Operand] = [
        (query, [*trailing(query, 2), "query", "match"]),
        (key, [*trailing(key, 2), "key", "match"]),
        (value, [*trailing(value, 2), "key", "value"]),
        *((m, [*trailing(m, 2), *["query", "key"][-len(m.shape) :]]) for m in mask if m.shape),
    ]
    found = op.couple(operands, [*trailing(op.out, 2), "query", "value"])
    # Queries are independent of each other, so heads that share one key may be folded into them.
    ordered = ["key", "query"] if op["is_causal"] else ["key"]
    op.freeze([found[label] for label in ordered], "attention runs along it")
    node = op.node
    node.batched, node.summed = op.out.axes[:-1], (found["match"],)
    node.scaled = node.summed if op["scale"] is None else ()
    node.macs = tuple((*op.out.axes[:-1], found["key"], found[last]) for last in ("match", "value"))


def _repeated(op: OperatorCall, value: Value, heads: Axis) -> Value:
    """Keys or values as if each head were repeated for its queries."""
    shared, _ = op.split(heads, heads.size // value.shape[-3])
    op.unify(shared, value.axes[-3])
    dim = len(value.shape) - 3
    shape, axes = replaced(value.shape, dim, heads.size), replaced(value.axes, dim, heads)
    return Value(shape, value.dtype, value.device, axes)
