"""Picks each side's fastest and smallest model on one half of the data, and judges it on the other.

A tool that makes many sizes would otherwise profit from luck on the scored samples.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from tasks import Task

OURS = "prunus"


@dataclass
class Row:
    tool: str
    size: str
    time: float
    bytes: float
    scores: tuple[float, float]  # on the half for the search, and on the half for the test

    def __str__(self) -> str:
        shares, (search, test) = f"{self.time:.3f} | {self.bytes:.3f}", self.scores
        return f"| {self.tool} | {self.size} | {shares} | {search:.2f} | {test:.2f} |"


def scores(task: Task, model: Callable) -> tuple[float, float]:
    search, test = task.halves()
    return search.score(model), test.score(model)


def show(task: Task, name: str, rows: list[Row], limits: tuple[float, ...]) -> None:
    """The first row is the dense model, which either side falls back on.

    A limit is in points of the score, or in percent of the perplexity.
    """
    dense = rows[0]

    def loss(row: Row, half: int) -> float:
        ours, full = row.scores[half], dense.scores[half]
        return 100 * (ours / full - 1) if task.lower_is_better else full - ours

    print(f"\n| {name} | Size | Time | Bytes | Search | Test |\n" + "|---" * 6 + "|")
    print(*rows, sep="\n")
    for limit in limits:
        near = [row for row in rows[1:] if loss(row, 0) <= limit]
        sides = [[row for row in near if (row.tool == OURS) == side] for side in (True, False)]
        for measure in "time", "bytes":
            cost = attrgetter(measure)
            ours, theirs = (min([dense, *side], key=cost) for side in sides)
            picks = (f"{r.tool} at {r.size} loses {loss(r, 1):.2f}" for r in (ours, theirs))
            share = f"{cost(ours) / cost(theirs):.3f} of the best rival's {measure}"
            print(f"Within {limit}: {share}. In the test, {', and '.join(picks)}.", flush=True)
