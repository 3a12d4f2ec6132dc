"""Rounds a layer's input with plain operators: on a grid, or else with a step for each row."""

from __future__ import annotations

from typing import Any

import torch

from prunus.compiler.graphs import Emit

aten = torch.ops.aten


def rounded(emit: Emit, x: Any, grid: Any, dtype: torch.dtype) -> Any:
    """`round_activation` of base/quantized.py, as nodes."""
    values = emit(aten.mul.Tensor, *in_steps(emit, x, grid))
    return emit(aten._to_copy.default, values, dtype=dtype)


def in_steps(emit: Emit, x: Any, grid: Any) -> tuple[Any, Any]:
    """Whole numbers in float32, and the step that they count."""
    values = emit(aten._to_copy.default, x, dtype=torch.float32)
    if grid is None:
        peaks = emit(aten.amax.default, emit(aten.abs.default, values), [-1], True)
        scale = emit(aten.div.Tensor, peaks, 127.5)
        scale = emit(aten.clamp_min.default, scale, torch.finfo(torch.float32).eps)
        shift = 0
    else:
        scale = emit(aten.select.int, grid, 0, 0)
        shift = emit(aten.select.int, grid, 0, 1)
    values = emit(aten.mul.Tensor, values, emit(aten.reciprocal.default, scale))
    values = emit(aten.add.Tensor, emit(aten.round.default, values), shift)
    return emit(aten.sub.Tensor, emit(aten.clamp.default, values, -128, 127), shift), scale
