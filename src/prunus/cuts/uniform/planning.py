"""``uniform=True``: prune only to widths that the model's own config can state, and state them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from prunus.base.errors import PrunusError
from prunus.coupling.structure import Counts
from prunus.cuts.analysis import Analysis
from prunus.cuts.plan.plan import Plan
from prunus.cuts.plan.report import Report
from prunus.cuts.uniform.widths import Widths
from prunus.cuts.uniform.writing import write_config
from prunus.surgery import Surgery


class UniformAnalysis(Analysis):
    """An analysis whose plans keep the model one that its config builds."""

    def __init__(self, analysis: Analysis) -> None:
        vars(self).update(vars(analysis))
        self.widths = Widths(self.model, self.structure)

    def counts_for(self, ratios: Mapping[str, float], round_to: int | None) -> Counts:
        movable = {name: ratios[name] for name in self.widths.movable(ratios)}
        return self.widths.even_out(super().counts_for(movable, round_to), round_to, movable)

    def plan_for(self, keep: dict[str, list[int]], selected: Iterable[str]) -> Plan:
        plan = UniformPlan(**vars(super().plan_for(keep, selected)), widths=self.widths)
        whole = {k: why for k, why in self.widths.left_whole.items() if k not in keep}
        plan.left_alone |= whole
        for reason in dict.fromkeys(whole.values()):
            names = [name for name in whole if whole[name] == reason]
            more = f" and {len(names) - 1} more" * (len(names) > 1)
            plan.notes.append(f"Left whole for a plain checkpoint: {names[0]}{more}, as {reason}.")
        return plan


@dataclass(eq=False)
class UniformPlan(Plan):
    widths: Widths = field(kw_only=True, repr=False)

    def apply_with(
        self, model: nn.Module, values: Mapping[str, Any], example: Any = None
    ) -> Report:
        counts = self.structure.counts(self.validated())
        if not self.widths.can_state(counts):
            raise PrunusError("The model's config cannot state these widths. Leave uniform out.")
        with Surgery(model) as surgery:
            report = super().apply_with(model, values, example)
            calls = [check.call for check in self.checks if not check.training]
            write_config(surgery, self.widths, counts, calls)
        return report
