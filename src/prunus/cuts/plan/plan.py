"""A plan, to look at, edit, store and apply, and the report of applying it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import Tensor

from prunus.base.errors import PrunusError
from prunus.base.inputs import as_call
from prunus.base.support import require_supported, unwrap
from prunus.calibration.quality import PERPLEXITY_FACTOR, Quality
from prunus.coupling.structure import Block, Frozen, Structure
from prunus.cuts.plan.block_cut import BlockCut
from prunus.cuts.plan.curves import find_curves
from prunus.cuts.plan.cut import Cut, Totals
from prunus.cuts.plan.storing import read_cuts, write_cuts
from prunus.cuts.plan.width_cut import WidthCut
from prunus.display import Displayable, overview, rows
from prunus.libraries.registry import network_of
from prunus.surgery import SetValue, Surgery
from prunus.surgery.checks import Check, CheckFailed, observe
from prunus.surgery.cutting import require_same_model

RUINED = "The model has lost too much to be used as it is."


@dataclass
class Plan:
    """A sequence of cuts. ``keep`` may be edited before it is applied."""

    cuts: list[Cut]  # the first is one of widths, which may be empty, and knows the model's shapes
    # What the analysis knew. None of it is stored in JSON.
    checks: tuple[Check, ...] = field(default=(), repr=False, compare=False)
    frozen: tuple[Frozen, ...] = field(default=(), repr=False, compare=False)
    left_alone: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    notes: list[str] = field(default_factory=list, repr=False, compare=False)
    blocks: tuple[Block, ...] = field(default=(), repr=False, compare=False)
    # What the ranking measured, for reports: by unit for each group, and by block or layer.
    scores: dict[str, Tensor] = field(default_factory=dict, repr=False, compare=False)
    harm: dict[str, float] = field(default_factory=dict, repr=False, compare=False)
    dropped: list[str] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.dropped = self._dropped()

    @staticmethod
    def of_units(keep: dict[str, list[int]], structure: Structure) -> Plan:
        return Plan([WidthCut(keep, structure)])

    @property
    def widths(self) -> WidthCut:
        """The first cut that removes units, or else the empty one."""
        found = [cut for cut in self.cuts if isinstance(cut, WidthCut)]
        return next((cut for cut in found if cut.keep), found[0])

    @property
    def keep(self) -> dict[str, list[int]]:
        """For each group's name, the units that stay. Groups that it omits stay whole."""
        return self.widths.keep

    @keep.setter
    def keep(self, keep: dict[str, list[int]]) -> None:
        self.widths.keep = keep

    @property
    def params(self) -> int:
        """The number of parameters once the plan is applied."""
        return self._validated().params

    @property
    def macs(self) -> int:
        """The multiply-accumulates of the example once the plan is applied."""
        return self._validated().macs

    def then(self, later: Plan) -> Plan:
        """This plan, followed by one for the model that it leaves."""
        cuts = [cut for cut in later.cuts if not isinstance(cut, WidthCut) or cut.keep]
        return replace(
            self,
            cuts=[*self.cuts, *cuts],
            left_alone=self.left_alone | later.left_alone,
            notes=list(dict.fromkeys(self.notes + later.notes)),
            scores=later.scores | self.scores,
            harm=later.harm | self.harm,
        )

    def apply(self, model: Any, example: Any = None) -> Report:
        """Cut the model in place, and run it to check. If anything fails, it stays as it was.

        Args:
            model: A model of the shapes that the plan was made for.
            example: An input to check the result on. A plan from JSON has no other.
        """
        model = network_of(model)
        require_supported(unwrap(model))
        with Surgery(model) as surgery:
            return self.apply_in(surgery, {}, example)

    def apply_in(
        self, surgery: Surgery, values: Mapping[str, Tensor], example: Any = None
    ) -> Report:
        """Like ``apply``, after giving some tensors new values of their present shapes."""
        model, first, after = surgery.model, self.cuts[0], self._validated()
        assert isinstance(first, WidthCut)
        require_same_model(model, first.structure)
        checks = self.checks
        if example is not None:
            checks += (observe(model, as_call(example)),)
        keep = self.widths.validated()
        try:
            with Surgery(model) as inner:
                inner.apply(SetValue(name, value) for name, value in values.items())
                notes, curves = self._cut(inner, checks)
        except CheckFailed as error:
            culprits = self.widths.blame(model, checks) if len(self.cuts) == 1 else None
            if culprits is None:
                raise
            raise culprits from error.__cause__
        surgery.edits += inner.edits
        if not checks:
            notes.append("The cut model was not run, since the plan came without an example.")
        return Report(
            plan=self,
            params_before=first.before.params,
            params_after=after.params,
            macs_before=first.before.macs,
            macs_after=after.macs,
            left_alone={name: why for name, why in self.left_alone.items() if name not in keep},
            frozen=self.frozen,
            notes=tuple(notes),
            curves=curves,
            title=type(model).__name__,
        )

    def _cut(
        self, surgery: Surgery, checks: Sequence[Check]
    ) -> tuple[list[str], dict[str, overview.Curve]]:
        notes, curves = list(self.notes), {}
        for cut in self.cuts:
            if cut is self.widths:
                keep = self.widths.validated()
                groups = [self.widths.structure.by_name[name] for name in keep]
                curves = find_curves(surgery.model, groups, self.scores, keep)
            notes += cut.apply(surgery, checks)
        for check in checks:
            check.run(surgery.model)
        return notes, curves

    def to_json(self) -> str:
        """The plan as text, which ``from_json`` reads in this and every later release."""
        self._validated()
        return write_cuts(self.cuts)

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        """Read a stored plan.

        Args:
            text: What ``to_json`` gave.
        """
        try:
            plan = Plan(read_cuts(text))
            plan._validated()
        except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
            raise PrunusError(f"This is not a whole prunus plan: {error!r}") from error
        return plan

    def _dropped(self) -> list[str]:
        return [name for cut in self.cuts if isinstance(cut, BlockCut) for name in cut.blocks]

    def _validated(self) -> Totals:
        if sorted(self.dropped) != sorted(self._dropped()):
            raise PrunusError(
                "A plan's dropped blocks cannot be edited. Call analysis.plan_without(names)."
            )
        for earlier, later in itertools.pairwise(self.cuts):
            if earlier.after.params != later.before.params:
                raise PrunusError(
                    f"This plan goes on to cut {later.type}, and that was worked out for other "
                    "widths. Apply one cut, then analyse again."
                )
        return self.cuts[-1].after


