"""A summary in a terminal, and in a notebook."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from prunus.display.rows import Row, Rows, Summary, fold


def renderable(summary: Summary) -> RenderableType:
    items: list[RenderableType] = []
    for part in summary:
        items += [Text(part)] if isinstance(part, str) else _table(part)
    return Group(*items)


def table(titles: Sequence[str], rows: Iterable[Row]) -> list[RenderableType]:
    """Rows that differ only in the layer numbers of their first cell become one."""
    return _table(fold(titles, rows))


def _table(rows: Rows) -> list[RenderableType]:
    """After a blank line, or nothing at all if there are no rows."""
    if not rows.rows:
        return []
    result = Table(box=None, pad_edge=False)
    for title in rows.titles:
        result.add_column(title, overflow="fold")
    for row in rows.rows:
        result.add_row(*map(Text, row))
    return [Text(), result]


def as_text(renderable: Any) -> str:
    file = io.StringIO()
    Console(file=file, width=120, force_jupyter=False, color_system=None).print(renderable)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def notebook_html(summary: Summary) -> str:
    """Without scripts or style sheets, which notebook viewers strip."""
    parts = []
    for part in summary:
        if isinstance(part, str):
            parts.append(f"<p>{escape(part)}</p>")
        elif part.rows:
            head = _row("th", part.titles)
            body = "".join(_row("td", row) for row in part.rows)
            parts.append(f"<table><thead>{head}</thead><tbody>{body}</tbody></table>")
    return f'<div class="tex2jax_ignore">{"".join(parts)}</div>'


def _row(tag: str, cells: Sequence[str]) -> str:
    content = "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{content}</tr>"
