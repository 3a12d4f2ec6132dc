"""Quality against size and latency, as a table and as a plot that needs no plotting library.

A point is a dict with ``params``, ``macs``, ``bytes``, ``seconds``, ``score`` and ``quality``, of
which the last three may be ``None``. The dense model comes first, and the others go by their index.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from prunus.base.errors import PrunusError
from prunus.display.rows import Rows, Summary, quality_basis, quality_value, quantity

Points = Sequence[dict[str, Any]]

# In pixels. Each panel has margins for its ticks and titles around the area that holds the points.
PANEL_WIDTH, PANEL_HEIGHT = 440, 310
LEFT, RIGHT, TOP, BOTTOM = 80, 410, 20, 255
LINE_HEIGHT = 22
INK, FAINT, GRID, BLUE, RED = "#1b1f27", "#5f6775", "#dfe2e8", "#3b72d4", "#c0283d"
LOGARITHMIC_FROM = 30  # this ratio of the largest value to the smallest


class Series(NamedTuple):
    """One figure of every point: a column of the table, and an axis of the plot."""

    title: str
    values: list[float | None]
    text: Callable[[float], str]
    lower_is_better: bool = False

    def finite(self) -> dict[int, float]:
        known = {index: value for index, value in enumerate(self.values) if value is not None}
        return {index: value for index, value in known.items() if math.isfinite(value)}


def table(points: Points) -> Summary:
    """A row for each point. Figures that no point has get no column."""
    costs = [_params(points), _macs(points), _bytes(points), _latency(points)]
    columns = {cost.title: _cells(cost, with_share=True) for cost in costs if cost.finite()}
    columns |= {merit.title: _cells(merit, with_share=False) for merit in _merits(points)}
    columns[""] = ["ruined" if _is_ruined(point) else "" for point in points]
    names = [_name(index) for index in range(len(points))]
    summary: Summary = [Rows(["Point", *columns], list(zip(names, *columns.values(), strict=True)))]
    quality = _any_quality(points)
    if quality:
        summary.append(f"{quality['measure'].capitalize()} is measured {quality_basis(quality)}.")
    return summary


def plot(points: Points, title: str) -> str:
    """An SVG with a row of panels for the score and one for the quality, where each is known.

    The panels of a row have bytes and latency along them, or MACs where nothing was timed.
    """
    merits = _merits(points)
    if not merits:
        raise PrunusError(
            "No quality was measured, so there is none to plot. Pass data or a score."
        )
    latency = _latency(points)
    costs = [_bytes(points), latency if latency.finite() else _macs(points)]
    ruined = [_is_ruined(point) for point in points]

    printable = "".join(letter if letter.isprintable() else " " for letter in title)
    headings = textwrap.wrap(printable, width=80)
    top = LINE_HEIGHT * (len(headings) + 1)
    width = PANEL_WIDTH * len(costs)
    height = top + PANEL_HEIGHT * len(merits) + LINE_HEIGHT
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.attrib |= {"width": str(width), "height": str(height)}
    svg.attrib |= {"font-family": "sans-serif", "font-size": "12"}
    _add(svg, "title", printable)
    _add(svg, "rect", width=width, height=height, fill="white")
    for line, heading in enumerate(headings, start=1):
        _add(svg, "text", heading, x=20, y=LINE_HEIGHT * line + 6, font_size=16, fill=INK)
    for row, merit in enumerate(merits):
        for column, cost in enumerate(costs):
            corner = f"translate({PANEL_WIDTH * column} {top + PANEL_HEIGHT * row})"
            _draw_panel(_add(svg, "g", transform=corner), cost, merit, ruined)
    _add(svg, "text", _caption(merits, ruined), x=20, y=height - 10, fill=FAINT)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def _params(points: Points) -> Series:
    return Series("Parameters", [point["params"] for point in points], quantity)


def _macs(points: Points) -> Series:
    return Series("MACs", [point["macs"] for point in points], quantity)


def _bytes(points: Points) -> Series:
    return Series("Bytes", [point["bytes"] for point in points], lambda size: f"{quantity(size)}B")


def _latency(points: Points) -> Series:
    return Series("Latency", [point["seconds"] for point in points], _duration)


def _merits(points: Points) -> list[Series]:
    """The user's score and the measured quality, where any point has them."""
    found = []
    scores = [point["score"] for point in points]
    if any(score is not None for score in scores):
        found.append(Series("Score", scores, "{:.4g}".format))
    quality = _any_quality(points)
    if quality:
        measure = quality["measure"]
        values = [point["quality"]["after"] if point["quality"] else None for point in points]
        if values[0] is None:
            values[0] = quality["before"]
        is_loss = measure in ("perplexity", "relative error")
        found.append(Series(measure.capitalize(), values, partial(quality_value, measure), is_loss))
    return found


