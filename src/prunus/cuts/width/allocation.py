"""Spend a budget where it does the least damage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from prunus.coupling.counts import Array
from prunus.coupling.structure import Structure
from prunus.cuts.width.ladders import Cost, Ladder, Rungs

WINDOW = 0.02  # how far under a budget is near enough


def damages(
    structure: Structure, ladders: Sequence[Ladder], scores: Mapping[str, Tensor]
) -> list[Array]:
    """For each rung of each ladder, the sum of the scores of the units that are gone there."""

    def lost(atom: int, counts: Array) -> Array:
        group = structure.by_atom[atom]
        ranked = scores[group.name].view(group.sections, -1).sort(dim=1)[0].sum(0)
        sums = torch.cat([ranked.new_zeros(1), ranked.cumsum(0)]).numpy()
        return np.take(sums, group.section_size - counts)

    return [np.sum([lost(*item) for item in ladder.items()], axis=0) for ladder in ladders]


def least_damaging(cost: Cost, damage: Sequence[Array], budget: float) -> list[int]:
    """As ``allocate``, however far under the budget that ends."""
    return _climb(cost, damage, _descend(cost, damage, budget, 0), budget)


def allocate(cost: Cost, damage: Sequence[Array], budget: float) -> list[int]:
    """The rungs that cost at most ``budget``, or the cheapest if none do."""
    plain = least_damaging(cost, damage, budget)
    if not cost(plain) < budget * (1 - WINDOW):
        return plain
    # The last step was a coarse one, and nothing fine could be given back.
    near = _climb(cost, damage, _descend(cost, damage, budget, budget * (1 - WINDOW)), budget)
    return near if cost(plain) < cost(near) <= budget else plain


def _descend(cost: Cost, damage: Sequence[Array], budget: float, lowest: float) -> list[int]:
    """Take the move with the least damage for what it saves, until the budget is met."""
    rungs = [0] * len(damage)
    total, changes = cost(rungs), [cost.along(index, rungs) for index in range(len(damage))]

    def best(index: int) -> tuple[float, int, int, int]:
        saved, here = -changes[index], rungs[index]
        (options,) = ((saved > 0) & (total - saved >= lowest)).nonzero()
        if not len(options):
            return np.inf, 0, index, here
        # Saving more than is still needed is worth nothing.
        prices = (damage[index][options] - damage[index][here]) / saved[options].clip(
            max=max(total - budget, 1e-9)
        )
        # Among equal prices the ladder that has moved least goes first.
        return float(prices.min()), here, index, int(options[prices.argmin()])

    moves = [best(index) for index in range(len(damage))]
    while total > budget and (move := min(moves))[0] < np.inf:
        index, rung = move[2:]
        if (fresh := best(index)) != move:
            moves[index] = fresh
            continue
        total, rungs[index] = total + changes[index][rung], rung
        for other in cost.neighbours(index):
            changes[other] = cost.along(other, rungs)
            moves[other] = best(other)
    return rungs


def _climb(cost: Cost, damage: Sequence[Array], start: Rungs, budget: float) -> list[int]:
    """Give back what still fits, most valuable first."""
    rungs = list(start)
    while True:
        spare, moves = budget - cost(rungs), []
        for index, here in enumerate(rungs):
            added = cost.along(index, rungs)
            for rung in ((added > 0) & (added <= spare)).nonzero()[0].tolist():
                if (gain := damage[index][here] - damage[index][rung]) >= 0:
                    moves.append((gain / added[rung], index, rung))
        if not moves:
            return rungs
        _, index, rungs[index] = max(moves)
