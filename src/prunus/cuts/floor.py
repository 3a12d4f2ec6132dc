"""Find the smallest model that is still good enough."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

from prunus.base.errors import PrunusError
from prunus.cuts.plan.plan import Report
from prunus.cuts.points import Explorer, Point, Score
from prunus.cuts.pruning import Pruning

STAGE = "Searching for the smallest model"
TRIALS = 7
NEAR = 1.04  # the search ends when a size that passes is within this factor of one that fails
SMALLEST = 0.02  # of the MACs
HELD_OUT_TO_DECIDE = 1 / 4  # of the data, for a floor on the agreement
AGREEMENTS = {
    "top-1 agreement": "the same top prediction",
    "perplexity": "the same next token",
    "rank correlation": "the rank correlation of similarities",
    "relative error": "1 less the relative error",
}


@dataclass(frozen=True)
class Floor:
    """On the user's score, or without one on the agreement with the dense model."""

    least: float
    score: Score | None

    @staticmethod
    def of(score: Score | None, min_score: object, min_agreement: object) -> Floor | None:
        if (score is None) != (min_score is None):
            raise PrunusError(
                "score and min_score go together: a function of the model, where higher is "
                "better, and the least that it may return. Without a score, use min_agreement."
            )
        if score is not None and not callable(score):
            raise PrunusError(f"score is a function of the model, not {score!r}.")
        if min_score is not None:
            least = _number(min_score)
            if not math.isfinite(least):
                raise PrunusError(f"min_score is a number, not {min_score!r}.")
            return Floor(least, score)
        if min_agreement is None:
            return None
        if not 0 < _number(min_agreement) <= 1:
            raise PrunusError(
                "min_agreement is a share, above 0 and at most 1 (such as 0.95), "
                f"not {min_agreement!r}."
            )
        return Floor(_number(min_agreement), None)

    @property
    def name(self) -> str:
        return "score" if self.score else "agreement"

    def value(self, point: Point) -> float:
        if point.score is not None:
            return point.score
        if point.quality is None:
            raise PrunusError("min_agreement needs floating-point outputs. Pass a score instead.")
        return point.quality.agreement


def smallest_above(pruning: Pruning, floor: Floor) -> Report:
    """Bisect the share of the MACs, and leave the model at the lowest that met the floor."""
    explorer, progress = Explorer(pruning, floor.score), pruning.session.progress
    failing, passing = max(pruning.least_share(), SMALLEST), 1.0
    if failing >= 1:
        raise PrunusError("Nothing that is selected saves any MACs. Check kinds, only and ignore.")
    dense = floor.value(explorer.dense())
    if not dense >= floor.least:
        raise PrunusError(
            f"The dense model's own {floor.name} is {dense:.4g}, below the {floor.least:g} asked "
            "for. Nothing was changed. Lower the floor. Where lower is better, negate the score."
        )
    best: Point | None = None
    tried: dict[float, float] = {}
    for done in range(TRIALS):
        progress(STAGE, done, TRIALS)
        # Where no cut is good enough, quantising alone still makes the model smaller.
        is_last_resort = pruning.finish is not None and best is None and done == TRIALS - 1
        wanted = 1.0 if is_last_resort else math.sqrt(failing * passing)
        point = explorer.at(wanted)
        share = point.macs / point.report.macs_before
        tried[share] = floor.value(point)
        if tried[share] >= floor.least:
            best, passing = point, share
        else:
            failing = wanted
        if best and passing <= NEAR * failing:
            break
    progress(STAGE, TRIALS, TRIALS)

    trials = ", ".join(f"{value:.4g} at {share:.0%}" for share, value in sorted(tried.items()))
    history = f"By share of the MACs, the {floor.name} was {trials} and {dense:.4g} for all."
    if best is None:
        raise PrunusError(
            f"No smaller model was found with a {floor.name} of {floor.least:g} or more. Nothing "
            f"was changed. {history} Lower the floor, or try effort='high' or more data."
        )
    found = (
        f"The smallest model found above the floor has the {floor.name} {floor.value(best):.4g}."
    )
    if not floor.score and best.quality:
        history += f" Agreement means {AGREEMENTS[best.quality.measure]}."
    return best.apply_in(pruning.session.surgery).noting(f"{found} {history}")


def _number(value: object) -> float:
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
