"""How many units each group keeps at each point of the schedule."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from prunus.algebra.polynomial import Polynomial
from prunus.planning.counts import choose_counts
from prunus.structure import Counts, Group, Structure

# Where groups compete, none falls below this share of its units.
LEAST_SHARE = 0.1


def along_the_way(
    structure: Structure, now: Counts, final: Counts, progress: float, round_to: int | None
) -> Counts:
    """The counts that lie ``progress`` of the way to ``final``, or else the present ones."""
    if progress >= 1:
        return final
    shares = {atom: 1 - progress * (1 - final[atom] / n) for atom, n in structure.full.items()}
    counts = choose_counts(structure, shares, round_to, once=False)
    counts = {atom: max(final[atom], min(now[atom], counts[atom])) for atom in counts}
    return counts if _allowed(structure, counts) else now


def cost_of(structure: Structure, goal: str, selected: list[Group]) -> Polynomial:
    if goal != "ratio":
        return structure.macs if goal == "keep_macs" else structure.params
    return Polynomial.sum(
        Polynomial.variable(group.atom) * Polynomial.constant(group.sections) for group in selected
    )


def even_prices(selected: list[Group], now: Counts) -> dict[int, Tensor]:
    """Prices by which all groups lose about the same share."""
    return {
        g.atom: (torch.arange(g.section_size - now[g.atom], g.section_size, device="cpu") + 0.5)
        / g.section_size
        for g in selected
    }


def score_prices(
    scores: Mapping[Group, Tensor], now: Counts, cost: Polynomial
) -> dict[int, Tensor]:
    """Each removal's score over the cost that it saves. Removed units have the score -inf."""
    ranked = {
        group: score.view(group.sections, -1).sort().values[:, -now[group.atom] :].sum(0)
        for group, score in scores.items()
    }
    floor = min(0.0, *(float(values.min()) for values in ranked.values()))
    total = cost(now)
    return {
        group.atom: (values - floor)
        / max(1.0, float(total - cost({**now, group.atom: now[group.atom] - 1})))
        for group, values in ranked.items()
    }


def within_budget(
    structure: Structure,
    now: Counts,
    prices: Mapping[int, Tensor],
    cost: Polynomial,
    budget: float,
    round_to: int | None,
) -> Counts:
    """Remove the cheapest units until the cost is met, or as many as may go.

    ``prices`` holds, for each atom, the ascending prices of its remaining units.
    """
    offers = sorted(
        (price, atom)
        for atom, values in prices.items()
        for price in values.tolist()[: -max(1, round(LEAST_SHARE * structure.full[atom]))]
    )

    @cache
    def after(removals: int) -> Counts:
        gone = Counter(atom for _, atom in offers[:removals])
        shares = {atom: (now[atom] - gone[atom]) / structure.full[atom] for atom in prices}
        counts = choose_counts(structure, shares, round_to, once=False)
        counts = {atom: min(now[atom], count) for atom, count in counts.items()}
        return counts if _allowed(structure, counts) else now

    return after(bisect.bisect(range(len(offers)), False, key=lambda n: cost(after(n)) <= budget))


def _allowed(structure: Structure, counts: Counts) -> bool:
    return all(condition.holds(counts) for condition in structure.conditions)
