"""The moments of a layer with too many inputs to hold them.

The paused batches still hold the rows. So any block of the matrix, and its product with another,
is one more pass over them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeGuard

import torch
from torch import Tensor

from prunus.base.ranks import Ranks

# Gives the same chunks each time: rows, and how much each counts if not all count alike.
Rows = Callable[[], Iterable[tuple[Tensor, Tensor | None]]]

SMALLEST_BLOCK = 32


@dataclass(frozen=True)
class WideMoments:
    """Of some of the rows' columns. Every rank must make the same calls."""

    rows: Rows
    count: int
    columns: Tensor
    centre: Tensor  # of all the columns, like ``squares``
    squares: Tensor
    widest: int  # that a block may be
    ranks: Ranks

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def device(self) -> torch.device:
        return self.squares.device

    def diagonal(self) -> Tensor:
        return self.squares[self.columns]

    def among(self, columns: Tensor | slice) -> WideMoments:
        return replace(self, columns=self.columns[columns])

    def spans(self, step: int = 1, together: bool = False) -> list[slice]:
        """Even blocks that start at multiples of ``step``, to be held one by one or together."""
        most = min(self.widest, 2 * self.widest**2 // len(self)) if together else self.widest
        count = math.ceil(len(self) / max(most, SMALLEST_BLOCK))
        size = step * math.ceil(len(self) / count / step)
        return [slice(start, start + size) for start in range(0, len(self), size)]

    def dense(self) -> Tensor:
        total = self.squares.new_zeros(len(self), len(self))
        for x in self._chunks():
            total.addmm_(x.T, x)
        return self._mean(total)

    def __matmul__(self, other: Tensor) -> Tensor:
        total = other.new_zeros(other.shape)
        for x in self._chunks():
            total.addmm_(x.T, x @ other)
        return self._mean(total)

    def _chunks(self) -> Iterator[Tensor]:
        for rows, weights in self.rows():
            x = rows[:, self.columns].to(self.centre) - self.centre[self.columns]
            yield x if weights is None else x.mul_(weights.to(x).sqrt()[:, None])

    def _mean(self, total: Tensor) -> Tensor:
        self.ranks.gather(None)  # raises if another rank has failed
        self.ranks.all_reduce(total)
        return total.div_(max(self.count, 1))


Moments = Tensor | WideMoments  # a vector is the diagonal alone


def diagonal_of(moments: Moments) -> Tensor:
    return moments if is_diagonal(moments) else moments.diagonal()


def is_diagonal(moments: Moments) -> TypeGuard[Tensor]:
    return isinstance(moments, Tensor) and moments.dim() == 1


def among(moments: Moments, columns: Tensor | slice) -> Moments:
    """Of these columns, in this order."""
    if isinstance(moments, WideMoments):
        return moments.among(columns)
    return moments[columns][:, columns]
