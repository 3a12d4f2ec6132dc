"""The lines and tables that sum up an analysis or a report, with repeated layers folded."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

MAX_ROWS = 40
MAX_WIDTHS = 3  # more different widths than this in one family of layers are shown as a range
QUANTIZED_TITLES = ("Weight", "Bits", "Activations", "Kept in higher precision because")

Row = tuple[str, ...]

_NUMBER_IN_NAME = re.compile(r"(?<![^.])\d+(?![^.:,# ])")
_NUMBER_IN_TEXT = re.compile(r"(?<=\w\.)(?<!\d\.)\d+(?=[.,: )]|$)")
_SITE_PACKAGES = re.compile(r"(?:[A-Za-z]:)?[/\\][^,()]*?[/\\](?:site|dist)-packages[/\\]")


class Rows(NamedTuple):
    titles: Sequence[str]
    rows: list[Row]


Summary = list[str | Rows]


def of_analysis(data: dict[str, Any]) -> Summary:
    costs = f"{quantity(data['params'])} parameters, {quantity(data['macs'])} MACs"
    counts = f"{count(len(data['groups']), 'group')}, {count(len(data['blocks']), 'block')}"
    return [
        f"{costs}, {counts}",
        fold(["Group", "Kind", "Units", ""], map(_group_row, data["groups"])),
        fold(["Block", "Kind", "Parameters", "MACs", "Droppable"], map(_block_row, data["blocks"])),
        _frozen(data),
        *data["notes"],
    ]


def of_report(data: dict[str, Any]) -> Summary:
    summary: Summary = [f"{title}: {text}" for title, text in totals(data)]
    if data.get("quality"):
        summary.append(_quality_line(data["quality"]))
    left_alone = [(name, short(why)) for name, why in data["left_alone"].items()]
    summary += [
        fold(["Group", "Kind", "Units"], _width_rows(data["groups"])),
        fold(["Dropped", "Kind"], dropped_rows(data), spell_out=True),
        fold(QUANTIZED_TITLES, quantized_rows(data)),
        fold(["Left alone", "Why"], left_alone),
    ]
    # Frozen widths explain nothing to someone who only dropped blocks or quantised.
    if data["groups"] or not (data["dropped"] or data.get("quantized")):
        summary.append(_frozen(data))
    return [*summary, *data["notes"]]


def totals(data: dict[str, Any]) -> list[tuple[str, str]]:
    """A report's headline: each total's title, and how it changed."""
    found = []
    if "bytes_before" in data:
        found.append(("Bytes", change(data["bytes_before"], data["bytes_after"], unit="B")))
    found.append(("Parameters", change(data["params_before"], data["params_after"])))
    found.append(("MACs", change(data["macs_before"], data["macs_after"])))
    return found


def dropped_rows(data: dict[str, Any]) -> list[Row]:
    """Whole layers, and then the blocks that went without their layer."""
    blocks = {block["name"]: block for block in data["blocks"]}
    rows: list[Row] = [(layer, "whole layer") for layer in data["dropped_layers"]]
    for name in data["dropped"]:
        block = blocks.get(name, {"layer": None, "kind": ""})  # a plan from JSON has no blocks
        if block["layer"] not in data["dropped_layers"]:
            rows.append((name, block["kind"]))
    return rows


def quantized_rows(data: dict[str, Any]) -> list[Row]:
    """Those kept in higher precision come first, so that the end of a table never hides them."""
    weights = sorted(data.get("quantized", ()), key=lambda weight: not weight["reason"])
    return [
        (weight["name"], str(weight["bits"]), weight["activations"], short(weight["reason"]))
        for weight in weights
    ]


def frozen_by_reason(data: dict[str, Any]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for frozen in data["frozen"]:
        found[short(frozen["reason"])].append(f"{frozen['tensor']}, dim {frozen['dim']}")
    return found


def fold(
    titles: Sequence[str],
    rows: Iterable[Row],
    spell_out: bool = False,
    limit: int | None = MAX_ROWS,
) -> Rows:
    """Rows that differ only in layer numbers become one. ``*`` stands for all the layers."""
    families: dict[Row, list[Row]] = defaultdict(list)
    for row in rows:
        cells = [_NUMBER_IN_TEXT.sub("*", cell) for cell in row[1:]]
        families[_pattern(row[0]), *cells].append(row)
    families_per_pattern = Counter(key[0] for key in families)

    folded = []
    for (pattern, *cells), family in itertools.islice(families.items(), limit):
        if len(family) == 1:
            folded.append(family[0])
            continue
        is_partial = spell_out or families_per_pattern[pattern] > 1
        name = _family_name([row[0] for row in family], is_partial)
        folded.append((f"{name} (x{len(family)})", *cells))
    if len(families) > len(folded):
        folded.append((f"and {len(families) - len(folded)} more rows",))
    return Rows(titles, folded)


def quantity(number: float) -> str:
    for prefix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{prefix}"
    return f"{number:.0f}"


def change(before: float, after: float, unit: str = "") -> str:
    if before == after:
        return f"{quantity(before)}{unit}"
    text = f"{quantity(before)}{unit} -> {quantity(after)}{unit}"
    return f"{text} ({after / before:.0%})" if before else text


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def quality_value(measure: str, value: float) -> str:
    if measure == "top-1 agreement":
        return f"{value:.1%}"
    if measure == "rank correlation":
        return f"{value:.3f}"
    if measure == "perplexity":
        return f"{value:.1f}" if value < 1000 else f"{value:.5g}"
    return f"{value:.3g}"


def quality_change(quality: dict[str, Any]) -> str:
    """Perplexity is a model's own. The other measures compare it with the dense model."""
    measure = quality["measure"]
    after = quality_value(measure, quality["after"])
    if measure == "perplexity":
        return f"{measure} {quality_value(measure, quality['before'])} -> {after}"
    return f"{measure} {after}"


