"""How many units each group keeps: as near the request as the model's conditions allow."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from prunus.base.arguments import whole
from prunus.coupling.structure import COUNTED_KINDS, Structure
from prunus.tracing.algebra.layout import Box
from prunus.tracing.algebra.polynomial import Condition, settle

Array = np.ndarray[Any, Any]

# Choices tried for each group of a tied set, after which the whole set keeps its size.
TRIES_PER_GROUP = 200


def default_step(width: int) -> int:
    """Vector units and tensor cores work on blocks of 8 or 16. Narrow layers are not rounded."""
    return 16 if width >= 256 else 8 if width >= 64 else 1


def choose_counts(
    structure: Structure,
    shares: Mapping[int, float],
    round_to: int | None = None,
    once: bool = True,
    fewest: Mapping[int, int] | None = None,
) -> dict[int, int]:
    """The count of every atom, given the share that some of them should keep.

    With ``once``, a dimension made of several factors with the same share shrinks by that share
    once. Without it, each factor does. No atom keeps less than its entry in ``fewest``.
    """
    whole("round_to", round_to, 1)
    fixed = [atom for atom in structure.full if shares.get(atom, 1) >= 1]
    conditions, held = settle(structure.conditions, structure.full, fixed)
    counts = {atom: structure.full[atom] for atom in (*fixed, *held)}
    _CountSearch(structure, shares, round_to, once, conditions, counts, fewest or {}).run()
    return counts


class _CountSearch:
    """Depth first through each set of tied groups, trying the best count of each group first."""

    def __init__(
        self,
        structure: Structure,
        shares: Mapping[int, float],
        round_to: int | None,
        once: bool,
        conditions: list[Condition],
        counts: dict[int, int],
        fewest: Mapping[int, int],
    ) -> None:
        self.fewest = fewest
        self.groups, self.full = structure.by_atom, structure.full
        self.shares, self.round_to, self.once, self.counts = shares, round_to, once, counts
        self.uses: dict[int, list[Condition]] = defaultdict(list)
        for condition in conditions:
            for atom in condition.variables:
                self.uses[atom].append(condition)
        # Coarse choices come first, so that fine ones can make up for them.
        free = (atom for atom in self.full if atom not in counts)
        self.order = sorted(
            free, key=lambda atom: (self.groups[atom].sections > 1, self.full[atom])
        )

    def run(self) -> None:
        rank = {atom: index for index, atom in enumerate(self.order)}
        for atom in self.order:
            if atom not in self.counts:
                self._solve(self._tied_set(atom, rank))

    def _tied_set(self, first: int, rank: Mapping[int, int]) -> list[int]:
        """In an order that puts each group which an equation decides right after its causes."""
        order: dict[int, None] = {}
        reached, decided = {first}, [first]
        while reached:
            atom = decided.pop() if decided else min(reached, key=rank.__getitem__)
            if atom in order:
                continue
            order[atom] = None
            reached.discard(atom)
            for condition in self.uses[atom]:
                rest = [other for other in condition.variables if other not in order]
                reached.update(rest)
                if len(rest) == 1 and condition.relation == "==":
                    decided += rest
        return list(order)

    def _solve(self, atoms: list[int]) -> None:
        stack = [self._candidates(atoms[0])]
        for _ in range(TRIES_PER_GROUP * len(atoms)):
            atom, count = atoms[len(stack) - 1], next(stack[-1], None)
            if count is None:
                self.counts.pop(atom, None)
                stack.pop()
                continue
            self.counts[atom] = count
            if len(stack) == len(atoms):
                return
            stack.append(self._candidates(atoms[len(stack)]))
        self.counts.update({atom: self.full[atom] for atom in atoms})

    def _candidates(self, atom: int) -> Iterator[int]:
        """The counts that the conditions allow so far, best first."""
        options = np.arange(self.fewest.get(atom, 1), self.full[atom] + 1)
        for condition in self.uses[atom]:
            others = [other for other in condition.variables if other != atom]
            if all(other in self.counts for other in others):
                values = {other: self.counts[other] for other in others}
                options = options[condition.holds({**values, atom: options})]
        boxes = list(
            {b: None for m in self.groups[atom].members for b in m.layout if atom in b.atoms}
        )
        partners = {tuple(sorted(self._partners(atom, box))) for box in boxes}
        step = self._step(atom, min(boxes, key=lambda box: box.size))
        # The full size counts as round, and as standing for the next multiple above it.
        is_odd = (options % step != 0) & (options != self.full[atom])
        share = np.where(is_odd, options, -(-options // step) * step) / self.full[atom]
        own = self._error(atom, share, ())
        joint = sum(
            (self._error(atom, share, others) for others in sorted(partners) if others), 0 * own
        )
        keys = (-options, own * (() in partners), joint if any(partners) else own, is_odd)
        return map(int, options[np.lexsort(np.round(np.array(keys, dtype=float), 9))])

    def _partners(self, atom: int, box: Box) -> list[int]:
        share = self.shares[atom] if self.once else None
        return [
            other for other in box.atoms if other != atom and self.shares.get(other, 1) == share
        ]

    def _error(self, atom: int, share: Array, partners: tuple[int, ...]) -> Array:
        """How far a dimension ends from its share, if the open partners then do their best."""
        reachable = np.ones(1)
        for other in partners:
            size = self.full[other]
            counts = [self.counts[other]] if other in self.counts else range(1, size + 1)
            reachable = np.unique(np.outer(reachable, np.array(counts) / size))
        target = self.shares[atom]
        above = np.searchsorted(reachable, target / share).clip(max=len(reachable) - 1)
        nearest = reachable[np.stack([above, (above - 1).clip(min=0)])]
        return np.abs(nearest * share - target).min(axis=0)  # type: ignore[no-any-return]

    def _step(self, atom: int, narrowest: Box) -> int:
        """The multiple that makes the narrowest dimension with this atom a round width."""
        kind = self.groups[atom].kind
        others = [f for f in narrowest.factors if f.atom != atom and kind != "head_dim"]
        if kind in COUNTED_KINDS or any(
            f.atom in self.full and f.atom not in self.counts for f in others
        ):
            return 1
        step = self.round_to or default_step(self.full[atom] * math.prod(f.size for f in others))
        return step // math.gcd(step, math.prod(self.counts.get(f.atom, f.size) for f in others))


def tied_sets(structure: Structure, atoms: Iterable[int]) -> list[list[int]]:
    """The atoms in sets whose counts no condition relates, while all others stay whole."""
    sets = {atom: [atom] for atom in atoms}
    fixed = [atom for atom in structure.full if atom not in sets]
    for condition in settle(structure.conditions, structure.full, fixed)[0]:
        joined = sorted({each for atom in condition.variables for each in sets[atom]})
        sets.update(dict.fromkeys(joined, joined))
    return [members for atom, members in sets.items() if atom == members[0]]
