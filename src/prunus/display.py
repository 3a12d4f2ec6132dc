"""Analyses and reports as compact tables, with repeated layers folded into one row."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

MAX_ROWS = 40


def analysis(data: dict[str, Any]) -> RenderableType:
    rows = [(g["name"], g["kind"], str(g["size"]), _remarks(g)) for g in data["groups"]]
    head = (
        f"{quantity(data['params'])} parameters, {quantity(data['macs'])} MACs, {len(rows)} groups"
    )
    groups = table(["Group", "Kind", "Units", ""], rows)
    return Group(Text(head), *groups, *_frozen(data), *map(Text, data["notes"]))


def report(data: dict[str, Any]) -> RenderableType:
    totals = [
        Text(f"{title}: {change(data[f'{key}_before'], data[f'{key}_after'])}")
        for title, key in (("Parameters", "params"), ("MACs", "macs"))
    ]
    rows = [(g["name"], g["kind"], f"{g['size']} -> {g['kept']}") for g in data["groups"]]
    return Group(
        *totals,
        *table(["Group", "Kind", "Units"], rows),
        *table(["Left alone", "Why"], data["left_alone"].items()),
        *_frozen(data),
        *map(Text, data["notes"]),
    )


def table(titles: list[str], rows: Iterable[tuple[str, ...]]) -> list[RenderableType]:
    """Rows that differ only in the layer numbers of their first cell become one."""
    folded: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for row in rows:
        folded.setdefault(tuple(map(_without_numbers, row)), []).append(row)
    result = Table(box=None, pad_edge=False)
    for title in titles:
        result.add_column(title, overflow="fold")
    for pattern, alike in list(folded.items())[:MAX_ROWS]:
        cells = alike[0] if len(alike) == 1 else (f"{pattern[0]} (x{len(alike)})", *pattern[1:])
        result.add_row(*map(Text, cells))
    if len(folded) > MAX_ROWS:
        result.add_row(f"and {len(folded) - MAX_ROWS} more rows")
    return [Text(), result] if folded else []


def quantity(number: float) -> str:
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= size:
            return f"{number / size:.3g}{unit}"
    return f"{number:.0f}"


def change(before: float, after: float) -> str:
    return f"{quantity(before)} -> {quantity(after)}" + (
        f" ({after / before:.0%})" if before else ""
    )


def as_text(renderable: Any) -> str:
    file = io.StringIO()
    Console(file=file, width=120, force_jupyter=False, color_system=None).print(renderable)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def _without_numbers(text: str) -> str:
    return re.sub(r"(?<=\w\.)(?<!\d\.)\d+(?=[.,: )]|$)", "*", text)


def _remarks(group: dict[str, Any]) -> str:
    remarks = {
        f"{group['sections']} sections": group["sections"] > 1,
        f"multiples of {group['multiple']}": group["multiple"] > 1,
        "tied": group["tied_to"],
        "not exact": not group["exact"],
    }
    return ", ".join(text for text, applies in remarks.items() if applies)


def _frozen(data: dict[str, Any]) -> list[RenderableType]:
    by_reason: dict[str, list[str]] = {}
    for frozen in data["frozen"]:
        by_reason.setdefault(frozen["reason"], []).append(
            f"{frozen['tensor']}, dim {frozen['dim']}"
        )
    rows = (
        (first + f" and {len(others)} more" * bool(others), reason)
        for reason, (first, *others) in by_reason.items()
    )
    return table(["Frozen", "Why"], rows)