def quality_basis(quality: dict[str, Any]) -> str:
    samples = f"on {count(quality['samples'], 'held-out sample')}"
    if not quality.get("held_out", True):
        samples = f"on {count(quality['samples'], 'calibration sample')} (too few to hold any out)"
    if quality["measure"] == "perplexity":
        return samples
    return f"against the dense model, {samples}"


def remarks(group: dict[str, Any]) -> str:
    found = []
    if group["sections"] > 1:
        found.append(f"{group['sections']} sections")
    if group["multiple"] > 1:
        found.append(f"multiples of {group['multiple']}")
    if group["tied_to"]:
        found.append("tied")
    if not group["exact"]:
        found.append("not exact")
    return ", ".join(found)


def short(text: str) -> str:
    """A library's files are named from its package on."""
    return _SITE_PACKAGES.sub("", text)


def _quality_line(quality: dict[str, Any]) -> str:
    line = f"Quality: {quality_change(quality)} {quality_basis(quality)}"
    return f"{line}. THE MODEL IS RUINED." if quality["ruined"] else line


def _group_row(group: dict[str, Any]) -> Row:
    return (group["name"], group["kind"], str(group["size"]), remarks(group))


def _block_row(block: dict[str, Any]) -> Row:
    costs = (quantity(block["params"]), quantity(block["macs"]))
    return (block["name"], block["kind"], *costs, "yes" if block["droppable"] else "no")


def _width_rows(groups: list[dict[str, Any]]) -> list[Row]:
    """A budget leaves every layer another width. More than a few are shown as their range."""
    family_widths = defaultdict(set)
    for group in groups:
        family_widths[_pattern(group["name"]), group["size"]].add(group["kept"])
    rows: list[Row] = []
    for group in groups:
        widths = family_widths[_pattern(group["name"]), group["size"]]
        after = f"{min(widths)} to {max(widths)}" if len(widths) > MAX_WIDTHS else group["kept"]
        rows.append((group["name"], group["kind"], f"{group['size']} -> {after}"))
    return rows


def _frozen(data: dict[str, Any]) -> Rows:
    rows = []
    for reason, (first, *others) in frozen_by_reason(data).items():
        rows.append((f"{first} and {len(others)} more" if others else first, reason))
    return fold(["Frozen", "Why"], rows)


def _pattern(name: str) -> str:
    return _NUMBER_IN_NAME.sub("*", name)


def _family_name(names: list[str], spell_out: bool) -> str:
    """``layers.{0-3,7}.mlp``. Where several numbers vary, not every combination need occur."""
    texts = []
    for position in zip(*map(_NUMBER_IN_NAME.findall, names), strict=False):
        numbers = sorted(set(map(int, position)))
        texts.append(_ranges(numbers) if spell_out or len(numbers) == 1 else "*")
    remaining = iter(texts)
    return _NUMBER_IN_NAME.sub(lambda match: next(remaining, match[0]), names[0])


def _ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(numbers) > 1 else text
