"""From a request to a cut model: choose, cut widths, win quality back, and drop blocks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from prunus.base.errors import PrunusError
from prunus.coupling.selection import Ratio
from prunus.cuts.depth.stand_ins import without
from prunus.cuts.mixing import Depth, split_kinds
from prunus.cuts.plan.plan import Report
from prunus.cuts.repair import Repair
from prunus.cuts.session import Session
from prunus.cuts.uniform.runtimes import Runtime
from prunus.cuts.width.goals import Goal, Target
from prunus.cuts.width.method import Method, PruningStep
from prunus.cuts.width.steps import choices_for, prune_in_steps


class Pruning:
    """One dense model, with all that is learnt about it. That serves any number of budgets."""

    def __init__(
        self,
        session: Session,
        method: Method,
        goal: Goal,
        selectors: Mapping[str, Any],
        *,
        max_ratio: Ratio | None,
        round_to: int | None,
        uniform: bool | Runtime,
        steps: int = 1,
        finish: Callable[[Report], Report] | None = None,
    ) -> None:
        """``finish`` changes each cut model further, as quantising does."""
        self.finish = finish
        kinds, depth_kinds = split_kinds(selectors["kinds"])
        if depth_kinds:
            _check_depth(goal, method, steps)
        self.session, self.method, self.steps = session, method, steps
        self.analysis = session.analyze(uniform)
        self.depth = None
        if depth_kinds:
            whole_layers = bool(uniform) or "blocks" not in depth_kinds
            only, ignore = selectors["only"], selectors["ignore"]
            self.depth = Depth(session, self.analysis, whole_layers, only, ignore, max_ratio)
        selectors = {**selectors, "kinds": kinds}
        has_depth = bool(self.depth and self.depth.most)
        self.target = Target.of(goal, self.analysis, selectors, max_ratio, round_to, has_depth)
        self.analysis.require_sound()
        session.reference()
        self.step = PruningStep(session, self.analysis, method)

    def least_share(self) -> float:
        """The lowest budget that can be met."""
        target, choices = self.target, choices_for(self.step, self.target)
        if self.depth:
            return self.depth.least(target, choices) / max(target.dense_cost, 1)
        return choices.least(target.cost(choices)) / max(target.dense_cost, 1)

    def cut(self, share: float | None = None) -> Report:
        """Cut the dense model in place, to the goal or else to this share of its cost."""
        target = self.target
        if share is not None:
            target = replace(target, goal=replace(target.goal, value=share))
        dropped: list[str] = []
        counts = None
        if self.depth and self.depth.most and target.share < 1:
            found = self.depth.share(self.step, target, choices_for(self.step, target))
            dropped, counts = self.session.ranks.agree(found)
        repair = self._repair(bool(dropped))
        report = prune_in_steps(self.step, target, self.steps, counts)
        if dropped:
            report = self._drop(report, dropped, repair)
        elif repair and report.plan.keep:
            repair.run(report.plan.keep, [], self.method.effort)
        if repair:
            for check in report.plan.checks:
                check.run(self.session.model)
        report = report.noting(*self.session.notes)
        return self.finish(report) if self.finish else self.session.judge(report, self._advice())

    def _repair(self, drops_blocks: bool) -> Repair | None:
        is_wanted = drops_blocks or self.method.effort != "quick"
        if is_wanted and self.method.refit is True and self.step.calibration:
            return Repair.before_cut(self.session, self.analysis, self.step.calibration)
        return None

    def _drop(self, report: Report, dropped: list[str], repair: Repair | None) -> Report:
        """The widths went first, so all names in the plan are the dense model's."""
        assert self.depth
        keep = report.plan.keep
        analysis = self.session.analyze() if keep else self.analysis
        plan = analysis.plan_without(dropped)
        plan.harm, plan.left_alone = self.depth.harm(), dict(self.depth.candidates.refused)
        if repair:
            with without(analysis.depth, dropped):
                repair.run(keep, dropped, self.method.effort)
        gone = self.analysis.depth.groups_within(dropped)
        left_alone = {name: why for name, why in report.left_alone.items() if name not in gone}
        report = replace(report, left_alone=left_alone)
        return report.then(plan.apply_in(self.session.surgery, {}))

    def _advice(self) -> str:
        ways = ["a lighter cut"]
        if self.method.refit is not True:
            ways.append("refit=True")
        elif self.method.effort != "high":
            ways.append("effort='high'")
        if self.target.goal.option in ("ratio", "global"):
            ways.append("a budget such as keep_macs")
        return ", ".join([*ways, "more data", "or distill"])


def _check_depth(goal: Goal, method: Method, steps: int) -> None:
    if goal.option not in ("keep_macs", "keep_params"):
        raise PrunusError(
            "The kinds 'blocks' and 'layers' go with keep_macs, keep_params or a floor on quality. "
            "For a share of the blocks use drop_blocks, and for a latency trade_off."
        )
    if method.refit is not True:
        raise PrunusError(
            "The kinds 'blocks' and 'layers' need data, and the full refit that it has by default."
        )
    if steps > 1:
        raise PrunusError("The kinds 'blocks' and 'layers' work in one step. Leave steps out.")
