"""Blocks and their removal, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from prunus.surgery import Restructure, SetAttribute
from prunus.surgery.history import edit_from_json, edit_to_json

BLOCK_KINDS = ("attention", "feed_forward", "convolution", "other")


@dataclass(frozen=True)
class Block:
    """A residual branch: the model keeps every shape without it."""

    name: str
    kind: str
    layer: str | None  # the repeated layer that holds it
    modules: tuple[str, ...] = field(repr=False)  # the outermost ones that lie wholly inside
    groups: tuple[str, ...] = field(repr=False)  # those that no other part of the model shares
    params: int
    macs: int
    droppable: bool
    reason: str = field(default="", repr=False)  # why it is not droppable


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
