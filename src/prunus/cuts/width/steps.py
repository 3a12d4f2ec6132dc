"""Reach a target in one step or in several: count, cut, and analyse again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from prunus.base.copies import shared_copy
from prunus.coupling.counts import choose_counts
from prunus.coupling.structure import Counts
from prunus.cuts.plan.plan import Report
from prunus.cuts.width.budgets import Choices
from prunus.cuts.width.goals import Target
from prunus.cuts.width.lineage import Lineage
from prunus.cuts.width.method import PruningStep
from prunus.cuts.width.speed import SpeedSearch, checked, measure_speedup

DEEP = 1 / 3  # of all that could go. Up to there, the estimates hold.


def prune_in_steps(
    step: PruningStep, target: Target, steps: int, decided: Counts | None = None
) -> Report:
    """``step`` is the first. ``decided`` are its counts, if they were chosen along with blocks."""
    session, dense = step.session, step.analysis
    lineage = Lineage(dense.structure)
    slow = shared_copy(session.served) if target.goal.option == "speedup" else None
    reports: list[Report] = []
    speed = None
    for done in range(steps):
        if reports and reports[-1].plan.keep:
            step = PruningStep(session, session.analyze(), step.method)
        analysis, so_far = step.analysis, speed.factor if speed else 1
        origins = lineage.origins(analysis.structure)
        counts = decided
        if counts is None:
            counts = next_counts(step, target, origins, steps - done, so_far)
        session.progress("Pruning", done, steps)
        reports.append(step.cut(counts, target.floors))
        lineage.record(analysis.structure, reports[-1].plan.keep)
        if slow is not None:
            fast = shared_copy(session.served)
            speed = session.ranks.agree(measure_speedup(slow, fast, analysis.findings))
    session.progress("Pruning", steps, steps)
    report = reports[0]
    if steps > 1:  # one plan for all the steps, in the dense model's names and indices
        plan = dense.plan_for(lineage.keep(), target.floors)
        for later in reports[1:]:
            report = report.then(later)
        report = replace(report, plan=plan, left_alone=plan.left_alone)
    return checked(report, speed, target.goal.value) if speed else report


def next_counts(
    step: PruningStep,
    target: Target,
    origins: Mapping[str, str] | None = None,
    steps_left: int = 1,
    speed_so_far: float = 1,
) -> Counts:
    """The counts after this step, the same on every rank. Each step takes an equal share."""
    choices = choices_for(step, target, origins)
    if target.goal.option == "ratio":
        counts = _toward_floors(choices, steps_left)
    elif target.goal.option == "speedup":
        counts = _toward_speed(step, target, choices, steps_left, speed_so_far)
    else:
        counts = _toward_budget(step, target, choices, steps_left)
    return step.session.ranks.agree(counts)


def choices_for(
    step: PruningStep, target: Target, origins: Mapping[str, str] | None = None
) -> Choices:
    choices = target.choices(step.analysis.structure, origins)
    return replace(choices, uniform=step.analysis.counts_for) if step.analysis.uniform else choices


def _toward_floors(choices: Choices, steps_left: int) -> Counts:
    full, final = choices.structure.full, choices.floors
    if steps_left == 1:
        return {**full, **final}
    shares = {atom: (count / full[atom]) ** (1 / steps_left) for atom, count in final.items()}
    counts = choose_counts(choices.structure, shares, choices.round_to, once=False)
    # A group that is down to one unit is no group at the next step, and its partners change.
    is_past = any(counts[a] < max(count, min(2, full[a])) for a, count in final.items())
    return full if is_past else counts


def _toward_speed(
    step: PruningStep, target: Target, choices: Choices, steps_left: int, so_far: float
) -> Counts:
    wanted = target.goal.value
    if wanted <= so_far:
        return choices.structure.full
    search = SpeedSearch(step.session.served, step.analysis, choices, step.session.progress)
    if choices.structure is target.dense:
        search.require_reachable(wanted)
    return search.counts((wanted / so_far) ** (1 / steps_left), step.damage(choices.groups))


def _toward_budget(step: PruningStep, target: Target, choices: Choices, steps_left: int) -> Counts:
    cost, full = target.cost(choices), choices.structure.full
    if choices.structure is target.dense:
        target.require_reachable(choices.least(cost))
    now, final = cost(full), target.budget
    if now <= final:
        return full
    budget = final * (now / final) ** (1 - 1 / steps_left)
    if target.goal.option == "global":
        return choices.within(cost, budget, step.comparable(choices.groups))
    is_deep = now - budget > DEEP * (now - choices.least(cost))
    if is_deep and step.tries_cuts:
        return choices.within(cost, budget, step.measured_damage(choices, cost, budget))
    return choices.within(cost, budget, step.damage(choices.groups))
