"""The ways in which an analysis and a report both show themselves."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from prunus.base.errors import PrunusError
from prunus.base.writing import replacing
from prunus.display import dot, page, text
from prunus.display.rows import Summary

FORMATS = {".html": "html", ".htm": "html", ".json": "json", ".dot": "dot", ".gv": "dot"}


class Displayable(ABC):
    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Plain data that JSON can hold."""

    @abstractmethod
    def _summary(self) -> Summary:
        """What a terminal and a notebook show."""

    @abstractmethod
    def _overview(self, with_curves: bool) -> dict[str, Any]:
        """What the page and the graph show: ``to_dict`` with a title and described groups."""

    def to_html(self, *, title: str | None = None) -> str:
        """One page that works offline.

        Args:
            title: The heading. By default, the name of the model's class.
        """
        return page.to_html(self._titled(title, with_curves=True))

    def to_dot(self, *, title: str | None = None) -> str:
        """The blocks and groups as a Graphviz graph.

        Args:
            title: The graph's label. By default, the name of the model's class.
        """
        return dot.to_dot(self._titled(title, with_curves=False))

    def export(self, path: str | os.PathLike[str], *, title: str | None = None) -> None:
        """Write a ``.html``, ``.json`` or ``.dot`` file.

        Args:
            path: The file, whose ending chooses the format. Missing folders are created, and an
                existing file is replaced.
            title: The heading of a page or graph. By default, the name of the model's class.
        """
        target = export_path(path)
        match FORMATS[target.suffix.lower()]:
            case "html":
                content = self.to_html(title=title)
            case "dot":
                content = self.to_dot(title=title)
            case _:
                content = json.dumps(self.to_dict(), indent=2) + "\n"
        with replacing(target) as file:
            file.write_text(content, encoding="utf-8", errors="replace", newline="\n")

    def _titled(self, title: str | None, with_curves: bool) -> dict[str, Any]:
        data = self._overview(with_curves)
        return {**data, "title": title or data["title"]}

    def __rich__(self) -> RenderableType:
        return text.renderable(self._summary())

    def __str__(self) -> str:
        return text.as_text(self)

    def _repr_html_(self) -> str:
        return text.notebook_html(self._summary())


def export_path(path: str | os.PathLike[str]) -> Path:
    """Refuse what is plainly no place for an export, before any long work is done."""
    target = Path(path).expanduser()
    if target.suffix.lower() not in FORMATS:
        raise PrunusError(f"The name {str(target)!r} must end in .html, .json or .dot.")
    if target.is_dir() or any(parent.is_file() for parent in target.parents):
        raise PrunusError(f"{target} is a folder, or lies under a file. Choose another path.")
    return target
