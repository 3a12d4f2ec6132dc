"""Follow the dense model's groups through several cuts."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from prunus.coupling.structure import Group, Member, Structure


class Lineage:
    def __init__(self, dense: Structure) -> None:
        self.dense = dense
        self._alive: dict[tuple[str, int], Tensor] = {}  # the original indices that are left

    def record(self, structure: Structure, keep: Mapping[str, list[int]]) -> None:
        for key, kept in structure.kept_positions(keep).items():
            self._alive[key] = self._alive[key][kept] if key in self._alive else kept

    def origins(self, structure: Structure) -> dict[str, str]:
        """For each group of a later analysis, the dense model's group with the same units."""
        if not self._alive:
            return {name: name for name in structure.by_name}
        holders: dict[tuple[str, int], list[tuple[Group, Member]]] = {}
        for group in self.dense.groups:
            for member in group.members:
                holders.setdefault((member.tensor, member.dim), []).append((group, member))
        found = {}
        for group in structure.groups:
            key = (group.members[0].tensor, group.members[0].dim)
            at = group.members[0].positions
            at = self._alive[key][at] if key in self._alive else at
            # The coarsest that has each of these units inside one of its own, and no two in one.
            for old, member in sorted(holders.get(key, []), key=lambda pair: pair[0].size):
                owner = torch.full((self.dense.shapes[key[0]][key[1]],), -1, device="cpu")
                owner[member.positions] = torch.arange(old.size, device="cpu")[:, None]
                units = owner[at]
                is_inside = bool((units == units[:, :1]).all() and units.min() >= 0)
                if is_inside and len(units[:, 0].unique()) == group.size:
                    found[group.name] = old.name
                    break
        return found

    def keep(self) -> dict[str, list[int]]:
        """One plan's ``keep`` for all the cuts so far."""
        result = {}
        for group in self.dense.groups:
            member = group.members[0]
            if (alive := self._alive.get((member.tensor, member.dim))) is not None:
                stays = torch.isin(member.positions, alive).any(1).view(group.sections, -1)
                # A section that went as a whole must still name as many units as the others.
                stays[~stays.any(1), : int(stays.sum(1).max())] = True
                if not stays.all():
                    result[group.name] = stays.flatten().nonzero()[:, 0].tolist()
        return result
