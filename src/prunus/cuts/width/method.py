"""One step of pruning: rank the units, refit what consumes them, and cut."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from prunus.base.arguments import choice
from prunus.base.errors import PrunusError
from prunus.calibration.batchnorm import reestimate
from prunus.calibration.checking import try_cut
from prunus.calibration.dense_fit import fit_to_dense
from prunus.calibration.refit import refit
from prunus.calibration.scores import Scores
from prunus.calibration.teacher import dense_copy
from prunus.coupling.magnitude import best_units
from prunus.coupling.structure import Counts, Group
from prunus.cuts.analysis import Analysis
from prunus.cuts.plan.plan import Report
from prunus.cuts.repair import EFFORTS
from prunus.cuts.session import Session
from prunus.cuts.width.budgets import Choices, damage_of
from prunus.cuts.width.importance import (
    DAMAGES,
    Importance,
    as_damage,
    per_channel,
    rank,
    resolve,
    steepened,
)
from prunus.surgery import SetValue
from prunus.tracing.algebra.polynomial import Polynomial

Refit = bool | Literal["bias"]


@dataclass(frozen=True)
class Method:
    importance: Importance
    refit: Refit
    reestimate_bn: bool
    effort: str = "quick"

    @staticmethod
    def of(
        importance: Importance | None,
        refit: Refit | None,
        reestimate_bn: bool,
        has_data: bool,
        effort: str = "quick",
    ) -> Method:
        if refit not in (None, True, False, "bias"):
            raise PrunusError(f"refit is True, False or 'bias', not {refit!r}.")
        if refit not in (None, "bias"):
            refit = bool(refit)
        for name, value in (("refit", refit), ("reestimate_bn", reestimate_bn)):
            if value and not has_data:
                raise PrunusError(f"{name} needs data. Pass some batches of inputs.")
        importance = resolve(importance, has_data)
        if refit is None:
            refit = "bias" if importance == "activation" else has_data
        effort = choice("effort", effort, EFFORTS)
        if effort == "high" and refit is not True:
            raise PrunusError(
                "effort='high' needs data, and the full refit that it has by default."
            )
        return Method(importance, refit, reestimate_bn, effort)


class PruningStep:
    def __init__(self, session: Session, analysis: Analysis, method: Method) -> None:
        self.session, self.analysis, self.method = session, analysis, method
        self.calibration = session.calibration(analysis)
        self.ranks = session.ranks
        self.scores: Scores = {}
        self._damages: Scores = {}  # where the importance's own scores are none

    def _ranked(self, groups: Sequence[Group]) -> Scores:
        missing = [group for group in groups if group.name not in self.scores]
        found = rank(self.method.importance, missing, self.analysis.model, self.calibration)
        self.scores |= self.ranks.agree(found)
        return {group.name: self.scores[group.name] for group in groups}

    def damage(self, groups: Sequence[Group]) -> Scores:
        """What each unit is worth to the model's output, for a budget."""
        if self.calibration:
            if self.method.importance in DAMAGES:
                return steepened(self._ranked(groups), groups)
            by = "obs" if self.method.refit is True else "activation"
            missing = [group for group in groups if group.name not in self._damages]
            self._damages |= rank(by, missing, self.analysis.model, self.calibration)
            return steepened(self._damages, groups)
        if self.method.importance == "lamp":
            return self._ranked(groups)
        return as_damage(self._ranked(groups))

    @property
    def tries_cuts(self) -> bool:
        return self.method.effort != "quick" and self.method.refit is True

    def measured_damage(self, choices: Choices, cost: Polynomial, budget: float) -> Scores:
        """``damage``, corrected by trying the cut that it leads to. Its unit is the distance."""
        assert self.calibration
        scores = self.ranks.agree(self.damage(choices.groups))
        counts = choices.within(cost, budget, scores)
        groups = [group for group in choices.groups if counts[group.atom] < group.section_size]
        if not groups:
            return scores
        keep = {g.name: best_units(g, scores[g.name], counts[g.atom]) for g in groups}
        estimates = damage_of(choices.structure, counts, scores)
        outcome = self.ranks.agree(try_cut(self.calibration, keep, estimates))
        scores = {name: outcome.factors.get(name, 1) * own for name, own in scores.items()}
        total = choices.damage(counts, scores)
        if not (total > 0 and 0 < outcome.distance < math.inf):
            return scores
        return {name: own * (outcome.distance / total) for name, own in scores.items()}

    def comparable(self, groups: Sequence[Group]) -> Scores:
        return per_channel(self.method.importance, self._ranked(groups), groups)

    def cut(self, counts: Counts, selected: Iterable[str]) -> Report:
        groups = [g for g in self.analysis.groups if counts[g.atom] < g.section_size]
        keep, values = self.choose(groups, counts)
        plan = self.analysis.plan_for(keep, selected)
        plan.scores = {name: scores for name, scores in self.scores.items() if name in keep}
        calibration, surgery, model = self.calibration, self.session.surgery, self.session.model
        is_inexact = self.method.refit is True and not all(group.exact for group in groups)
        dense = dense_copy(calibration) if calibration and is_inexact else None
        report = plan.apply_in(surgery, values)
        del values
        if not calibration:
            return report
        if dense is not None:
            fitted = fit_to_dense(calibration, dense, keep)
            surgery.apply(SetValue(*item) for item in fitted.items())
        if self.method.reestimate_bn:
            surgery.apply(SetValue(*item) for item in reestimate(calibration).items())
        if dense is not None or self.method.reestimate_bn:
            for check in plan.checks:
                check.run(model)
        return report.noting(*calibration.notes)

    def choose(
        self, groups: list[Group], counts: Counts
    ) -> tuple[dict[str, list[int]], dict[str, Tensor]]:
        """The units that stay, and the refitted values."""
        calibration, method = self.calibration, self.method
        # These two can choose during the refit, from what the pruned layers before them produce.
        on_the_way = (method.importance, method.refit) in (("obs", True), ("activation", "bias"))
        undecided = {
            group.name: counts[group.atom]
            for group in groups
            if on_the_way and calibration and calibration.consumers.is_local(group)
        }
        decided = [group for group in groups if group.name not in undecided]
        scores = self._ranked(decided)
        keep = {g.name: best_units(g, scores[g.name], counts[g.atom]) for g in decided}
        values = {}
        if calibration and method.refit:
            values = refit(calibration, keep, undecided, full=method.refit is True)
        for group in (group for group in groups if group.name not in keep):  # never reached
            scores = rank("l2", [group], self.analysis.model)
            keep[group.name] = best_units(group, scores[group.name], counts[group.atom])
        keep = {group.name: keep[group.name] for group in groups}
        return self.ranks.agree(keep), self.ranks.broadcast(values)
