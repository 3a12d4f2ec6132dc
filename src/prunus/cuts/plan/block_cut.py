"""The cut that drops residual branches and whole layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from prunus.cuts.plan.cut import Cut, Totals
from prunus.libraries.stock.guard import guard_saving
from prunus.surgery import Restructure, SetAttribute, Slice, Surgery
from prunus.surgery.checks import Check
from prunus.surgery.history import edit_from_json, edit_to_json


@dataclass(frozen=True)
class BlockCut(Cut):
    """The edits that drop some blocks, which were proved on the model when they were found."""

    blocks: tuple[str, ...]
    layers: tuple[str, ...]  # those that leave their list, by their old names
    edits: tuple[Slice | Restructure | SetAttribute, ...] = field(repr=False)
    whole: Totals = field(repr=False)
    saved: Totals = field(repr=False)

    type = "blocks"

    @property
    def before(self) -> Totals:
        return self.whole

    @property
    def after(self) -> Totals:
        return Totals(self.whole.params - self.saved.params, self.whole.macs - self.saved.macs)

    def apply(self, surgery: Surgery, checks: Sequence[Check]) -> list[str]:
        surgery.apply(self.edits)
        guard_saving(surgery.model)
        return []

    def describe(self) -> dict[str, Any]:
        return {"dropped": list(self.blocks), "dropped_layers": list(self.layers)}

    def to_json(self) -> dict[str, Any]:
        edits = list(map(edit_to_json, self.edits))
        names = {"blocks": self.blocks, "layers": self.layers}
        return {**names, "edits": edits, **self.saved._asdict(), "before": self.whole}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(
            blocks=tuple(map(str, data["blocks"])),
            layers=tuple(map(str, data["layers"])),
            edits=tuple(map(edit_from_json, data["edits"])),
            whole=Totals(*map(int, data["before"])),
            saved=Totals(int(data["params"]), int(data["macs"])),
        )
