"""``analyze``: a model's groups, and plans for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from typing import Any

from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.inputs import as_call
from prunus.base.state import named_tensors
from prunus.base.support import require_supported, unwrap
from prunus.coupling.counts import choose_counts
from prunus.coupling.findings import Findings, examine
from prunus.coupling.magnitude import best_units, magnitude, require_finite_weights
from prunus.coupling.selection import DEFAULT_KINDS, Ratio, Selection, Selectors
from prunus.coupling.structure import Block, Counts, Frozen, Group
from prunus.cuts.depth.finding import Blocks
from prunus.cuts.depth.naming import resolve
from prunus.cuts.depth.removal import plan_removal
from prunus.cuts.plan.curves import find_curves
from prunus.cuts.plan.plan import Plan
from prunus.display import Displayable, overview, rows
from prunus.surgery.checks import Check
from prunus.surgery.cutting import require_same_model
from prunus.tracing.algebra.polynomial import settle
from prunus.tracing.trace import trace


def analyze(model: nn.Module, example: Any, *, more_examples: Iterable[Any] = ()) -> Analysis:
    """Find the model's coupled groups by running it on the example. The model does not change."""
    model = unwrap(model)
    require_supported(model)
    if not isinstance(more_examples, list | tuple):
        raise PrunusError("more_examples is a list of examples, even if there is only one.")
    tape = trace(model, [as_call(each) for each in (example, *more_examples)])
    return Analysis(model, examine(model, tape))


class Analysis(Displayable):
    def __init__(self, model: nn.Module, findings: Findings) -> None:
        self.model, self.findings, self.structure = model, findings, findings.structure
        self.groups: tuple[Group, ...] = self.structure.groups
        self.frozen: tuple[Frozen, ...] = findings.frozen
        self.depth = Blocks(model, findings)
        self.blocks: tuple[Block, ...] = tuple(self.depth.by_name.values())
        self.params = int(self.structure.params(self.structure.full))
        self.macs = int(self.structure.macs(self.structure.full))
        self.notes = [] if findings.proven else ["On the meta device, only shapes were checked."]

    @cached_property
    def selection(self) -> Selection:
        return Selection(self.model, self.findings)

    def plan(
        self,
        *,
        ratio: Ratio,
        kinds: str | Iterable[str] | None = None,
        only: Selectors | None = None,
        ignore: Selectors | None = None,
        round_to: int | None = None,
    ) -> Plan:
        """Choose the units with the largest weights. The options are those of ``prune``."""
        ratios = self.selection.ratios(ratio, kinds, only, ignore)
        counts = self.counts_for(ratios, round_to)
        self.require_sound()
        tensors = named_tensors(self.model)
        keep = {
            group.name: best_units(group, magnitude(group, tensors), counts[group.atom])
            for group in self.groups
            if counts[group.atom] < group.section_size
        }
        return self.plan_for(keep, ratios)

    def plan_without(self, names: Selectors) -> Plan:
        """Drop these blocks or whole layers. The plan is tried on the model, then taken back."""
        if not (units := resolve(self.depth, names)):
            raise PrunusError("names is empty. Choose some from analysis.blocks.")
        return plan_removal(self.depth, units, self.plan_for({}, ()))

    def counts_for(self, ratios: Mapping[str, float], round_to: int | None) -> Counts:
        """How many units each group keeps. Raises if something was to go and nothing can."""
        groups = self.structure.by_name
        shares = {groups[name].atom: 1 - ratio for name, ratio in ratios.items()}
        counts = choose_counts(self.structure, shares, round_to)
        if counts == self.structure.full and (not ratios or any(ratios.values())):
            raise PrunusError(self._why_nothing(ratios))
        return counts

    def plan_for(self, keep: dict[str, list[int]], selected: Iterable[str]) -> Plan:
        """A plan that is checked on the analysed examples, and explains what it leaves whole."""
        checks = tuple(Check.of(run) for run in self.findings.tape.runs if run.finished)
        reasons = {name: why for name, why in self._reasons(selected).items() if name not in keep}
        notes = list(self.notes)
        return Plan(keep, self.structure, [], checks, self.frozen, reasons, notes, self.blocks)

    def require_sound(self) -> None:
        """Units cannot be ranked in a model that has changed since, or that computes NaN."""
        require_same_model(self.model, self.structure)
        require_finite_weights(self.model)
        if self.findings.tape.runs[0].has_nan:
            raise PrunusError("The model's output on the example holds NaN. Check the example.")

    def _reasons(self, selected: Iterable[str]) -> dict[str, str]:
        """Why each group would stay whole."""
        structure, chosen = self.structure, set(selected)
        others = [group.atom for group in self.groups if group.name not in chosen]
        _, held = settle(structure.conditions, structure.full, others)
        reasons = {}
        for group in self.groups:
            if group.name not in chosen:
                reasons[group.name] = f"this {group.kind} group is not selected"
            elif group.atom in held:
                condition, _ = held[group.atom]
                tied = ", ".join(group.tied_to[:3])
                reasons[group.name] = (
                    f"tied to {tied}, which must be selected too ({condition.place})"
                )
            else:
                reasons[group.name] = (
                    "no smaller count was found that is nearer the request and fits its ties"
                )
        return reasons

    def _why_nothing(self, selected: Mapping[str, float]) -> str:
        if not self.groups:
            found = {frozen.reason: frozen for frozen in self.frozen}
            lines = [
                f"  {f.tensor}, dim {f.dim}: {reason}" for reason, f in list(found.items())[:8]
            ]
            return "\n".join(["Nothing can be pruned: every width of this model is fixed.", *lines])
        if not selected:
            kinds = ", ".join(dict.fromkeys(group.kind for group in self.groups))
            return (
                f"Nothing is selected. This model has groups of the kinds {kinds}, and the default "
                f"is {', '.join(DEFAULT_KINDS)}. Check kinds, only and ignore."
            )
        reasons = self._reasons(selected)
        lines = [f"  {name}: {reasons[name]}" for name in list(selected)[:8]]
        return "\n".join(
            ["Nothing would be pruned. Try a higher ratio or a smaller round_to.", *lines]
        )

    def to_dict(self) -> dict[str, Any]:
        groups = [
            {**vars(group), "members": [{"tensor": m.tensor, "dim": m.dim} for m in group.members]}
            for group in self.groups
        ]
        frozen = [asdict(each) for each in self.frozen]
        totals = {"params": self.params, "macs": self.macs}
        blocks = [asdict(block) for block in self.blocks]
        return {**totals, "groups": groups, "blocks": blocks, "frozen": frozen, "notes": self.notes}

    def _summary(self) -> rows.Summary:
        return rows.of_analysis(self.to_dict())

    def _overview(self, with_curves: bool) -> dict[str, Any]:
        curves = {}
        if with_curves:
            with suppress(PrunusError):  # the weights of a model that was cut since say nothing
                require_same_model(self.model, self.structure)
                curves = find_curves(self.model, self.groups, {}, {})
        groups = overview.describe_groups(self.structure, {}, curves)
        unchanged: dict[str, Any] = {"dropped": [], "left_alone": {}, "harm": {}}
        return {**self.to_dict(), **unchanged, "title": type(self.model).__name__, "groups": groups}

    def __repr__(self) -> str:
        return f"Analysis({len(self.groups)} groups, {self.params} parameters, {self.macs} MACs)"
