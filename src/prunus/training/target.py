"""Where the pruning of whole units is heading, in terms of the dense model."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from prunus.algebra.polynomial import Polynomial
from prunus.analyzing import Analysis
from prunus.errors import PrunusError
from prunus.structure import Counts, Group, Structure
from prunus.training import allocation
from prunus.training.options import Options


@dataclass(frozen=True)
class Target:
    """``final`` holds the last counts, unless the groups compete for a budget as training goes."""

    options: Options
    structure: Structure
    selected: list[str]
    final: Counts | None

    @staticmethod
    def of(analysis: Analysis, options: Options) -> Target:
        selectors = options.kinds, options.only, options.ignore
        ratios = analysis.selection.ratios(
            0.9 if options.ratio is None else options.ratio, *selectors
        )
        counts = analysis.counts_for(ratios, options.round_to)
        is_fixed = options.goal == "ratio" and options.scope == "layer"
        target = Target(options, analysis.structure, list(ratios), counts if is_fixed else None)
        if not is_fixed:
            target.counts(analysis.structure.full, 1.0, None)
        return target

    @cached_property
    def groups(self) -> list[Group]:
        return [self.structure.by_name[name] for name in self.selected]

    def counts(self, now: Counts, progress: float, scores: Mapping[Group, Tensor] | None) -> Counts:
        structure, options = self.structure, self.options
        if self.final is not None:
            return allocation.along_the_way(structure, now, self.final, progress, options.round_to)
        cost = allocation.cost_of(structure, options.goal, self.groups)
        if scores is None or options.scope == "layer":
            prices = allocation.even_prices(self.groups, now)
        else:
            prices = allocation.score_prices(scores, now, cost)
        budget = float(cost(structure.full)) * (1 - progress * (1 - self._kept_share))
        counts = allocation.within_budget(structure, now, prices, cost, budget, options.round_to)
        if progress >= 1 and cost(counts) > budget * (1 + 1e-9):
            raise PrunusError(self._out_of_reach(cost, counts))
        return counts

    @property
    def _kept_share(self) -> float:
        value = float(getattr(self.options, self.options.goal))
        return 1 - value if self.options.goal == "ratio" else value

    def _out_of_reach(self, cost: Polynomial, counts: Counts) -> str:
        least = float(cost(counts) / cost(self.structure.full))
        best = 1 - least if self.options.goal == "ratio" else least
        return (
            f"{self.options.describe()} is out of reach: the selected groups allow {best:.3f}. "
            "Select more, for instance with kinds=['hidden', 'heads', 'residual']."
        )

    @cached_property
    def as_json(self) -> str:
        final = None if self.final is None else list(self.final.items())
        structure = self.structure.to_json()
        return json.dumps({"structure": structure, "selected": self.selected, "final": final})

    @staticmethod
    def from_json(text: str, options: Options) -> Target:
        data: dict[str, Any] = json.loads(text)
        final = None if data["final"] is None else dict(data["final"])
        return Target(options, Structure.from_json(data["structure"]), data["selected"], final)
