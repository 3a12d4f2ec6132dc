"""The removal of blocks, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from prunus.surgery import Restructure, SetAttribute
from prunus.surgery.history import edit_from_json, edit_to_json


@dataclass(frozen=True)
class Removal:
    """The edits that drop some blocks, and what they save."""

    blocks: tuple[str, ...] = ()
    layers: tuple[str, ...] = ()  # those that leave their list, by their old names
    edits: tuple[Restructure | SetAttribute, ...] = ()
    params: int = 0
    macs: int = 0

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "edits": list(map(edit_to_json, self.edits))}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Removal:
        blocks, layers = (tuple(map(str, data[key])) for key in ("blocks", "layers"))
        edits = tuple(map(edit_from_json, data["edits"]))
        return Removal(blocks, layers, edits, int(data["params"]), int(data["macs"]))
