"""``trade_off``: measure several sizes of a model, and change nothing."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from numbers import Real
from typing import Any, Literal

from prunus.base.errors import PrunusError
from prunus.base.ranks import Distributed
from prunus.calibration.data import Progress
from prunus.calibration.memory import MAX_MEMORY
from prunus.calibration.splitting import HELD_OUT
from prunus.coupling.selection import Ratio, Selectors, listed
from prunus.cuts.mixing import BudgetKinds
from prunus.cuts.plan.plan import Report
from prunus.cuts.points import Explorer, Point, Score
from prunus.cuts.pruning import Pruning
from prunus.cuts.repair import Effort
from prunus.cuts.session import open_session
from prunus.cuts.trade_off import TradeOff
from prunus.cuts.width.goals import Goal
from prunus.cuts.width.method import Method
from prunus.quantization import after_pruning

STAGE = "Measuring sizes"
POINTS, MAX_POINTS = 5, 100


def trade_off(
    model: Any,
    example: Any = None,
    *,
    data: Iterable[Any] | None = None,
    score: Score | None = None,
    keep_macs: Iterable[float] | None = None,
    bits: Literal[8, 4] | None = None,
    effort: Effort = "normal",
    max_ratio: Ratio | None = None,
    kinds: BudgetKinds | None = None,
    only: Selectors | None = None,
    ignore: Selectors | None = None,
    round_to: int | None = None,
    uniform: bool = False,
    max_memory: int = MAX_MEMORY,
    distributed: Distributed = True,
    more_examples: Iterable[Any] = (),
    progress: Progress | None = None,
) -> TradeOff:
    """Quality against size and latency, from one ranking. The model is left as it was.

    Print the result for a table, ``export`` it for a plot, and ``curve[2].apply(model)`` to cut.

    Args:
        model: Any model that ``prune`` takes and ``copy.deepcopy`` works on.
        example: One input, in any form that ``prune`` takes. MACs and latency are measured on it.
        data: Batches in the form of the example, with no labels needed. An eighth stays out of the
            fits, to measure quality on.
        score: A function from a model to a number, such as its accuracy.
        keep_macs: The shares of the MACs to try, at most 100. By default five, evenly spaced
            between the dense model and the narrowest.
        bits: Quantise every point but the dense one to 8 or 4 bits, and by default add one that
            is only quantised. Pass a compiled model for the latencies that it will have.
        effort: How hard each point is refitted, as for ``prune``.
        max_ratio: The most that any group may lose, or a mapping. By default 0.9.
        kinds: The kinds of group to cut, and "blocks" or "layers" to drop those too.
        only: Selectors (names, globs, kinds or modules) of the only groups to cut.
        ignore: Selectors of groups to leave whole.
        round_to: Widths become multiples of this. By default 8 or 16, for wide layers.
        uniform: Keep to widths that the model's config can state, so that its own library loads it.
        max_memory: The bytes that calibration may hold, beside the model and the points' weights.
        distributed: Under ``torchrun``, call this on all ranks, which then share the data. Pass a
            process group for those ranks only, or False to work alone.
        more_examples: Further inputs, which reach code that the example does not.
        progress: Called with the name of a stage, the steps done in it and their total.
    """
    if data is None and score is None:
        raise PrunusError("There is no quality to trade without data or a score. Pass data.")
    if score is not None and not callable(score):
        raise PrunusError(f"score is a function of the model, not {score!r}.")
    shares = None if keep_macs is None else _checked_shares(keep_macs)
    asked = after_pruning.asked_for(bits)
    method = Method.of(None, None, False, has_data=data is not None, effort=effort)
    with open_session(
        model,
        example,
        more_examples,
        data=data,
        max_memory=max_memory,
        distributed=distributed,
        progress=progress,
        hold_out=HELD_OUT,
    ) as session:
        points: list[Point] = []
        selectors = listed(kinds=kinds, only=only, ignore=ignore)

        def explore() -> Report:
            pruning = Pruning(
                session,
                method,
                Goal("keep_macs", 1.0),
                selectors,
                max_ratio=max_ratio,
                round_to=after_pruning.rounding(asked, round_to),
                uniform=uniform,
                finish=after_pruning.then_quantize(session, asked) if asked else None,
            )
            spaced = shares or _evenly_spaced(pruning.least_share()) + [1.0] * bool(asked)
            points[:] = _measured(pruning, score, spaced)
            return points[0].report

        session.sparing_broken_groups(explore)
    by_size = {(point.macs, point.bytes): point for point in reversed(points)}
    ordered = tuple(by_size[size] for size in sorted(by_size, reverse=True))
    return TradeOff(ordered, type(session.model).__name__)


def _measured(pruning: Pruning, score: Score | None, shares: list[float]) -> list[Point]:
    """The deepest cut goes first, since it is the one that may be out of reach."""
    explorer, progress = Explorer(pruning, score, timed=True), pruning.session.progress
    points = [explorer.dense()]
    for done, share in enumerate(shares):
        progress(STAGE, done, len(shares))
        points.append(explorer.at(share))
    progress(STAGE, len(shares), len(shares))
    return points


def _checked_shares(given: Any) -> list[float]:
    is_one = isinstance(given, Real | str) or not isinstance(given, Iterable)
    shares = [given] if is_one else list(itertools.islice(given, MAX_POINTS + 1))
    if not 1 <= len(shares) <= MAX_POINTS or None in shares:
        raise PrunusError(f"keep_macs is a list of 1 to {MAX_POINTS} shares, such as [0.8, 0.6].")
    return sorted({Goal.of(keep_macs=share).value for share in shares})


def _evenly_spaced(least: float) -> list[float]:
    return [least + (1 - least) * step / (POINTS + 1) for step in range(1, POINTS + 1)]
