"""The cut that takes experts out of a list of modules, and their entries out of its router."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from prunus.cuts.plan.cut import Cut, Totals
from prunus.libraries.stock.guard import guard_saving
from prunus.surgery import Restructure, SetAttribute, Slice, Surgery
from prunus.surgery.checks import Check
from prunus.surgery.edits import KEEP_LAYERS
from prunus.surgery.history import edit_from_json, edit_to_json


@dataclass(frozen=True)
class ExpertCut(Cut):
    edits: tuple[Slice | Restructure | SetAttribute, ...] = field(repr=False)
    totals: tuple[Totals, Totals]  # before and after

    type = "experts"

    @property
    def before(self) -> Totals:
        return self.totals[0]

    @property
    def after(self) -> Totals:
        return self.totals[1]

    def apply(self, surgery: Surgery, checks: Sequence[Check]) -> list[str]:
        surgery.apply(self.edits)
        guard_saving(surgery.model)
        return []

    def describe(self) -> dict[str, Any]:
        groups = [
            {
                "name": edit.module,
                "kind": "experts",
                "size": edit.options["size"],
                "kept": len(edit.options["keep"]),
            }
            for edit in self.edits
            if isinstance(edit, Restructure) and edit.how == KEEP_LAYERS
        ]
        return {"groups": groups}

    def to_json(self) -> dict[str, Any]:
        return {"edits": list(map(edit_to_json, self.edits)), "totals": self.totals}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        before, after = (Totals(*map(int, each)) for each in data["totals"])
        return cls(tuple(map(edit_from_json, data["edits"])), (before, after))
