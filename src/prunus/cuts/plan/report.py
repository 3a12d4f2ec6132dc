"""What a pruning did."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from prunus.coupling.structure import Frozen
from prunus.display import Displayable, overview, rows
from prunus.surgery import Edit

if TYPE_CHECKING:
    from prunus.cuts.plan.plan import Plan


@dataclass(frozen=True)
class Speedup:
    """As measured on the example. ``spread`` combines the two timings' interquartile ranges."""

    factor: float
    spread: float
    seconds_before: float
    seconds_after: float


@dataclass(frozen=True)
class Report(Displayable):
    plan: Plan = field(repr=False)
    params_before: int
    params_after: int
    macs_before: int
    macs_after: int
    left_alone: dict[str, str] = field(repr=False)  # why each of these groups kept all its units
    frozen: tuple[Frozen, ...] = field(repr=False)
    notes: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = field(default=(), repr=False)  # the structural ones, in order
    curves: dict[str, overview.Curve] = field(default_factory=dict, repr=False, compare=False)
    title: str = field(default="", repr=False, compare=False)
    speedup: Speedup | None = None  # only where one was asked for
    output_change: float | None = None  # by ``shrink``, relative to the largest masked output

    def to_dict(self) -> dict[str, Any]:
        kept = self.plan.structure.remaining(self.plan.keep)
        return {
            "params_before": self.params_before,
            "params_after": self.params_after,
            "macs_before": self.macs_before,
            "macs_after": self.macs_after,
            "groups": [
                {"name": g.name, "kind": g.kind, "size": g.size, "kept": kept[g.name]}
                for g in self.plan.structure.groups
                if g.name in self.plan.keep
            ],
            "blocks": [asdict(block) for block in self.plan.blocks],
            "dropped": self.plan.dropped,
            "dropped_layers": list(self.plan.removal.layers),
            "harm": self.plan.harm,
            "left_alone": self.left_alone,
            "frozen": [asdict(frozen) for frozen in self.frozen],
            "notes": list(self.notes),
            **({"speedup": asdict(self.speedup)} if self.speedup else {}),
            **({} if self.output_change is None else {"output_change": self.output_change}),
        }

    def _summary(self) -> rows.Summary:
        return rows.of_report(self.to_dict())

    def _overview(self, with_curves: bool) -> dict[str, Any]:
        groups = overview.describe_groups(self.plan.structure, self.plan.keep, self.curves)
        totals = {"params": self.params_before, "macs": self.macs_before}
        return {**self.to_dict(), **totals, "title": self.title, "groups": groups}
