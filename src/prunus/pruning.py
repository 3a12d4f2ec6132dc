"""``prune``: analyse, plan and cut in one call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from prunus.analyzing import analyze
from prunus.calibration.data import Progress, read_batches, silent
from prunus.calibration.refit import refit
from prunus.calibration.session import Calibration
from prunus.inputs import as_call
from prunus.planning.importance import Importance, rank, resolve
from prunus.planning.magnitude import best_units
from prunus.planning.selection import Ratio, Selectors
from prunus.report import Report
from prunus.uniform import UniformAnalysis

NO_DATA = (
    "No data was given, so units were ranked by their weights and nothing was refitted. A pretrained "
    "model loses much of its accuracy that way: prune it with data, or fine-tune it now."
)


def prune(
    model: nn.Module,
    example: Any,
    *,
    ratio: Ratio,
    kinds: str | Iterable[str] | None = None,
    only: Selectors | None = None,
    ignore: Selectors | None = None,
    round_to: int | None = None,
    data: Iterable[Any] | None = None,
    importance: Importance | None = None,
    uniform: bool = False,
    more_examples: Iterable[Any] = (),
    progress: Progress | None = None,
) -> Report:
    """Make the model smaller, in place. If anything fails, it stays exactly as it was."""
    tell = progress or silent
    importance = resolve(importance, data is not None)
    batches = None if data is None else read_batches(data, as_call(example))
    tell("Analysing", 0, 1)
    analysis = analyze(model, example, more_examples=more_examples)
    if uniform:
        analysis = UniformAnalysis(analysis)
    tell("Analysing", 1, 1)
    ratios = analysis.selection.ratios(ratio, kinds, only, ignore)
    counts = analysis.counts_for(ratios, round_to)
    analysis.require_sound()
    groups = [group for group in analysis.groups if counts[group.atom] < group.section_size]
    calibration = (
        Calibration(analysis.model, analysis.findings, batches, None, tell) if batches else None
    )
    undecided = {
        group.name: counts[group.atom]
        for group in groups
        if calibration and importance == "obs" and calibration.consumers.is_local(group)
    }
    decided = [group for group in groups if group.name not in undecided]
    scores = rank(importance, decided, analysis.model, calibration)
    keep = {g.name: best_units(g, scores[g.name], counts[g.atom]) for g in decided}
    values = refit(calibration, keep, undecided) if calibration else {}
    for group in (group for group in groups if group.name not in keep):
        scores |= rank("l2", [group], analysis.model)
        keep[group.name] = best_units(group, scores[group.name], counts[group.atom])
    plan = analysis.plan_for({group.name: keep[group.name] for group in groups}, ratios)
    plan.scores = scores
    plan.notes += calibration.notes if calibration else [NO_DATA]
    tell("Cutting", 0, 1)
    report = plan.apply_with(model, values)
    tell("Cutting", 1, 1)
    return report
