"""The rounding that torch and torchao put into a model for quantisation-aware training."""

from __future__ import annotations

from prunus.tracing.algebra.axes import ONE, Axis, product
from prunus.tracing.branches import plain
from prunus.tracing.operator_call import OperatorCall
from prunus.tracing.rules.movement import regroup
from prunus.tracing.rules.table import rule
from prunus.tracing.tape import Role, Trait


@rule(
    Role.WINDOW,
    """fake_quantize_per_channel_affine _fake_quantize_learnable_per_channel_affine
    _fake_quantize_learnable_per_tensor_affine fused_moving_avg_obs_fake_quant""",
    Trait.KEEPS_ZERO,
)
def fake_quantize(op: OperatorCall) -> None:
    """Scales, zero points and observed ranges have one entry, or one for each channel."""
    dim = op["ch_axis"] if op["axis"] is None else op["axis"]
    is_per_channel = dim is not None and op["per_row_fake_quant"] is not False
    for value in op.node.inputs[1:]:
        if is_per_channel and value.shape == (op.x.shape[dim],):
            op.unify(op.x.axes[dim], value.axes[0])
    op.out.axes = op.x.axes
    if op["observer_on"]:  # it measures the range of all the other units
        own = op.x.axes[dim] if is_per_channel else None
        op.node.mixed = tuple(axis for axis in op.x.axes if axis is not own)


def _blocks(op: OperatorCall) -> tuple[list[Axis], list[Axis]]:
    """For each dimension, the axis that counts its blocks and the one within a block."""
    outer, inner = [], []
    for axis, block in zip(op.x.axes, op.sizes("block_size"), strict=True):
        blocks, within = (axis, ONE) if plain(block) == 1 else op.split(axis, plain(block))
        outer.append(blocks)
        inner.append(op.require(within, block))
    return outer, inner


@rule(Role.REDUCTION, "torchao::choose_qparams_affine")
def choose_scales(op: OperatorCall) -> None:
    outer, inner = _blocks(op)
    op.node.mixed = tuple(inner)
    for value in op.node.outputs:
        value.axes = regroup(op, outer, value.shape)


@rule(Role.WINDOW, "torchao::quantize_affine torchao::dequantize_affine")
def apply_scales(op: OperatorCall) -> None:
    outer, _ = _blocks(op)
    for value in op.node.inputs[1:]:
        op.unify(product(outer), product(value.axes))
    op.out.axes = op.x.axes
