"""Settle a weight column by column, and let the columns still to come make up for each error.

With zeroing this is SparseGPT, and with rounding GPTQ (Frantar et al., 2023).
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from prunus.calibration import solver
from prunus.calibration.wide import Moments

PANEL = 128  # columns whose effect on all the later ones is applied in one product

# Gives the final value of column ``j``, from ``j``, the transposed weight as it is corrected so far
# and the pivots. An error in a column costs its square over that of the pivot.
Settle = Callable[[int, Tensor, Tensor], Tensor]


def settle_columns(weight: Tensor, moments: Moments, settle: Settle, step: int = 1) -> Tensor:
    """At each multiple of ``step``, the next ``step`` columns hold all corrections so far."""
    columns = weight.T.clone(memory_format=torch.contiguous_format)
    pivots, ridge = weight.new_ones(len(columns)), solver.damping(moments)
    if isinstance(moments, Tensor):
        _settle_block(columns, pivots, 0, moments, ridge, settle, step)
        return columns.T
    for span in moments.spans(step):
        block = moments.among(span).dense()
        if span.start:  # each block first makes up for the errors of those before it
            columns[span] += solver.solve(block, (moments @ (weight.T - columns))[span], ridge)
        _settle_block(columns, pivots, span.start, block, ridge, settle, step)
    return columns.T


def _settle_block(
    every: Tensor,
    pivots: Tensor,
    first: int,
    moments: Tensor,
    ridge: float,
    settle: Settle,
    step: int,
) -> None:
    # Row j of this factor is the correction for column j, with the earlier columns held still.
    flipped = solver.cholesky(moments.flip(0, 1), ridge).flip(0, 1)
    identity = torch.eye(len(moments), dtype=moments.dtype, device=moments.device)
    factor = torch.linalg.solve_triangular(flipped, identity, upper=True)
    columns = every[first : first + len(factor)]
    pivots[first : first + len(factor)] = factor.diagonal()
    width = step * max(1, PANEL // step)
    for start in range(0, len(columns), width):
        stop = min(start + width, len(columns))
        errors = torch.empty_like(columns[start:stop])
        for j in range(start, stop):
            final = settle(first + j, every, pivots)
            errors[j - start] = (columns[j] - final) / factor[j, j]
            columns[j:stop].addr_(factor[j, j:stop], errors[j - start], alpha=-1)
            columns[j] = final
        columns[stop:].addmm_(factor[start:stop, stop:].T, errors, alpha=-1)
