"""How many units each group keeps at each point of the schedule, in terms of the dense model."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from prunus.coupling.counts import choose_counts
from prunus.coupling.structure import Counts, Group, Structure
from prunus.cuts.analysis import Analysis
from prunus.cuts.width import goals
from prunus.cuts.width.allocation import allocate, damages
from prunus.cuts.width.budgets import Choices, channels, require_reachable
from prunus.tracing.algebra.polynomial import Polynomial
from prunus.training.options import PrunerOptions


@dataclass(frozen=True)
class Target:
    """``floors`` are the selected groups' last counts for a ratio, and their least for a budget."""

    options: PrunerOptions
    structure: Structure
    floors: Mapping[str, int]

    @staticmethod
    def of(analysis: Analysis, options: PrunerOptions) -> Target:
        selectors = {"kinds": options.kinds, "only": options.only, "ignore": options.ignore}
        goal = options.for_units()
        floors = goals.Target(goal, analysis, selectors, options.max_ratio, options.round_to).floors
        target = Target(options, analysis.structure, floors)
        if target.is_budget:
            target._require_reachable(target._choices(analysis.structure.full).least(target._cost))
        return target

    @cached_property
    def groups(self) -> list[Group]:
        return [self.structure.by_name[name] for name in self.floors]

    @cached_property
    def goal(self) -> goals.Goal:
        return self.options.for_units()

    @property
    def is_budget(self) -> bool:
        return self.goal.option != "ratio"

    def along_the_way(self, now: Counts, progress: float) -> Counts:
        """The counts that lie ``progress`` of the way to the floors, or else the present ones."""
        full = self.structure.full
        final = {**full, **{group.atom: self.floors[group.name] for group in self.groups}}
        if progress >= 1:
            return final
        shares = {atom: 1 - progress * (1 - final[atom] / size) for atom, size in full.items()}
        counts = choose_counts(self.structure, shares, self.options.round_to, once=False)
        counts = {atom: max(final[atom], min(now[atom], counts[atom])) for atom in counts}
        return counts if all(each.holds(counts) for each in self.structure.conditions) else now

    def within_budget(self, now: Counts, progress: float, damage: Mapping[str, Tensor]) -> Counts:
        """``damage`` has a number for each unit that is left."""
        choices, cost = self._choices(now), self._cost
        dense = float(cost(self.structure.full))
        budget = dense * (1 - progress * (1 - self._share))
        if not choices.ladders or cost(now) <= budget:
            return now
        # Only the last counts may give up round widths in order to come near the budget.
        costs = damages(choices.structure, choices.ladders, damage)
        counts = choices.counts(allocate(choices.cost(cost), costs, budget))
        if progress >= 1 or cost(counts) <= dense * self._share:
            counts = choices.within(cost, dense * self._share, damage)
            self._require_reachable(int(cost(counts)))
        return counts

    def _choices(self, now: Counts) -> Choices:
        """As for a model with these counts. Costs and conditions hold for any counts."""
        groups = (replace(g, size=now[g.atom] * g.sections) for g in self.structure.groups)
        floors = {group.atom: self.floors[group.name] for group in self.groups}
        return Choices(replace(self.structure, groups=tuple(groups)), floors, self.options.round_to)

    @cached_property
    def _cost(self) -> Polynomial:
        if self.goal.option == "global":
            return channels(self.groups)
        return self.structure.macs if self.goal.option == "keep_macs" else self.structure.params

    @property
    def _share(self) -> float:
        return float(1 - self.goal.value if self.goal.option == "global" else self.goal.value)

    def _require_reachable(self, least: int) -> None:
        dense = int(self._cost(self.structure.full))
        require_reachable(least, dense, self._share, self.goal.option)

    @cached_property
    def as_json(self) -> str:
        return json.dumps({"structure": self.structure.to_json(), "floors": self.floors})

    @staticmethod
    def from_json(text: str, options: PrunerOptions) -> Target:
        data: dict[str, Any] = json.loads(text)
        return Target(options, Structure.from_json(data["structure"]), data["floors"])
