"""From one figure for the whole model to a count for each group."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from prunus.base.errors import PrunusError
from prunus.coupling.counts import choose_counts, tied_sets
from prunus.coupling.structure import Counts, Group, Structure
from prunus.cuts.width.allocation import WINDOW, allocate, damages, least_damaging
from prunus.cuts.width.ladders import Cost, Ladder, Terms, build_ladders, counts_at, height
from prunus.tracing.algebra.layout import Layout, width
from prunus.tracing.algebra.polynomial import Polynomial

RUNGS, FINE_RUNGS = 64, 256
ADVICE = "To go further, raise max_ratio or select more with kinds, only and ignore."


@dataclass(frozen=True)
class Choices:
    """The counts that the selected groups may end with. ``floors`` are the least, by atom.

    ``uniform`` gives the counts that a config can state for some ratios, where that is a demand.
    """

    structure: Structure
    floors: Mapping[int, int]
    round_to: int | None
    rungs: int = RUNGS
    uniform: Callable[[Mapping[str, float], int | None], Counts] | None = None

    @cached_property
    def ladders(self) -> list[Ladder]:
        sets, choose = tied_sets(self.structure, self.floors), self._choose
        if self.uniform:
            sets, choose = self._across_layers(sets), self._choose_uniform
        return build_ladders(self.structure.full, sets, self.floors, choose, self.rungs)

    def _across_layers(self, sets: list[list[int]]) -> list[list[int]]:
        """A config has one width for all layers. Only the MLPs' is free of the others."""
        merged: dict[bool, list[int]] = {}
        for atoms in sets:
            is_free = all(self.structure.by_atom[atom].kind == "hidden" for atom in atoms)
            merged.setdefault(is_free, []).extend(atoms)
        has_stream = any(self.structure.by_atom[atom].kind == "residual" for atom in self.floors)
        return [list(self.floors)] if has_stream else list(merged.values())

    @property
    def groups(self) -> list[Group]:
        movable = {atom for ladder in self.ladders for atom in ladder}
        return [group for group in self.structure.groups if group.atom in movable]

    def _choose(self, shares: Mapping[int, float]) -> Counts:
        return choose_counts(self.structure, shares, self.round_to, once=False)

    def _choose_uniform(self, shares: Mapping[int, float]) -> Counts:
        ratios = {self.structure.by_atom[atom].name: 1 - share for atom, share in shares.items()}
        assert self.uniform
        try:
            return self.uniform(ratios, self.round_to)
        except PrunusError:  # nothing would go
            return self.structure.full

    def cost(self, polynomial: Polynomial) -> Cost:
        return Cost(Terms(self.structure.full, self.ladders)(polynomial))

    def counts(self, rungs: Sequence[int]) -> dict[int, int]:
        return counts_at(self.structure.full, self.ladders, rungs)

    def damage(self, counts: Counts, scores: Mapping[str, Tensor]) -> float:
        return sum(damage_of(self.structure, counts, scores).values())

    def least(self, polynomial: Polynomial) -> int:
        flat = [np.zeros(height(ladder)) for ladder in self.ladders]
        rungs = allocate(self.cost(polynomial), flat, 0) if flat else []
        return int(polynomial(self.counts(rungs)))

    def within(
        self, polynomial: Polynomial, budget: float, scores: Mapping[str, Tensor]
    ) -> dict[int, int]:
        """The least damaging counts that cost at most ``budget``, and nearly that."""
        if not self.ladders:
            return dict(self.structure.full)
        damage = damages(self.structure, self.ladders, scores)
        counts = self.counts(allocate(self.cost(polynomial), damage, budget))
        if self.uniform:
            # Heads go from all layers at once. So coarse a step is worth ending well under budget.
            coarse = self.counts(least_damaging(self.cost(polynomial), damage, budget))
            if (
                self.damage(coarse, scores) < self.damage(counts, scores) / 2
                and polynomial(coarse) <= budget
            ):
                return coarse
        if polynomial(counts) < budget * (1 - WINDOW) and self.rungs < FINE_RUNGS:
            floors = {group.atom: self.floors[group.atom] for group in self.groups}
            finer = replace(self, floors=floors, round_to=self.round_to or 1, rungs=FINE_RUNGS)
            other = finer.within(polynomial, budget, scores)
            return other if polynomial(counts) < polynomial(other) <= budget else counts
        return counts


def damage_of(
    structure: Structure, counts: Counts, scores: Mapping[str, Tensor]
) -> dict[str, float]:
    """For each group, the sum of the scores of the units that go."""
    found = {}
    for name, own in scores.items():
        group = structure.by_name[name]
        ranked = own.view(group.sections, -1).sort(dim=1).values
        found[name] = float(ranked[:, : group.section_size - counts[group.atom]].sum())
    return found


def floor_of(group: Group, max_ratio: float) -> int:
    return max(1, math.ceil(group.section_size * (1 - max_ratio) - 1e-9))


def require_reachable(least: int, dense: int, share: float, option: str) -> None:
    if least <= dense * share:
        return
    kept = math.ceil(1000 * least / dense) / 1000
    noun = {"keep_params": "parameters", "keep_macs": "MACs"}.get(option)
    asked, best = (f"{option}={v:g}" if noun else f"ratio={1 - v:g}" for v in (share, kept))
    raise PrunusError(
        f"{asked} cannot be reached. With every selected group at its narrowest, {least:,} of the "
        f"{dense:,} {noun or 'channels'} stay, so the best is {best}. {ADVICE}"
    )


def _narrowest(group: Group) -> Layout:
    found = (tuple(b for b in m.layout if group.atom in b.atoms) for m in group.members)
    return min(found, key=lambda layout: sum(box.size for box in layout))


def channels(groups: Sequence[Group]) -> Polynomial:
    """The groups' total width, in which a head counts as many channels as it has."""
    return Polynomial.sum(dict.fromkeys(width(_narrowest(group)) for group in groups))


def channels_per_unit(group: Group) -> float:
    return sum(box.size for box in _narrowest(group)) / group.size
