"""Which blocks the model misses least, measured by running it without them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.nested import map_tensors
from prunus.base.ranks import Ranks
from prunus.base.running import dry_run
from prunus.calibration.data import Batch, Progress, reporting_padding
from prunus.calibration.distances import Logits, compared, divergence, logits_of, relative_error
from prunus.cuts.blocks.finding import Blocks
from prunus.cuts.blocks.reference import unfused
from prunus.cuts.blocks.stubbing import Replacement, outermost
from prunus.surgery.stub import Stub

# After the first round only this many of the cheapest candidates are measured again.
SHORTLIST = 6
# The rounds take turns among this many parts of the data.
PARTS = 4

Forward = Callable[..., Any]
Outputs = dict[object, Tensor]


def least_useful(
    blocks: Blocks,
    candidates: Mapping[str, list[Replacement]],
    count: int,
    batches: list[Batch],
    ranks: Ranks,
    progress: Progress,
    allowed: Callable[[list[str]], bool],
) -> tuple[list[str], dict[str, float]]:
    """``count`` candidates in the order in which they go, and the last harm measured for each.

    Each round drops the one that adds least to the distance from the dense model's outputs.
    ``batches`` are this rank's, and all ranks reach the same choice.
    """
    parts = max(1, min(PARTS, count, len(batches)))
    total, done = len(candidates) + SHORTLIST * (count - 1), 0
    logits = logits_of(blocks.model, batches, ranks)
    harm = dict.fromkeys(candidates, 0.0)
    chosen: list[str] = []
    left, turn = list(candidates), 0
    while left and len(chosen) < count:
        shortlist = left[:SHORTLIST] if turn else left
        part, gone = batches[turn % parts :: parts], [s for n in chosen for s in candidates[n]]
        sums = dict.fromkeys(shortlist, 0.0)
        for number, batch in enumerate(part):
            trial = _DropTrial(blocks, batch, gone, logits)
            for index, name in enumerate(shortlist, 1):
                sums[name] += trial.harm(candidates[name])
                step = (number * len(shortlist) + index) // len(part)
                progress("Ranking blocks", min(done + step, total), total)
        found, sizes = ranks.gather(sums), ranks.gather(len(part))
        harm |= {name: sum(each[name] for each in found) / sum(sizes) for name in shortlist}
        done, turn = done + len(shortlist), turn + 1
        for name in sorted(shortlist, key=harm.__getitem__):
            left.remove(name)
            if math.isfinite(harm[name]) and allowed([*chosen, name]):
                chosen.append(name)
                break
        left.sort(key=harm.__getitem__)
    progress("Ranking blocks", total, total)
    return chosen, {name: value for name, value in harm.items() if math.isfinite(value)}


class _DropTrial:
    """One batch. Layers that finish before a candidate starts are replayed rather than run."""

    def __init__(
        self, blocks: Blocks, batch: Batch, gone: list[Replacement], logits: Logits
    ) -> None:
        self.logits = logits
        self.model, self.graph, self.batch, self.gone = blocks.model, blocks.graph, batch, gone
        self.masks: list[Tensor] = []
        self.results: dict[str, Any] = {}
        layers = [name for name in blocks.layers if len(self.graph.calls.get(name, ())) == 1]
        try:
            self.dense = self._run([], {}, () if gone else layers)
        except Exception as error:
            raise batch.rejected(error) from error
        if not self.dense:
            raise PrunusError(
                "Blocks are ranked by the model's floating-point outputs, and it has none. "
                "Pass batches that are functions which return scores, or give names."
            )
        self.base = self._distance(self._run(gone, {}, layers)) if gone else 0.0

    def harm(self, stubs: list[Replacement]) -> float:
        start = min(self.graph.calls[stub.module][0].start for stub in stubs)
        done = {n: r for n, r in self.results.items() if self.graph.calls[n][0].stop <= start}
        # A replayed layer has no side effects, which a later one may need. Then run them all.
        for replayed in (done, {}) if done else ({},):
            try:
                distance = self._distance(self._run([*self.gone, *stubs], replayed, ()))
            except Exception:
                continue
            return distance - self.base if math.isfinite(distance) else math.inf
        return math.inf

    def _run(
        self, stubs: list[Replacement], replayed: Mapping[str, Any], recorded: Sequence[str]
    ) -> Outputs:
        with dry_run(self.model), unfused(), reporting_padding(self.model, self._see_masks):
            for each in outermost(stubs):
                module = self.model.get_submodule(each.module)
                vars(module)["forward"] = Stub(module, each.results, each.single).forward
            for name, result in replayed.items():
                vars(self.model.get_submodule(name))["forward"] = _replaying(result)
            for name in recorded:
                self.model.get_submodule(name).register_forward_hook(self._recorder(name))
            return compared(self.batch.call(self.model))

    def _see_masks(self, masks: list[Tensor]) -> None:
        self.masks = masks

    def _recorder(self, name: str) -> Callable[..., None]:
        def record(_: nn.Module, args: Any, result: Any) -> None:
            self.results[name] = _copy(result)

        return record

    def _distance(self, outputs: Outputs) -> float:
        total = 0.0
        for key, want in self.dense.items():
            measure = divergence if key in self.logits else relative_error
            got = outputs[key]  # in another shape if a detector found other boxes
            total += float(measure(got, want, self.masks)) if got.shape == want.shape else 1.0
        return total


def _copy(result: Any) -> Any:
    return map_tensors(result, torch.clone)


def _replaying(result: Any) -> Forward:
    return lambda *args, **kwargs: _copy(result)
