"""SparseGPT (Frantar and Alistarh, 2023): remove weights column by column, and let the columns
that are still to come make up for each."""

from __future__ import annotations

import torch
from torch import Tensor

from prunus.calibration.columns import PANEL, settle_columns
from prunus.calibration.wide import Moments
from prunus.masks.patterns import Pattern, lowest, n_of_m


def sparsegpt(
    weight: Tensor, moments: Moments, pattern: Pattern, sparsity: float, given: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The corrected weight and its mask, which is chosen on the way unless it is ``given``."""
    rows, width = weight.shape
    keep = (
        weight.new_ones((width, rows), dtype=torch.bool) if given is None else given.T.contiguous()
    )
    step = pattern.sizes[1] if pattern.kind == "n:m" else PANEL

    def zero(j: int, columns: Tensor, pivots: Tensor) -> Tensor:
        if given is None and j % step == 0:
            ahead = slice(j, min(j + step, width))
            costs = (columns[ahead] / pivots[ahead, None]).square()
            if pattern.kind == "n:m":
                keep[ahead] = n_of_m(costs.T, *pattern.sizes).T
            else:
                count = round(sparsity * ahead.stop * rows) - round(sparsity * j * rows)
                keep[ahead] = ~lowest(costs, count)
        return columns[j].where(keep[j], 0)

    return settle_columns(weight, moments, zero, step), keep.T
