"""Translate between the positions of a value on the tape and the units of groups.

Facts about a value are compact tensors: of the value's rank, and of length 1 in each dimension
that no group lies along, such as the batch.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from prunus.coupling.findings import Findings
from prunus.coupling.structure import Group
from prunus.tracing.algebra.axes import Axis
from prunus.tracing.algebra.layout import Layout, positions
from prunus.tracing.tape import Value

ABSENT = -1

Flags = dict[str, Tensor]  # by group name, a boolean for each unit


class Units:
    def __init__(self, findings: Findings) -> None:
        self.atoms, self.structure = findings.atoms, findings.structure
        self._indices: dict[tuple[Layout, int], Tensor] = {}

    def groups(self, axes: Iterable[Axis]) -> list[Group]:
        by_atom = self.structure.by_atom
        return [by_atom[atom] for atom in self.atoms.of(axes) if atom in by_atom]

    def dims(self, value: Value) -> list[int]:
        return [dim for dim, axis in enumerate(value.axes) if self.atoms.of([axis])]

    def ids(self, axes: tuple[Axis, ...], group: Group) -> Tensor | None:
        """The unit at each position. None unless each factor of the group lies along one axis."""
        ids = torch.zeros([1] * len(axes), dtype=torch.long, device="cpu")
        for atom in group.members[0].atoms:
            dims = [dim for dim, axis in enumerate(axes) if atom in self.atoms.of([axis])]
            if len(dims) != 1:
                return None
            index = along(self._index(axes[dims[0]], atom), dims[0], len(axes))
            ids = torch.where((ids < 0) | (index < 0), ABSENT, ids * self.atoms.sizes[atom] + index)
        return ids

    def touched(self, axes: tuple[Axis, ...], group: Group, flags: Tensor) -> Tensor:
        """The units that have a flag at any of their positions."""
        ids = self.ids(axes, group)
        if ids is None:
            return every(group, bool(flags.any()))
        others = [dim for dim, size in enumerate(ids.shape) if size == 1]
        found = every(group, False)
        found[ids[(flags.any(others, keepdim=True) if others else flags).cpu() & (ids >= 0)]] = True
        return found

    def at_positions(self, axis: Axis, flags: Mapping[str, Tensor]) -> Tensor:
        """False at the positions of any unit that is flagged false."""
        result = torch.ones(axis.size, dtype=torch.bool, device="cpu")
        for group in self.groups([axis]):
            if group.name in flags and (ids := self.ids((axis,), group)) is not None:
                result &= flags[group.name][ids] | (ids < 0)
        return result

    def _index(self, axis: Axis, atom: int) -> Tensor:
        layout = self.atoms.layout(axis)
        if (layout, atom) not in self._indices:
            index = torch.full((axis.size,), ABSENT, device="cpu")
            rows = positions(layout, [atom])
            index[rows] = torch.arange(len(rows), device="cpu")[:, None]
            self._indices[layout, atom] = index
        return self._indices[layout, atom]


def every(group: Group, flag: bool) -> Tensor:
    return torch.full((group.size,), flag, device="cpu")


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """A vector as a compact tensor."""
    return vector.reshape([-1 if each == dim else 1 for each in range(rank)])
