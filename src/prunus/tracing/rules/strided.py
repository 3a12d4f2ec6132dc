"""Views that the code lays over a tensor's memory itself, as sliding-window attention does."""

from __future__ import annotations

import math
from dataclasses import dataclass

from prunus.tracing.algebra.axes import ONE, frozen
from prunus.tracing.branches import plain
from prunus.tracing.operator_call import OperatorCall
from prunus.tracing.rules.table import rule
from prunus.tracing.sizes import ShapeEnv
from prunus.tracing.tape import Role, Value


def traced_strides(value: Value, shape_env: ShapeEnv) -> tuple[int, ...] | None:
    """The strides in terms of the widths, if the tensor fills its memory without gaps."""
    strides, step = list(value.stride), 1
    for dim in sorted(range(len(strides)), key=strides.__getitem__):
        if value.shape[dim] > 1:
            if strides[dim] != plain(step):
                return None
            strides[dim] = step
            step = shape_env.times(step, shape_env.size_of(value.axes[dim]))
    return tuple(strides)


@dataclass
class _Span:
    """One dimension of the input, or several frozen ones that are neighbours in memory."""

    dim: int  # the innermost
    size: int
    reach: int = 0  # the last index that the view reads


def _spans(x: Value) -> list[_Span]:
    spans: list[_Span] = []
    for dim in sorted(range(len(x.shape)), key=x.stride.__getitem__):
        if spans and frozen(x.axes[dim]) and frozen(x.axes[spans[-1].dim]):
            spans[-1].size *= x.shape[dim]
        elif x.shape[dim] > 1:
            spans.append(_Span(dim, x.shape[dim]))
    return spans


@rule(Role.MOVEMENT, "as_strided")
def windows(op: OperatorCall) -> None:
    """A dimension that keeps its size and stride goes on. The others may become windows."""
    x, env = op.x, op.shape_env
    strides, spans = traced_strides(x, env), _spans(x)
    if strides is None or op["storage_offset"] is not None:
        raise ValueError("the layout of its input is unknown")
    result = []
    for size, step in zip(op.sizes("size"), op.sizes("stride"), strict=True):
        axis = ONE
        if plain(size) > 1:
            span = [each for each in spans if x.stride[each.dim] <= plain(step)][-1]
            jump, rest = divmod(plain(step), x.stride[span.dim])
            span.reach += jump * (plain(size) - 1)
            if rest or span.reach >= span.size:
                raise ValueError("a window runs from one dimension into the next")
            env.require(step, "==", env.times(jump, strides[span.dim]))
            axis = x.axes[span.dim]
            if frozen(axis) or axis.size != plain(size):
                axis = op.fixed(plain(size))
        result.append(op.require(axis, size))
    op.freeze(axis for axis in x.axes if axis not in result)
    op.out.axes = tuple(result)


@rule(Role.MOVEMENT, "resize")
def resize(op: OperatorCall) -> None:
    """Observers resize their buffers on every call, mostly to the shape that they have."""
    sizes = op.sizes("size")
    if op.x.shape == op.out.shape:
        op.out.axes = tuple(map(op.require, op.x.axes, sizes))
    elif math.prod(op.x.shape) <= 1:
        op.out.axes = tuple(map(op.new_axis, sizes))
    else:
        raise ValueError("it keeps values under another shape")
