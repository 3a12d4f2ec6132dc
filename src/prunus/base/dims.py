"""Arrange a tensor's dimensions as the rows and columns of matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Dims:
    """Where a tensor has its stack of separate matrices, and its features."""

    stack: tuple[int, ...]
    features: tuple[int, ...]

    def arrange(self, tensor: Tensor) -> Tensor:
        """A view with the stack first and the features last."""
        return tensor.movedim((*self.stack, *self.features), self._places)

    def as_matrix(self, weight: Tensor) -> Tensor:
        """A row for each output and a column for each input."""
        columns = math.prod(weight.shape[dim] for dim in self.features)
        return self.arrange(weight).reshape(-1, columns)

    def from_matrix(self, matrix: Tensor, shape: Sequence[int]) -> Tensor:
        """The inverse of ``as_matrix``, as a view where it can be."""
        arranged = self.arrange(matrix.new_empty(()).expand(*shape))
        return matrix.reshape(arranged.shape).movedim(self._places, (*self.stack, *self.features))

    @property
    def _places(self) -> tuple[int, ...]:
        return *range(len(self.stack)), *range(-len(self.features), 0)