@dataclass(frozen=True)
class Speedup:
    """As measured on the example. ``spread`` combines the two timings' interquartile ranges."""

    factor: float
    spread: float
    seconds_before: float
    seconds_after: float


@dataclass(frozen=True)
class Report(Displayable):
    """What was removed, what was left alone and why, and what the user should know."""

    plan: Plan = field(repr=False)
    params_before: int
    params_after: int
    macs_before: int
    macs_after: int
    left_alone: dict[str, str] = field(repr=False)  # why each of these groups kept all its units
    frozen: tuple[Frozen, ...] = field(repr=False)
    notes: tuple[str, ...] = ()
    curves: dict[str, overview.Curve] = field(default_factory=dict, repr=False, compare=False)
    title: str = field(default="", repr=False, compare=False)
    speedup: Speedup | None = None  # only where one was asked for
    output_change: float | None = None  # by ``shrink``, relative to the largest masked output
    quality: Quality | None = None  # only with data

    def then(self, later: Report) -> Report:
        """One report for this step and the one after it.

        Agreement with a model in between says nothing of both steps, so only perplexity is kept.
        """
        report = replace(
            self,
            plan=self.plan.then(later.plan),
            params_after=later.params_after,
            macs_after=later.macs_after,
            left_alone=self.left_alone | later.left_alone,
            curves=self.curves or later.curves,
            quality=_across(self.quality, later.quality),
        )
        return report.noting(*later.notes)

    def judged(self, quality: Quality | None, advice: str) -> Report:
        """With this quality in place of any other, and ``advice`` if the model is ruined."""
        notes = [note for note in self.notes if not note.startswith(RUINED)]
        if quality and quality.ruined:
            notes.append(f"{RUINED} Try {advice}.")
        return replace(self, quality=quality, notes=tuple(notes))

    def noting(self, *notes: str) -> Report:
        return replace(self, notes=tuple(dict.fromkeys(self.notes + notes)))

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values, ready for JSON."""
        found: dict[str, Any] = {
            "params_before": self.params_before,
            "params_after": self.params_after,
            "macs_before": self.macs_before,
            "macs_after": self.macs_after,
            "groups": [],
            "blocks": [asdict(block) for block in self.plan.blocks],
            "dropped": [],
            "dropped_layers": [],
            "harm": self.plan.harm,
            "left_alone": self.left_alone,
            "frozen": [asdict(frozen) for frozen in self.frozen],
            "notes": list(self.notes),
        }
        for cut in self.plan.cuts:
            for key, value in cut.describe().items():
                found[key] = found.get(key, []) + value if isinstance(value, list) else value
        if "bytes_before" in found:  # so far, those of the model that the earlier cuts left
            found["bytes_before"] = found["bytes_before"] * self.params_before // self.params_after
        if self.speedup:
            found["speedup"] = asdict(self.speedup)
        if self.output_change is not None:
            found["output_change"] = self.output_change
        if self.quality:
            found["quality"] = self.quality.to_dict()
        return found

    def _summary(self) -> rows.Summary:
        return rows.of_report(self.to_dict())

    def _overview(self, with_curves: bool) -> dict[str, Any]:
        widths = self.plan.widths
        groups = overview.describe_groups(widths.structure, widths.keep, self.curves)
        totals = {"params": self.params_before, "macs": self.macs_before}
        return {**self.to_dict(), **totals, "title": self.title, "groups": groups}


def _across(first: Quality | None, later: Quality | None) -> Quality | None:
    if not (first and later and first.measure == later.measure == "perplexity"):
        return None
    if not math.isclose(first.after, later.before, rel_tol=1e-3):  # on other data
        return None
    # Tokens on which both steps agree are the least that can agree in the end.
    agreement = max(first.agreement + later.agreement - 1, 0.0)
    ruined = later.after > PERPLEXITY_FACTOR * first.before
    return replace(later, before=first.before, agreement=agreement, ruined=ruined)
