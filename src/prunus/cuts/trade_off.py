"""Quality against size and latency: the points of one model, and the ways to show them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from prunus.base.errors import PrunusError
from prunus.base.writing import replacing
from prunus.cuts.points import Point
from prunus.display import text
from prunus.display.rows import Summary
from prunus.display.trade_off import plot, table


@dataclass(frozen=True)
class TradeOff:
    """A sequence of points. The first is the dense model, and each later one is smaller."""

    points: tuple[Point, ...]
    title: str

    def __getitem__(self, index: int) -> Point:
        return self.points[index]

    def __iter__(self) -> Iterator[Point]:
        return iter(self.points)

    def __len__(self) -> int:
        return len(self.points)

    def to_dict(self) -> dict[str, Any]:
        """Each point's figures as plain values, ready for JSON."""
        return {"title": self.title, "points": [point.to_dict() for point in self.points]}

    def to_svg(self) -> str:
        """The plot."""
        return plot(self.to_dict()["points"], self.title)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the plot or the figures.

        Args:
            path: A file that ends in ``.svg`` or ``.json``. An existing one is replaced.
        """
        target = plot_path(path)
        is_plot = target.suffix.lower() == ".svg"
        content = self.to_svg() if is_plot else json.dumps(self.to_dict(), indent=2) + "\n"
        with replacing(target) as new:
            new.write_text(content, encoding="utf-8", errors="replace", newline="\n")

    def _summary(self) -> Summary:
        return table(self.to_dict()["points"])

    def __rich__(self) -> RenderableType:
        return text.renderable(self._summary())

    def __str__(self) -> str:
        return text.as_text(self)

    def _repr_html_(self) -> str:
        has_quality = any(point.quality or point.score is not None for point in self.points)
        return text.notebook_html(self._summary()) + (self.to_svg() if has_quality else "")


def plot_path(path: str | os.PathLike[str]) -> Path:
    """Refuse what is plainly no place for an export, before any long work is done."""
    target = Path(path).expanduser()
    if target.suffix.lower() not in (".svg", ".json"):
        raise PrunusError(f"The name {str(target)!r} must end in .svg or .json.")
    if target.is_dir() or any(parent.is_file() for parent in target.parents):
        raise PrunusError(f"{target} is a folder, or lies under a file. Choose another path.")
    return target
