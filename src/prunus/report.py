"""What a pruning did."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from prunus import display
from prunus.structure import Frozen
from prunus.surgery import Edit

if TYPE_CHECKING:
    from rich.console import RenderableType

    from prunus.planning.plan import Plan


@dataclass(frozen=True)
class Report:
    plan: Plan = field(repr=False)
    params_before: int
    params_after: int
    macs_before: int
    macs_after: int
    left_alone: dict[str, str] = field(repr=False)  # why each of these groups kept all its units
    frozen: tuple[Frozen, ...] = field(repr=False)
    notes: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = field(default=(), repr=False)  # the structural ones, in order

    def to_dict(self) -> dict[str, Any]:
        keep = self.plan.keep
        return {
            "params_before": self.params_before,
            "params_after": self.params_after,
            "macs_before": self.macs_before,
            "macs_after": self.macs_after,
            "groups": [
                {"name": g.name, "kind": g.kind, "size": g.size, "kept": len(keep[g.name])}
                for g in self.plan.structure.groups
                if g.name in keep
            ],
            "dropped": self.plan.dropped,
            "left_alone": self.left_alone,
            "frozen": [asdict(frozen) for frozen in self.frozen],
            "notes": list(self.notes),
        }

    def __rich__(self) -> RenderableType:
        return display.report(self.to_dict())

    def __str__(self) -> str:
        return display.as_text(self)
