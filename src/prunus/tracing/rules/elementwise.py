"""Operators that leave each channel where it is, and those that make new tensors."""

from __future__ import annotations

import re

from prunus.tracing.algebra.axes import concat, product
from prunus.tracing.operator_call import Label, OperatorCall, replaced, trailing
from prunus.tracing.rules.table import freeze_all, rule
from prunus.tracing.tape import Role, Trait


@rule(Role.POINTWISE, "add sub", Trait.AFFINE | Trait.ADDS)
@rule(Role.POINTWISE, "mul", Trait.AFFINE | Trait.KEEPS_ZERO | Trait.MULTIPLIES)
@rule(Role.POINTWISE, "div neg", Trait.AFFINE | Trait.KEEPS_ZERO | Trait.KEEPS_FACTOR)
@rule(
    Role.POINTWISE, "dropout feature_dropout", Trait.AFFINE | Trait.KEEPS_ZERO | Trait.SAME_VALUES
)
@rule(Role.POINTWISE, "alpha_dropout feature_alpha_dropout", Trait.SAME_VALUES)
@rule(Role.POINTWISE, "relu leaky_relu abs", Trait.KEEPS_ZERO | Trait.KEEPS_FACTOR)
@rule(
    Role.POINTWISE,
    "relu6 gelu silu mish hardswish elu tanh sin square nan_to_num",
    Trait.KEEPS_ZERO,
)
@rule(
    Role.POINTWISE,
    """where.self where.ScalarSelf where.ScalarOther where.Scalar max.other min.other
    native_dropout bernoulli uniform normal.default exponential fill zero hardsigmoid hardtanh celu
    selu softplus softshrink hardshrink threshold log_sigmoid rrelu floor_divide rsub
    complex polar real imag isclose __and__ __or__ __xor__ __iand__ __ior__
    fake_quantize_per_tensor_affine""",
)
@rule(Role.POINTWISE, "equal allclose", Trait.READS_OUT)
@rule(Role.MOVEMENT, "copy")
def pointwise(op: OperatorCall) -> None:
    inputs = ((value, trailing(value)) for value in op.node.inputs)
    op.couple(inputs, *map(trailing, op.node.outputs))


@rule(Role.POINTWISE, "masked_fill")
def masked_fill(op: OperatorCall) -> None:
    pointwise(op)
    if op["value"] == 0:
        op.node.traits |= Trait.KEEPS_ZERO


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


def _in_each_rank(names: str) -> str:
    return " ".join(names.format(n=n) for n in (1, 2, 3))


_RESAMPLING = _in_each_rank(
    """max_pool{n}d max_pool{n}d_with_indices adaptive_avg_pool{n}d _adaptive_avg_pool{n}d
    adaptive_max_pool{n}d upsample_nearest{n}d _upsample_nearest_exact{n}d reflection_pad{n}d
    replication_pad{n}d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"""
)


@rule(Role.WINDOW, _RESAMPLING, Trait.KEEPS_ZERO | Trait.KEEPS_CONSTANT | Trait.KEEPS_FACTOR)
@rule(Role.WINDOW, _in_each_rank("avg_pool{n}d"), Trait.KEEPS_ZERO | Trait.KEEPS_FACTOR)
@rule(Role.WINDOW, _in_each_rank("max_unpool{n}d tril triu"), Trait.KEEPS_ZERO)
def window(op: OperatorCall) -> None:
    labels = trailing(op.x, _spatial(op)) + [None] * _spatial(op)
    op.couple([(value, labels) for value in op.node.inputs], *[labels] * len(op.node.outputs))


@rule(Role.WINDOW, "linalg_solve_triangular")
def solve(op: OperatorCall) -> None:
    matrix, known = op.node.inputs
    last: list[Label] = [None, "column"] if op["left"] else ["row", None]
    inputs = [(matrix, [*trailing(matrix, 2), None, None]), (known, [*trailing(known, 2), *last])]
    op.couple(inputs, [*trailing(op.out, 2), *last])


@rule(Role.WINDOW, "grid_sampler grid_sampler_2d grid_sampler_3d", Trait.KEEPS_ZERO)
def grid_sample(op: OperatorCall) -> None:
    rest: list[Label] = [None] * (len(op.x.shape) - 2)
    labels = ["batch", "channel", *rest]
    op.couple([(op.x, labels), (op["grid"], ["batch", *rest, None])], labels)


@rule(Role.WINDOW, "torchvision::roi_align torchvision::roi_pool", Trait.KEEPS_ZERO)
def regions(op: OperatorCall) -> None:
    labels = [None, "channel", None, None]
    op.couple([(op.x, labels), (op["rois"], [None, None])], *[labels] * len(op.node.outputs))


@rule(Role.WINDOW, "im2col", Trait.KEEPS_ZERO)
def patches(op: OperatorCall) -> None:
    *batch, channels, height, width = op.x.axes
    op.freeze([height, width])
    kernel = op.fixed(op.out.shape[-2] // channels.size)
    op.out.axes = (*batch, product([channels, kernel]), op.fixed(op.out.shape[-1]))


@rule(Role.WINDOW, "col2im", Trait.KEEPS_ZERO)
def from_patches(op: OperatorCall) -> None:
    *batch, features, places = op.x.axes
    channels, kernel = op.split(features, features.size // op.out.shape[-3])
    op.freeze([kernel, places])
    op.out.axes = (*batch, channels, *map(op.fixed, op.out.shape[-2:]))


@rule(Role.WINDOW, "pad constant_pad_nd", Trait.AFFINE)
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
    if not op["value"]:
        op.node.traits |= Trait.KEEPS_ZERO | Trait.KEEPS_FACTOR


_FOURIER = [f"fft_{kind}fft{n}" for kind in ("", "i", "r", "ir") for n in ("", "2", "n")]


@rule(Role.WINDOW, "flip roll", Trait.KEEPS_ZERO | Trait.KEEPS_CONSTANT)
@rule(Role.WINDOW, " ".join(["cumprod", *_FOURIER]), Trait.KEEPS_ZERO)
@rule(Role.WINDOW, "logcumsumexp")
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


@rule(Role.REDUCTION, "item _local_scalar_dense is_nonzero", Trait.READS_OUT)
@rule(
    Role.REDUCTION,
    """_assert_async _assert_tensor_metadata is_same_size
    _has_compatible_shallow_copy_type is_pinned record_stream result_type""",
)
def inspected(op: OperatorCall) -> None:
    """Only a scalar or a fact about the tensor comes out."""
