"""Which blocks the model misses least, in a number of passes that does not grow with its depth.

One backward pass estimates every block's harm. Trials, which run the model without a block, then
go to those that look cheapest: first to a fixed number of them, and after each drop to the next in
line, since it may have been cheap only while the dropped one backed it up.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.nested import map_tensors, tensors_in
from prunus.base.ranks import Ranks
from prunus.base.running import unfused
from prunus.base.sampling import spread
from prunus.base.stream.journal import fingerprint, remembered
from prunus.calibration.baseline import Baseline, running
from prunus.calibration.data import Batch, Progress
from prunus.calibration.distances import Logits
from prunus.calibration.splitting import samples_in
from prunus.cuts.blocks.finding import Blocks
from prunus.cuts.blocks.stubbing import Replacement
from prunus.cuts.depth.estimates import estimate_harm
from prunus.cuts.depth.stand_ins import standing_in

STAGE = "Ranking blocks"
FIRST_TRIALS, LATER_TRIALS = 16, 24
FEWEST_SAMPLES, MOST_BATCHES = 4, 8  # for the trials, which otherwise take a quarter of the data


class Ranking:
    """The order in which candidates go, worked out as far as it is asked for.

    ``batches`` are this rank's, and all ranks reach the same order. The later trials are shared out
    among ``expected`` drops. With ``savings``, the least harm for what it saves goes first.
    """

    def __init__(
        self,
        blocks: Blocks,
        candidates: Mapping[str, list[Replacement]],
        batches: list[Batch],
        logits: Logits,
        ranks: Ranks,
        progress: Progress,
        expected: int,
        savings: Mapping[str, float] | None = None,
    ) -> None:
        self.candidates, self.ranks, self.progress = candidates, ranks, progress
        self.savings = savings or dict.fromkeys(candidates, 1.0)
        self.harm = dict.fromkeys(candidates, 0.0)  # what each adds to the distance, as last known
        self._left, self._order = list(candidates), list[str]()
        self._trials_per_drop = LATER_TRIALS / max(expected - 1, 1)
        self._done, self._allowed = 0, float(FIRST_TRIALS)
        # The distance from the dense model as things stand, and with one more candidate gone.
        self._now: float | None = 0.0
        self._measured: dict[str, float] = {}

        batches = _for_trials(batches)
        self._trials = [_DropTrial(blocks, batch, logits) for batch in batches]
        self._dense = fingerprint(
            [(tensors_in(trial.results), trial.baseline.values) for trial in self._trials]
        )
        if len(candidates) > FIRST_TRIALS:
            found = ranks.gather(estimate_harm(blocks, candidates, batches, logits))
            self.harm = {name: sum(each[name] for each in found) for name in candidates}
        self._try_the_cheapest()

    def first(self, count: int) -> list[str]:
        """Fewer if the model runs without no more of them."""
        while len(self._order) < count and self._left:
            name = self._next()
            self._left.remove(name)
            if math.isfinite(self.harm[name]):
                self._order.append(name)
                self._now, self._measured = self._measured.get(name), {}
                self._allowed += self._trials_per_drop
        return self._order[:count]

    def refuse(self, name: str) -> None:
        self._order.remove(name)
        self._now, self._measured = None, {}

    def finish(self) -> dict[str, float]:
        self.progress(STAGE, FIRST_TRIALS + LATER_TRIALS, FIRST_TRIALS + LATER_TRIALS)
        return {name: harm for name, harm in self.harm.items() if math.isfinite(harm)}

    def _price(self, name: str) -> float:
        price = self.harm[name] / self.savings[name]
        return math.inf if math.isnan(price) else price

    def _try_the_cheapest(self) -> None:
        """These trials also put the other estimates on their scale."""
        estimates = dict(self.harm)
        cheapest = sorted(self._left, key=self._price)[:FIRST_TRIALS]
        for name in cheapest:
            self._measure(name)
        factors = [self.harm[name] / estimates[name] for name in cheapest if estimates[name] > 0]
        factor = statistics.median([each for each in factors if math.isfinite(each)] or [1.0])
        for name in estimates.keys() - cheapest:
            self.harm[name] = factor * estimates[name]

    def _next(self) -> str:
        while True:
            name = min(self._left, key=self._price)
            needed = 2 if self._now is None else 1
            spare = min(self._allowed, FIRST_TRIALS + LATER_TRIALS) - self._done
            if name in self._measured or spare < needed:
                return name
            self._measure(name)

    def _measure(self, name: str) -> None:
        if self._now is None:
            self._now = self._distance(self._order)
        self._measured[name] = self._distance([*self._order, name])
        harm = self._measured[name] - self._now
        self.harm[name] = harm if math.isfinite(harm) else math.inf

    def _distance(self, names: list[str]) -> float:
        self.progress(STAGE, self._done, FIRST_TRIALS + LATER_TRIALS)
        self._done += 1
        stubs = [stub for name in names for stub in self.candidates[name]]
        own = remembered(
            [self._dense, names, stubs], lambda: [t.distance(stubs) for t in self._trials]
        )
        found = [distance for each in self.ranks.gather(own) for distance in each]
        return sum(found) / len(found)


def _for_trials(batches: list[Batch]) -> list[Batch]:
    if not batches:
        return []
    enough = math.ceil(FEWEST_SAMPLES / max(samples_in(batches[0]), 1))
    return spread(batches, min(max(len(batches) // 4, enough), MOST_BATCHES))


class _DropTrial:
    """One batch. Layers that finish before the first stub starts are replayed rather than run."""

    def __init__(self, blocks: Blocks, batch: Batch, logits: Logits) -> None:
        self.model, self.calls, self.batch = blocks.model, blocks.graph.calls, batch
        self.results: dict[str, Any] = {}
        with unfused(), running(self.model, batch) as seen:
            for name in blocks.layers:
                if len(self.calls.get(name, ())) == 1:
                    module = self.model.get_submodule(name)
                    module.register_forward_hook(partial(self._record, name))
        self.baseline = Baseline(seen, logits)
        if not self.baseline.values:
            raise PrunusError(
                "Blocks are ranked by the model's floating-point outputs, and it has none. "
                "Pass batches that are functions which return scores, or give names."
            )

    def distance(self, stubs: list[Replacement]) -> float:
        """Infinite if the model does not run with these."""
        start = min((self.calls[stub.module][0].start for stub in stubs), default=0)
        finished = [name for name in self.results if self.calls[name][0].stop <= start]
        # A replayed layer has no side effects, which a later one may need. Then run them all.
        for replayed in (finished, []) if finished else ([],):
            with suppress(PrunusError):
                with standing_in(self.model, stubs), running(self.model, self.batch) as seen:
                    for name in replayed:
                        module = self.model.get_submodule(name)
                        vars(module)["forward"] = _replaying(self.results[name])
                return float(self.baseline.distance(seen.output))
        return math.inf

    def _record(self, name: str, _: nn.Module, args: Any, result: Any) -> None:
        self.results[name] = _copy(result)


def _copy(result: Any) -> Any:
    return map_tensors(result, torch.clone)


def _replaying(result: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: _copy(result)
