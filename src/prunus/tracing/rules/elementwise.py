"""Operators that leave each channel where it is, and those that make new tensors."""

from __future__ import annotations

import re

from prunus.tracing.algebra.axes import concat, product
from prunus.tracing.operator_call import Label, OperatorCall, replaced, trailing
from prunus.tracing.rules.table import freeze_all, rule
from prunus.tracing.tape import Role


@rule(
    Role.POINTWISE,
    """add masked_fill where.self where.ScalarSelf where.ScalarOther where.Scalar
    max.other min.other
    dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout bernoulli uniform
    normal.default exponential fill zero gelu hardswish hardsigmoid hardtanh leaky_relu elu celu
    selu relu6 mish softplus softshrink hardshrink threshold log_sigmoid rrelu floor_divide rsub
    complex polar real imag isclose equal allclose __and__ __or__ __xor__ __iand__ __ior__
    fake_quantize_per_tensor_affine""",
)
def pointwise(op: OperatorCall) -> None:
    inputs = ((value, trailing(value)) for value in op.node.inputs)
    op.couple(inputs, *map(trailing, op.node.outputs))


rule(Role.MOVEMENT, "copy")(pointwise)


@rule(Role.POINTWISE, "prelu")
def prelu(op: OperatorCall) -> None:
    if op["weight"].shape not in ((), (1,)):
        op.unify(op.x.axes[1], op["weight"].axes[0])
    op.out.axes = op.x.axes


@rule(Role.POINTWISE, "glu")
def glu(op: OperatorCall) -> None:
    dim = op.dim()
    half = op.unify(*op.cut(op.x.axes[dim], [op.out.shape[dim]] * 2))
    op.out.axes = replaced(op.x.axes, dim, half)


def _spatial(op: OperatorCall) -> int:
    match = re.search(r"(\d)d", op.node.name)
    return int(match[1]) if match else 2


_WINDOWS = """max_pool{n}d max_pool{n}d_with_indices avg_pool{n}d adaptive_avg_pool{n}d
    _adaptive_avg_pool{n}d adaptive_max_pool{n}d max_unpool{n}d upsample_nearest{n}d
    _upsample_nearest_exact{n}d reflection_pad{n}d replication_pad{n}d """


@rule(
    Role.WINDOW,
    "".join(_WINDOWS.format(n=n) for n in (1, 2, 3))
    + """upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa tril triu""",
)
def window(op: OperatorCall) -> None:
    labels = trailing(op.x, _spatial(op)) + [None] * _spatial(op)
    op.couple([(value, labels) for value in op.node.inputs], *[labels] * len(op.node.outputs))


@rule(Role.WINDOW, "linalg_solve_triangular")
def solve(op: OperatorCall) -> None:
    matrix, known = op.node.inputs
    last: list[Label] = [None, "column"] if op["left"] else ["row", None]
    inputs = [(matrix, [*trailing(matrix, 2), None, None]), (known, [*trailing(known, 2), *last])]
    op.couple(inputs, [*trailing(op.out, 2), *last])


@rule(Role.WINDOW, "grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(op: OperatorCall) -> None:
    rest: list[Label] = [None] * (len(op.x.shape) - 2)
    labels = ["batch", "channel", *rest]
    op.couple([(op.x, labels), (op["grid"], ["batch", *rest, None])], labels)


@rule(Role.WINDOW, "torchvision::roi_align torchvision::roi_pool")
def regions(op: OperatorCall) -> None:
    labels = [None, "channel", None, None]
    op.couple([(op.x, labels), (op["rois"], [None, None])], *[labels] * len(op.node.outputs))


@rule(Role.WINDOW, "im2col")
def patches(op: OperatorCall) -> None:
    *batch, channels, height, width = op.x.axes
    op.freeze([height, width])
    kernel = op.fixed(op.out.shape[-2] // channels.size)
    op.out.axes = (*batch, product([channels, kernel]), op.fixed(op.out.shape[-1]))


@rule(Role.WINDOW, "col2im")
def from_patches(op: OperatorCall) -> None:
    *batch, features, places = op.x.axes
    channels, kernel = op.split(features, features.size // op.out.shape[-3])
    op.freeze([kernel, places])
    op.out.axes = (*batch, channels, *map(op.fixed, op.out.shape[-2:]))


@rule(Role.WINDOW, "pad constant_pad_nd")
def pad(op: OperatorCall) -> None:
    amounts, written, result = op["pad"], op.sizes("pad"), list(op.x.axes)
    for index in range(0, len(amounts), 2):
        dim = -1 - index // 2
        sides, ends = amounts[index : index + 2], written[index : index + 2]
        if not any(sides) or (op["mode"] in (None, "constant") and min(sides) >= 0):
            before, after = map(op.new_axis, ends)
            result[dim] = concat([before, result[dim], after])
        else:
            op.freeze([result[dim]])
            result[dim] = op.fixed(op.out.shape[dim])
            for end in ends:
                op.shape_env.pin(end, "the code pads by it")
    op.out.axes = tuple(result)


_FOURIER = [f"fft_{kind}fft{n}" for kind in ("", "i", "r", "ir") for n in ("", "2", "n")]


@rule(Role.WINDOW, "flip roll cumprod logcumsumexp " + " ".join(_FOURIER))
def along(op: OperatorCall) -> None:
    """Order matters along the given dimensions and nowhere else."""
    dims = op.dims("dims" if op["dim"] is None else "dim")
    labels = [None if dim in dims else dim for dim in range(len(op.x.shape))]
    op.couple([(op.x, labels)], labels)


@rule(Role.SOURCE, "zeros ones empty full new_zeros new_ones new_empty new_full rand randn")
def filled(op: OperatorCall) -> None:
    op.out.axes = tuple(map(op.new_axis, op.sizes("size")))
    _fix_noise(op)


@rule(Role.SOURCE, "zeros_like ones_like empty_like full_like rand_like randn_like")
def filled_like(op: OperatorCall) -> None:
    op.out.axes = op.x.axes
    _fix_noise(op)


def _fix_noise(op: OperatorCall) -> None:
    # A seed must go on giving the same sample. Noise for training is free to change.
    if op.node.name.startswith("rand") and not op.training:
        op.freeze(op.out.axes, "noise is drawn at this size")


@rule(Role.SOURCE, "arange linspace logspace eye scalar_tensor randint randperm")
def counted(op: OperatorCall) -> None:
    freeze_all(op, f"it meets a tensor that {op.node.name} fills position by position")


@rule(
    Role.REDUCTION,
    """item _local_scalar_dense is_nonzero _assert_async _assert_tensor_metadata is_same_size
    _has_compatible_shallow_copy_type is_pinned record_stream result_type""",
)
def inspected(op: OperatorCall) -> None:
    """Only a scalar or a fact about the tensor comes out."""