def _any_quality(points: Points) -> dict[str, Any] | None:
    return next((point["quality"] for point in points if point["quality"]), None)


def _is_ruined(point: dict[str, Any]) -> bool:
    return bool(point["quality"] and point["quality"]["ruined"])


def _name(index: int) -> str:
    return str(index) if index else "dense"


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def _cells(series: Series, with_share: bool) -> list[str]:
    dense = series.values[0]
    cells = []
    for index, value in enumerate(series.values):
        if value is None:
            cells.append("")
        elif with_share and index and dense:
            cells.append(f"{series.text(value)} ({value / dense:.0%})")
        else:
            cells.append(series.text(value))
    return cells


@dataclass(frozen=True)
class Ruler:
    """Places values between two pixels, where its first and last ticks lie."""

    ticks: list[float]
    logarithmic: bool
    start: float
    end: float

    @staticmethod
    def around(values: Sequence[float], start: float, end: float) -> Ruler:
        low, high = min(values, default=0), max(values, default=1)
        if low > 0 and high / low >= LOGARITHMIC_FROM:
            first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
            stride = math.ceil((last - first) / 6)
            ticks = [10.0**power for power in range(first, last + stride, stride)]
            return Ruler(ticks, True, start, end)
        # Ticks closer than this would all read the same, since figures have three digits.
        span = max(high - low, abs(high) / 20) or 1
        step = _round_step(span / 5)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        return Ruler([step * number for number in range(first, last + 1)], False, start, end)

    def pixel(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        if self.logarithmic:
            low, high, value = math.log(low), math.log(high), math.log(value)
        return round(self.start + (self.end - self.start) * (value - low) / (high - low), 1)


def _round_step(least: float) -> float:
    magnitude = 10.0 ** math.floor(math.log10(least))
    return next(factor * magnitude for factor in (1, 2, 5, 10, 20) if factor * magnitude >= least)


def _draw_panel(panel: Element, cost: Series, merit: Series, ruined: list[bool]) -> None:
    costs, merits = cost.finite(), merit.finite()
    across = Ruler.around(list(costs.values()), LEFT, RIGHT)
    upward = Ruler.around(list(merits.values()), BOTTOM, TOP)
    _draw_axes(panel, cost, merit, across, upward)

    shown = sorted(costs.keys() & merits.keys())
    places = {index: (across.pixel(costs[index]), upward.pixel(merits[index])) for index in shown}
    corners = " ".join(f"{x},{y}" for x, y in sorted(places.values()))
    _add(panel, "polyline", points=corners, fill="none", stroke=BLUE, stroke_width=1.5)
    for index, (x, y) in places.items():
        color = RED if ruined[index] else BLUE
        fill = "white" if ruined[index] else color
        dot = _add(panel, "circle", cx=x, cy=y, r=4, fill=fill, stroke=color, stroke_width=2)
        figures = f"{cost.text(costs[index])}, {merit.text(merits[index])}"
        _add(dot, "title", f"{_name(index)}: {figures}")
        _add(panel, "text", _name(index), x=x, y=y - 9, text_anchor="middle", fill=INK)


def _draw_axes(panel: Element, cost: Series, merit: Series, across: Ruler, upward: Ruler) -> None:
    for tick in across.ticks:
        x = across.pixel(tick)
        _add(panel, "line", x1=x, x2=x, y1=TOP, y2=BOTTOM, stroke=GRID)
        _add(panel, "text", cost.text(tick), x=x, y=BOTTOM + 18, text_anchor="middle", fill=FAINT)
    for tick in upward.ticks:
        y = upward.pixel(tick)
        _add(panel, "line", x1=LEFT, x2=RIGHT, y1=y, y2=y, stroke=GRID)
        _add(panel, "text", merit.text(tick), x=LEFT - 8, y=y + 4, text_anchor="end", fill=FAINT)

    below = f"translate({(LEFT + RIGHT) / 2} {BOTTOM + 38})"
    beside = f"translate(18 {(TOP + BOTTOM) / 2}) rotate(-90)"
    better = "lower" if merit.lower_is_better else "higher"
    titles = [(cost.title, across, below), (f"{merit.title}, {better} is better", upward, beside)]
    for title, ruler, place in titles:
        text = f"{title} (log)" if ruler.logarithmic else title
        _add(panel, "text", text, transform=place, text_anchor="middle", fill=INK)


def _caption(merits: list[Series], ruined: list[bool]) -> str:
    sentences = ["Points are numbered as in the table."]
    if any(ruined):
        sentences.append("Hollow red ones are ruined.")
    if any(len(merit.finite()) < len(ruined) for merit in merits):
        sentences.append("Those without a finite value are left out.")
    return " ".join(sentences)


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    child = ElementTree.SubElement(parent, tag, named)
    child.text = text
    return child
