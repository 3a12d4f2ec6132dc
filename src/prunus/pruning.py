"""``prune``: analyse, plan and cut in one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from prunus.analyzing import analyze
from prunus.planning.selection import Ratio, Selectors
from prunus.report import Report
from prunus.uniform import UniformAnalysis

Progress = Callable[[str, int, int], None]


def prune(
    model: nn.Module,
    example: Any,
    *,
    ratio: Ratio,
    kinds: str | Iterable[str] | None = None,
    only: Selectors | None = None,
    ignore: Selectors | None = None,
    round_to: int | None = None,
    uniform: bool = False,
    more_examples: Iterable[Any] = (),
    progress: Progress | None = None,
) -> Report:
    """Make the model smaller, in place. If anything fails, it stays exactly as it was."""
    tell = progress or (lambda stage, done, total: None)
    tell("Analysing", 0, 1)
    analysis = analyze(model, example, more_examples=more_examples)
    if uniform:
        analysis = UniformAnalysis(analysis)
    tell("Analysing", 1, 1)
    plan = analysis.plan(ratio=ratio, kinds=kinds, only=only, ignore=ignore, round_to=round_to)
    tell("Cutting", 0, 1)
    report = plan.apply(model)
    tell("Cutting", 1, 1)
    return report
