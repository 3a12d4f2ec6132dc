"""SparseGPT (Frantar and Alistarh, 2023): remove weights column by column, and let the columns
that are still to come make up for each."""

from __future__ import annotations

import torch
from torch import Tensor

from prunus.calibration import solver
from prunus.masks.patterns import Pattern, lowest, n_of_m

PANEL = 128  # columns whose effect on all the later ones is applied in one product


def sparsegpt(
    weight: Tensor, moments: Tensor, pattern: Pattern, sparsity: float, given: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The corrected weight and its mask, which is chosen on the way unless it is ``given``."""
    # Row j of this factor is the correction for column j, with the earlier columns held still.
    flipped = solver.cholesky(moments.flip(0, 1), solver.damping(moments)).flip(0, 1)
    identity = torch.eye(len(moments), dtype=moments.dtype, device=moments.device)
    factor = torch.linalg.solve_triangular(flipped, identity, upper=True)
    columns, pivots = weight.T.clone(memory_format=torch.contiguous_format), factor.diagonal()
    keep = torch.ones_like(columns, dtype=torch.bool) if given is None else given.T.contiguous()
    step = pattern.sizes[1] if pattern.kind == "n:m" else PANEL
    width, rows = step * max(1, PANEL // step), len(weight)
    for start in range(0, len(columns), width):
        stop = min(start + width, len(columns))
        errors = torch.empty_like(columns[start:stop])
        for j in range(start, stop):
            if given is None and j % step == 0:
                ahead = slice(j, min(j + step, stop))
                costs = (columns[ahead] / pivots[ahead, None]).square()
                if pattern.kind == "n:m":
                    keep[ahead] = n_of_m(costs.T, *pattern.sizes).T
                else:
                    count = round(sparsity * ahead.stop * rows) - round(sparsity * j * rows)
                    keep[ahead] = ~lowest(costs, count)
            errors[j - start] = columns[j].masked_fill(keep[j], 0) / pivots[j]
            columns[j:stop].addr_(factor[j, j:stop], errors[j - start], alpha=-1)
        columns[stop:].addmm_(factor[start:stop, stop:].T, errors, alpha=-1)
    return columns.masked_fill(~keep, 0).T, keep.T
