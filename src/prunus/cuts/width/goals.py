"""How much is to go: a ratio for each group, or one figure for the whole model."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

from prunus.base.errors import PrunusError
from prunus.coupling.selection import Ratio, check_ratio
from prunus.coupling.structure import Group, Structure
from prunus.cuts.analysis import Analysis
from prunus.cuts.width.budgets import Choices, channels, floor_of, require_reachable
from prunus.tracing.algebra.polynomial import Polynomial

MAX_RATIO = 0.9


@dataclass(frozen=True)
class Goal:
    option: str
    value: Any

    @staticmethod
    def of(global_ranking: bool = False, **options: Any) -> Goal:
        given = {name: value for name, value in options.items() if value is not None}
        if len(given) != 1:
            found = f", not {' and '.join(given)}" if given else ", such as ratio=0.3"
            raise PrunusError(f"Say how much to remove with one of {', '.join(options)}{found}.")
        ((option, value),) = given.items()
        if option in ("min_score", "min_agreement"):  # a search sets the share
            return Goal("keep_macs", 1.0)
        if option == "ratio":
            return Goal("global", check_ratio(value)) if global_ranking else Goal(option, value)
        number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else 0
        if option == "speedup" and not 1 < number < math.inf:
            raise PrunusError(f"speedup is a factor above 1 (such as 1.5), not {value!r}.")
        if option != "speedup" and not 0 < number <= 1:
            raise PrunusError(
                f"{option} is the share to keep, above 0 and at most 1 (such as 0.5), "
                f"not {value!r}."
            )
        return Goal(option, number)


@dataclass(frozen=True)
class Target:
    """A goal in terms of the dense model's groups, which may be reached in several steps.

    ``floors`` are the selected groups' last counts for a ratio, and their least for a budget.
    """

    goal: Goal
    dense: Structure
    floors: Mapping[str, int]
    round_to: int | None

    @staticmethod
    def of(
        goal: Goal,
        analysis: Analysis,
        selectors: Mapping[str, Any],
        max_ratio: Ratio | None,
        round_to: int | None,
        has_depth: bool = False,
    ) -> Target:
        """Raises if nothing is selected, unless there are blocks to drop."""
        groups = analysis.structure.by_name
        caps = {} if max_ratio is None else caps_of(analysis, max_ratio)
        if goal.option == "ratio":
            ratios = analysis.selection.ratios(goal.value, **selectors)
            ratios = {name: min(ratio, caps.get(name, 1)) for name, ratio in ratios.items()}
            fewest = {groups[name].atom: floor_of(groups[name], cap) for name, cap in caps.items()}
            final = analysis.counts_for(ratios, round_to, fewest)
            floors = {name: final[groups[name].atom] for name in ratios}
        else:
            names = analysis.selection.choose(**selectors)
            floors = {name: floor_of(groups[name], caps.get(name, MAX_RATIO)) for name in names}
            if not names and not has_depth:
                analysis.counts_for({}, round_to)  # raises, and says why nothing is selected
        return Target(goal, analysis.structure, floors, round_to)

    @cached_property
    def groups(self) -> list[Group]:
        return [self.dense.by_name[name] for name in self.floors]

    @property
    def share(self) -> float:
        """Of the dense model's cost, what a budget keeps."""
        return float(1 - self.goal.value if self.goal.option == "global" else self.goal.value)

    @cached_property
    def dense_cost(self) -> int:
        return int(self.cost(self.choices(self.dense))(self.dense.full))

    @property
    def budget(self) -> float:
        return self.dense_cost * self.share

    def cost(self, choices: Choices) -> Polynomial:
        """What a budget counts."""
        structure = choices.structure
        if self.goal.option == "global":
            return channels([structure.by_atom[atom] for atom in choices.floors])
        return structure.macs if self.goal.option == "keep_macs" else structure.params

    def choices(self, structure: Structure, origins: Mapping[str, str] | None = None) -> Choices:
        """For a model on the way. ``origins`` has each group's name in the dense one."""
        origins = {name: name for name in structure.by_name} if origins is None else origins
        floors = {
            group.atom: min(self.floors[origins[group.name]], group.section_size)
            for group in structure.groups
            if origins.get(group.name) in self.floors
        }
        return Choices(structure, floors, self.round_to)

    @cached_property
    def as_json(self) -> str:
        return json.dumps({"structure": self.dense.to_json(), "floors": self.floors})

    def require_reachable(self, least: int) -> None:
        require_reachable(least, self.dense_cost, self.share, self.goal.option)


def caps_of(analysis: Analysis, max_ratio: Ratio) -> dict[str, float]:
    if not isinstance(max_ratio, Mapping):
        return dict.fromkeys(analysis.structure.by_name, check_ratio(max_ratio, "max_ratio"))
    return {
        name: check_ratio(share, "max_ratio")
        for selector, share in max_ratio.items()
        for name in analysis.selection.resolve([selector])
    }
