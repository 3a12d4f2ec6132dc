"""A model's groups and blocks, and plans for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from typing import Any

from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.inputs import Call
from prunus.base.state import named_tensors
from prunus.coupling.counts import choose_counts
from prunus.coupling.findings import Broken, examine
from prunus.coupling.magnitude import best_units, magnitude, require_finite_weights
from prunus.coupling.selection import DEFAULT_KINDS, Kinds, Ratio, Selection, Selectors
from prunus.coupling.structure import Block, Counts, Frozen, Group
from prunus.cuts.blocks.finding import Blocks
from prunus.cuts.blocks.naming import resolve
from prunus.cuts.blocks.removal import plan_removal
from prunus.cuts.plan.curves import find_curves
from prunus.cuts.plan.plan import Plan
from prunus.cuts.plan.width_cut import WidthCut
from prunus.cuts.uniform.runtimes import Runtime
from prunus.cuts.uniform.widths import Widths
from prunus.display import Displayable, overview, rows
from prunus.surgery.checks import Check
from prunus.surgery.cutting import require_same_model
from prunus.tracing.algebra.polynomial import settle
from prunus.tracing.trace import MAX_BRANCHES, trace


class NothingToCut(PrunusError):
    """No selected group can lose a unit."""


class Analysis(Displayable):
    """What can be removed from a model, what cannot, and why."""

    def __init__(
        self,
        model: nn.Module,
        examples: Sequence[Call],
        uniform: bool | Runtime = False,
        broken: Broken | None = None,
    ) -> None:
        findings = examine(model, trace(model, examples), broken or {})
        self.model, self.findings, self.structure = model, findings, findings.structure
        # A constraint on every plan: only the widths that the model's own config can state.
        runtime = uniform if isinstance(uniform, Runtime) else None
        self.uniform = Widths(model, self.structure, runtime) if uniform else None
        self.groups: tuple[Group, ...] = self.structure.groups
        self.frozen: tuple[Frozen, ...] = findings.frozen
        self.depth = Blocks(model, findings)
        self.blocks: tuple[Block, ...] = tuple(self.depth.by_name.values())
        self.params = int(self.structure.params(self.structure.full))
        self.macs = int(self.structure.macs(self.structure.full))
        self.notes = [] if findings.proven else ["On the meta device, only shapes were checked."]
        if findings.tape.untaken:
            self.notes.append(
                f"The code compares lengths in more than {MAX_BRANCHES} places, and the other "
                "branch of the rest was not tried. Add a long input to more_examples."
            )

    @cached_property
    def selection(self) -> Selection:
        return Selection(self.model, self.findings)

    def plan(
        self,
        *,
        ratio: Ratio,
        kinds: Kinds | None = None,
        only: Selectors | None = None,
        ignore: Selectors | None = None,
        round_to: int | None = None,
    ) -> Plan:
        """Choose the units with the largest weights. The model does not change.

        Args:
            ratio: The share to remove from each group, or a mapping from selectors to shares.
            kinds: The kinds of group to cut. By default hidden, heads and kv_heads.
            only: Selectors (names, globs, kinds or modules) of the only groups to cut.
            ignore: Selectors of groups to leave whole.
            round_to: Widths become multiples of this. By default 8 or 16, for wide layers.
        """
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
        """Plan to drop blocks. The plan is tried on the model, then taken back.

        Args:
            names: Blocks or whole layers, as names, globs or modules.
        """
        units = resolve(self.depth, names)
        if not units:
            raise PrunusError("names is empty. Choose some from analysis.blocks.")
        return plan_removal(self.depth, units, self.plan_for({}, ()))

    def counts_for(
        self, ratios: Mapping[str, float], round_to: int | None, fewest: Counts | None = None
    ) -> Counts:
        """How many units each group keeps. Raises if something was to go and nothing can."""
        groups = self.structure.by_name
        if self.uniform:
            ratios = {name: ratios[name] for name in self.uniform.movable(ratios)}
        shares = {groups[name].atom: 1 - ratio for name, ratio in ratios.items()}
        counts = choose_counts(self.structure, shares, round_to, fewest=fewest)
        if counts == self.structure.full and (not ratios or any(ratios.values())):
            raise NothingToCut(self._why_nothing(ratios))
        return self.uniform.even_out(counts, round_to, ratios) if self.uniform else counts

    def plan_for(self, keep: dict[str, list[int]], selected: Iterable[str]) -> Plan:
        """A plan that is checked on the analysed examples, and explains what it leaves whole."""
        checks = tuple(Check.of(run) for run in self.findings.tape.runs if run.finished)
        reasons, notes = self._reasons(selected), list(self.notes)
        if self.uniform:
            reasons |= self.uniform.left_whole
            notes += self.uniform.notes(keep)
        left_alone = {name: why for name, why in reasons.items() if name not in keep}
        cut = WidthCut(keep, self.structure, bool(self.uniform), self.uniform)
        return Plan([cut], checks, self.frozen, left_alone, notes, self.blocks)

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
        if not self.groups and not self.frozen:
            return (
                "Nothing can be pruned: the example reaches no layer with floating-point "
                "parameters. If the weights are packed, prune the model before it is quantised."
            )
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
        """The analysis as plain values, ready for JSON."""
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
