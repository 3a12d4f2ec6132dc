"""The lines and tables that sum up an analysis or a report, with repeated layers folded."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

MAX_ROWS = 40

Row = tuple[str, ...]

_IN_NAME = re.compile(r"(?<![^.])\d+(?![^.:,# ])")
_IN_TEXT = re.compile(r"(?<=\w\.)(?<!\d\.)\d+(?=[.,: )]|$)")
_INSTALLED = re.compile(r"(?:[A-Za-z]:)?[/\\][^,()]*?[/\\](?:site|dist)-packages[/\\]")


class Rows(NamedTuple):
    titles: Sequence[str]
    rows: list[Row]


Summary = list[str | Rows]


def of_analysis(data: dict[str, Any]) -> Summary:
    totals = f"{quantity(data['params'])} parameters, {quantity(data['macs'])} MACs"
    counts = f"{_count(data['groups'], 'group')}, {_count(data['blocks'], 'block')}"
    groups = [(g["name"], g["kind"], str(g["size"]), remarks(g)) for g in data["groups"]]
    blocks = [
        (b["name"], b["kind"], quantity(b["params"]), quantity(b["macs"]), _yes(b["droppable"]))
        for b in data["blocks"]
    ]
    return [
        f"{totals}, {counts}",
        fold(["Group", "Kind", "Units", ""], groups),
        fold(["Block", "Kind", "Parameters", "MACs", "Droppable"], blocks),
        _frozen(data),
        *data["notes"],
    ]


def of_report(data: dict[str, Any]) -> Summary:
    totals = [
        f"{title}: {change(data[f'{key}_before'], data[f'{key}_after'])}"
        for title, key in (("Parameters", "params"), ("MACs", "macs"))
    ]
    blocks = {block["name"]: block for block in data["blocks"]}
    dropped: list[Row] = [(layer, "whole layer") for layer in data["dropped_layers"]]
    dropped += [
        (name, blocks[name]["kind"] if name in blocks else "")
        for name in data["dropped"]
        if blocks.get(name, {}).get("layer") not in data["dropped_layers"]
    ]
    return [
        *totals,
        fold(["Group", "Kind", "Units"], _widths(data["groups"])),
        fold(["Dropped", "Kind"], dropped, spell_out=True),
        fold(["Left alone", "Why"], ((k, short(why)) for k, why in data["left_alone"].items())),
        *([_frozen(data)] if data["groups"] or not dropped else []),
        *data["notes"],
    ]


def fold(titles: Sequence[str], rows: Iterable[Row], spell_out: bool = False) -> Rows:
    """Rows that differ only in layer numbers become one. ``*`` stands for all the layers."""
    folded: dict[Row, list[Row]] = {}
    for row in rows:
        key = (_pattern(row[0]), *(_IN_TEXT.sub("*", cell) for cell in row[1:]))
        folded.setdefault(key, []).append(row)
    kinds = Counter(key[0] for key in folded)
    result = []
    for (name, *cells), alike in list(folded.items())[:MAX_ROWS]:
        name = _numbered([row[0] for row in alike], spell_out or kinds[name] > 1)
        result.append((f"{name} (x{len(alike)})", *cells) if len(alike) > 1 else alike[0])
    if len(folded) > MAX_ROWS:
        result.append((f"and {len(folded) - MAX_ROWS} more rows",))
    return Rows(titles, result)


def quantity(number: float) -> str:
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{unit}"
    return f"{number:.0f}"


def change(before: float, after: float) -> str:
    return f"{quantity(before)} -> {quantity(after)}" + (
        f" ({after / before:.0%})" if before else ""
    )


def remarks(group: dict[str, Any]) -> str:
    found = {
        f"{group['sections']} sections": group["sections"] > 1,
        f"multiples of {group['multiple']}": group["multiple"] > 1,
        "tied": group["tied_to"],
        "not exact": not group["exact"],
    }
    return ", ".join(text for text, applies in found.items() if applies)


def _count(items: Sequence[Any], noun: str) -> str:
    return f"{len(items)} {noun}{'s' * (len(items) != 1)}"


def _yes(condition: bool) -> str:
    return "yes" if condition else "no"


def _pattern(name: str) -> str:
    return _IN_NAME.sub("*", name)


def _numbered(names: list[str], spell_out: bool) -> str:
    """``layers.{0-3,7}.mlp``. Where several numbers vary, not every combination need occur."""
    columns = (sorted(set(map(int, c))) for c in zip(*map(_IN_NAME.findall, names), strict=False))
    texts = iter([_ranges(c) if spell_out or len(c) == 1 else "*" for c in columns])
    return _IN_NAME.sub(lambda match: next(texts, match[0]), names[0])


def _ranges(numbers: list[int]) -> str:
    runs = itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    text = ",".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)
    return f"{{{text}}}" if len(numbers) > 1 else text


def _widths(groups: list[dict[str, Any]]) -> list[Row]:
    """A budget leaves every layer another width. More than a few are shown as their range."""
    keys = [(_pattern(group["name"]), group["size"]) for group in groups]
    kept: dict[tuple[str, int], set[int]] = {}
    for key, group in zip(keys, groups, strict=True):
        kept.setdefault(key, set()).add(group["kept"])
    rows: list[Row] = []
    for key, group in zip(keys, groups, strict=True):
        after = f"{min(kept[key])} to {max(kept[key])}" if len(kept[key]) > 3 else group["kept"]
        rows.append((group["name"], group["kind"], f"{group['size']} -> {after}"))
    return rows


def short(text: str) -> str:
    """A library's files are named from its package on."""
    return _INSTALLED.sub("", text)


def frozen_by_reason(data: dict[str, Any]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for frozen in data["frozen"]:
        where = f"{frozen['tensor']}, dim {frozen['dim']}"
        found.setdefault(short(frozen["reason"]), []).append(where)
    return found


def _frozen(data: dict[str, Any]) -> Rows:
    rows = (
        (first + f" and {len(others)} more" * bool(others), reason)
        for reason, (first, *others) in frozen_by_reason(data).items()
    )
    return fold(["Frozen", "Why"], rows)
