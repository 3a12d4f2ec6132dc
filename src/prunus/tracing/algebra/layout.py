"""Where the units of each atom lie along a dimension, once the axes have stopped changing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from prunus.tracing.algebra.axes import Axis, Reason, find, frozen
from prunus.tracing.algebra.polynomial import Polynomial

FIXED = -1


class Factor(NamedTuple):
    atom: int  # or FIXED
    size: int
    stride: int


class Box(NamedTuple):
    """A strided grid of positions. Any nesting of products and concatenations is a few boxes."""

    offset: int
    factors: tuple[Factor, ...]

    @property
    def atoms(self) -> list[int]:
        return [factor.atom for factor in self.factors if factor.atom != FIXED]

    @property
    def size(self) -> int:
        return math.prod(factor.size for factor in self.factors)

    def grid(self) -> Tensor:
        """The positions, with one dimension for each factor."""
        grid = torch.tensor(self.offset, device="cpu")
        for factor in self.factors:
            grid = grid[..., None] + factor.stride * torch.arange(factor.size, device="cpu")
        return grid


Layout = tuple[Box, ...]


def positions(layout: Layout, atoms: Sequence[int]) -> Tensor:
    """Row ``u`` holds the positions of unit ``u`` of the product of ``atoms``."""
    blocks = []
    for box in layout:
        if atoms[-1] in box.atoms:
            order = [factor.atom for factor in box.factors]
            dims = [order.index(atom) for atom in atoms]
            grid = box.grid().movedim(dims, list(range(len(dims))))
            blocks.append(grid.reshape(math.prod(grid.shape[: len(dims)]), -1))
    return torch.cat(blocks, dim=1)


def width(layout: Layout) -> Polynomial:
    """The size of the dimension as a function of the atoms' counts."""
    return Polynomial.sum(
        Polynomial.product(
            Polynomial.constant(f.size) if f.atom == FIXED else Polynomial.variable(f.atom)
            for f in box.factors
        )
        for box in layout
    )


class Atoms:
    """Numbers the unfrozen atoms in order of first sight, and answers in those numbers."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self._layouts: dict[Axis, Layout] = {}
        self._atoms: dict[Axis, tuple[int, ...]] = {}
        self._widths: dict[Layout, Polynomial] = {}

    def layout(self, axis: Axis) -> Layout:
        axis = find(axis)
        if axis not in self._layouts:
            self._layouts[axis] = self._lay_out(axis)
        return self._layouts[axis]

    def width(self, axis: Axis) -> Polynomial:
        layout = self.layout(axis)
        if layout not in self._widths:
            self._widths[layout] = width(layout)
        return self._widths[layout]

    def volume(self, axes: Iterable[Axis]) -> Polynomial:
        return Polynomial.product(map(self.width, axes))

    def of(self, axes: Iterable[Axis]) -> dict[int, None]:
        """The atoms in these axes, as an ordered set."""
        found: dict[int, None] = {}
        for axis in axes:
            if axis not in self._atoms:
                self._atoms[axis] = tuple(a for box in self.layout(axis) for a in box.atoms)
            for atom in self._atoms[axis]:
                found[atom] = None
        return found

    def _lay_out(self, axis: Axis) -> Layout:
        if frozen(axis):
            return (Box(0, (Factor(FIXED, axis.size, 1),)),)
        if not axis.parts:
            atom = len(self.sizes)
            self.sizes[atom] = axis.size
            return (Box(0, (Factor(atom, axis.size, 1),)),)
        boxes: list[Box] = []
        if not axis.is_product:
            starts = itertools.accumulate((part.size for part in axis.parts), initial=0)
            for start, part in zip(starts, axis.parts, strict=False):
                boxes += [Box(start + box.offset, box.factors) for box in self.layout(part)]
            return tuple(boxes)
        boxes, stride = [Box(0, ())], axis.size
        for part in axis.parts:
            stride //= part.size
            boxes = [_nest(outer, box, stride) for outer in boxes for box in self.layout(part)]
        return tuple(boxes)


def reasons_in(axis: Axis) -> list[Reason]:
    """Why the frozen parts of an axis are frozen."""
    if reason := frozen(axis):
        return [reason]
    return [reason for part in find(axis).parts for reason in reasons_in(part)]


def _nest(outer: Box, inner: Box, stride: int) -> Box:
    scaled = (Factor(f.atom, f.size, f.stride * stride) for f in inner.factors)
    return Box(outer.offset + inner.offset * stride, (*outer.factors, *scaled))
