"""How many units each group keeps at each point of the schedule."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from prunus.coupling.counts import choose_counts
from prunus.coupling.structure import Counts
from prunus.cuts.width.allocation import allocate, damages
from prunus.cuts.width.goals import Target


def along_the_way(target: Target, now: Counts, progress: float) -> Counts:
    """The counts that lie ``progress`` of the way to the floors, or else the present ones."""
    dense = target.dense
    final = {**dense.full, **target.choices(dense).floors}
    if progress >= 1:
        return final
    shares = {atom: 1 - progress * (1 - final[atom] / size) for atom, size in dense.full.items()}
    counts = choose_counts(dense, shares, target.round_to, once=False)
    counts = {atom: max(final[atom], min(now[atom], counts[atom])) for atom in counts}
    return counts if all(each.holds(counts) for each in dense.conditions) else now


def within_budget(
    target: Target, now: Counts, progress: float, damage: Mapping[str, Tensor]
) -> Counts:
    """``damage`` has a number for each unit that is left."""
    # The dense model's costs and conditions hold for any counts.
    groups = (
        replace(group, size=now[group.atom] * group.sections) for group in target.dense.groups
    )
    choices = target.choices(replace(target.dense, groups=tuple(groups)))
    cost, final = target.cost(choices), target.dense_cost * target.share
    budget = target.dense_cost * (1 - progress * (1 - target.share))
    if not choices.ladders or cost(now) <= budget:
        return now
    # Only the last counts may give up round widths in order to come near the budget.
    costs = damages(choices.structure, choices.ladders, damage)
    counts = choices.counts(allocate(choices.cost(cost), costs, budget))
    if progress >= 1 or cost(counts) <= final:
        counts = choices.within(cost, final, damage)
        target.require_reachable(int(cost(counts)))
    return counts
