"""How much is to go: a ratio for each group, or one figure for the whole model."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch import nn

from prunus.base.errors import PrunusError
from prunus.calibration.data import Progress
from prunus.calibration.scores import Scores
from prunus.coupling.counts import choose_counts
from prunus.coupling.selection import Ratio, check_ratio
from prunus.coupling.structure import Counts, Group
from prunus.cuts.analysis import Analysis
from prunus.cuts.uniform.planning import UniformAnalysis
from prunus.cuts.width.budgets import Choices, channels, floor_of, require_reachable
from prunus.cuts.width.speed import SpeedSearch

MAX_RATIO = 0.9

Estimate = Callable[[Sequence[Group]], Scores]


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


class Target:
    """A goal, in terms of the dense model's groups. It may be reached in several steps."""

    def __init__(
        self,
        goal: Goal,
        analysis: Analysis,
        selectors: Mapping[str, Any],
        max_ratio: Ratio | None,
        round_to: int | None,
    ) -> None:
        self.goal, self.dense, self.round_to = goal, analysis, round_to
        selection, groups = analysis.selection, analysis.structure.by_name
        caps = {} if max_ratio is None else _caps(analysis, max_ratio)
        if goal.option == "ratio":
            ratios = selection.ratios(goal.value, **selectors)
            ratios = {name: min(ratio, caps.get(name, 1)) for name, ratio in ratios.items()}
            final = analysis.counts_for(ratios, round_to)
            self.floors = {name: final[groups[name].atom] for name in ratios}
            return
        names = selection.choose(**selectors)
        self.floors = {name: floor_of(groups[name], caps.get(name, MAX_RATIO)) for name in names}
        if not names:
            analysis.counts_for({}, round_to)  # raises, and says why nothing is selected

    def counts(
        self,
        analysis: Analysis,
        origins: Mapping[str, str],
        steps_left: int,
        estimate: Estimate,
        progress: Progress,
        served: nn.Module,
        speed_so_far: float = 1,
    ) -> Counts:
        """The counts after the next step. ``origins`` has each group's name in the dense model."""
        structure, (option, value) = analysis.structure, (self.goal.option, self.goal.value)
        floors = {
            group.atom: min(self.floors[origins[group.name]], group.section_size)
            for group in structure.groups
            if origins.get(group.name) in self.floors
        }
        if option == "ratio":
            return self._toward(analysis, floors, steps_left)
        uniform = analysis.counts_for if isinstance(analysis, UniformAnalysis) else None
        choices = Choices(structure, floors, self.round_to, uniform=uniform)
        if option == "speedup":
            if value <= speed_so_far:
                return structure.full
            search = SpeedSearch(served, analysis, choices, progress)
            if analysis is self.dense:
                search.require_reachable(value)
            wanted = (value / speed_so_far) ** (1 / steps_left)
            return search.counts(wanted, estimate(choices.groups))
        if option == "global":
            cost = channels([structure.by_atom[atom] for atom in floors])
            whole = channels([self.dense.structure.by_name[name] for name in self.floors])
            dense, share = whole(self.dense.structure.full), 1 - value
        else:
            noun = option.removeprefix("keep_")
            cost, dense, share = getattr(structure, noun), getattr(self.dense, noun), value
        if analysis is self.dense:
            require_reachable(choices.least(cost), dense, share, option)
        now = cost(structure.full)
        if now <= dense * share:
            return structure.full
        budget = dense * share * (now / (dense * share)) ** (1 - 1 / steps_left)
        return choices.within(cost, budget, estimate(choices.groups))

    def _toward(self, analysis: Analysis, final: Counts, steps_left: int) -> Counts:
        full = analysis.structure.full
        if steps_left == 1:
            return {**full, **final}
        shares = {atom: (count / full[atom]) ** (1 / steps_left) for atom, count in final.items()}
        counts = choose_counts(analysis.structure, shares, self.round_to, once=False)
        # A group that is down to one unit is no group at the next step, and its partners change.
        is_past = any(counts[a] < max(count, min(2, full[a])) for a, count in final.items())
        return full if is_past else counts


def _caps(analysis: Analysis, max_ratio: Ratio) -> dict[str, float]:
    if not isinstance(max_ratio, Mapping):
        return dict.fromkeys(analysis.structure.by_name, check_ratio(max_ratio, "max_ratio"))
    return {
        name: check_ratio(share, "max_ratio")
        for selector, share in max_ratio.items()
        for name in analysis.selection.resolve([selector])
    }
