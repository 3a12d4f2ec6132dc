"""``prune``: analyse, plan and cut in one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from prunus.base.copies import shared_copy
from prunus.base.errors import PrunusError
from prunus.base.inputs import as_call
from prunus.base.ranks import Ranks
from prunus.base.support import as_served, require_supported, unwrap
from prunus.calibration.data import Progress, read_batches, silent
from prunus.calibration.gradients import Loss
from prunus.calibration.memory import MAX_MEMORY
from prunus.calibration.passes import Calibration
from prunus.coupling.selection import Ratio, Selectors
from prunus.cuts.analysis import Analysis, analyze
from prunus.cuts.plan.report import Report
from prunus.cuts.uniform.planning import UniformAnalysis
from prunus.cuts.width.goals import Goal, Target
from prunus.cuts.width.importance import Importance
from prunus.cuts.width.lineage import Lineage
from prunus.cuts.width.method import Method, PruningStep, Refit
from prunus.cuts.width.speed import checked, measure_speedup
from prunus.surgery import Surgery

MAX_STEPS = 1000
NO_DATA = (
    "No data was given, so nothing was refitted. A pretrained model loses much of its accuracy "
    "that way: prune it with data, or fine-tune it now."
)


def prune(
    model: nn.Module,
    example: Any,
    *,
    ratio: Ratio | None = None,
    keep_params: float | None = None,
    keep_macs: float | None = None,
    speedup: float | None = None,
    max_ratio: Ratio | None = None,
    kinds: str | Iterable[str] | None = None,
    only: Selectors | None = None,
    ignore: Selectors | None = None,
    round_to: int | None = None,
    data: Iterable[Any] | None = None,
    importance: Importance | None = None,
    loss: Loss | None = None,
    refit: Refit | None = None,
    global_ranking: bool = False,
    steps: int = 1,
    reestimate_bn: bool = False,
    max_memory: int = MAX_MEMORY,
    distributed: bool = True,
    uniform: bool = False,
    more_examples: Iterable[Any] = (),
    progress: Progress | None = None,
) -> Report:
    """Make the model smaller, in place. If anything fails, it stays exactly as it was.

    Give one of ``ratio``, the share to remove from each group, and the budgets ``keep_params``,
    ``keep_macs`` and ``speedup``. With ``data``, some batches of inputs, units are chosen by their
    effect and the layers that consume them are refitted. Under ``torchrun``, call it on all ranks.
    """
    tell = progress or silent
    budgets = {"keep_params": keep_params, "keep_macs": keep_macs, "speedup": speedup}
    goal = Goal.of(global_ranking, ratio=ratio, **budgets)
    method = Method.of(importance, refit, reestimate_bn, has_data=data is not None)
    _check_options(steps, max_memory, uniform, loss, data)
    # Without data, a timing or random numbers, every rank gets the same result by itself.
    ranks = Ranks.of(
        distributed and (data is not None or bool(speedup) or method.importance == "random")
    )

    def look() -> Analysis:
        tell("Analysing", 0, 1)
        found = analyze(model, example, more_examples=more_examples)
        tell("Analysing", 1, 1)
        return UniformAnalysis(found) if uniform else found

    def prepare(analysis: Analysis) -> PruningStep:
        calibration = None
        if batches is not None:
            calibration = Calibration(analysis.model, analysis.findings, batches, loss, tell)
            calibration.max_memory, calibration.ranks = int(max_memory), ranks
        return PruningStep(method, analysis, calibration, ranks)

    require_supported(unwrap(model))
    with Surgery(model) as surgery, ranks.together():
        batches = None if data is None else ranks.share(data, read_batches(data, as_call(example)))
        selectors = {"kinds": kinds, "only": only, "ignore": ignore}
        target = Target(goal, look(), selectors, max_ratio, round_to)
        target.dense.require_sound()
        report = _in_steps(as_served(model), target, steps, look, prepare, surgery, tell)
    return replace(report, notes=(*report.notes, NO_DATA)) if data is None else report


def _in_steps(
    served: nn.Module,
    target: Target,
    steps: int,
    look: Callable[[], Analysis],
    prepare: Callable[[Analysis], PruningStep],
    surgery: Surgery,
    tell: Progress,
) -> Report:
    analysis, goal, lineage = target.dense, target.goal, Lineage(target.dense.structure)
    dense = shared_copy(served) if goal.option == "speedup" else None
    reports, speed = list[Report](), None
    for done in range(steps):
        analysis = look() if reports and reports[-1].plan.keep else analysis
        step, origins = prepare(analysis), lineage.origins(analysis.structure)
        estimate = step.comparable if goal.option == "global" else step.damage
        so_far = speed.factor if speed else 1
        counts = target.counts(analysis, origins, steps - done, estimate, tell, served, so_far)
        tell("Pruning", done, steps)
        reports.append(step.cut(step.ranks.agree(counts), target.floors, surgery))
        lineage.record(analysis.structure, reports[-1].plan.keep)
        if dense is not None:
            speed = step.ranks.agree(measure_speedup(dense, shared_copy(served), analysis.findings))
    tell("Pruning", steps, steps)
    report = reports[0] if steps == 1 else _joined(reports, lineage, target)
    return checked(report, speed, goal.value) if speed else report


def _check_options(steps: int, max_memory: int, uniform: bool, loss: Any, data: Any) -> None:
    if type(steps) is not int or not 1 <= steps <= MAX_STEPS:
        raise PrunusError(f"steps is a whole number from 1 to {MAX_STEPS}, not {steps!r}.")
    if uniform and steps > 1:
        raise PrunusError("uniform works in one step. Leave out one of uniform and steps.")
    check_data_options(max_memory, loss, data)


def check_data_options(max_memory: int, loss: Any, data: Any) -> None:
    if not isinstance(max_memory, int | float) or not 1 << 10 <= max_memory < 1 << 60:
        raise PrunusError(f"max_memory is a number of bytes, such as 4 << 30, not {max_memory!r}.")
    if loss is not None and (data is None or not callable(loss)):
        raise PrunusError("loss is a function of the model's output and the batch, and needs data.")


def _joined(reports: list[Report], lineage: Lineage, target: Target) -> Report:
    """One report for all the steps, in the dense model's names and indices."""
    plan = target.dense.plan_for(lineage.keep(), target.floors)
    return replace(
        reports[0],
        plan=plan,
        params_after=reports[-1].params_after,
        macs_after=reports[-1].macs_after,
        left_alone=plan.left_alone,
        notes=tuple(dict.fromkeys(note for report in reports for note in report.notes)),
        edits=tuple(edit for report in reports for edit in report.edits),
    )
