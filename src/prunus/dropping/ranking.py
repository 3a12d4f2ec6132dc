"""Which blocks the model misses least, measured by running it without them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from prunus.blocks.finding import Blocks
from prunus.blocks.reference import unfused
from prunus.blocks.stubbing import Replacement, outermost
from prunus.calibration.data import Batch, Progress, real_positions, reporting_padding
from prunus.errors import PrunusError
from prunus.running import dry_run
from prunus.surgery.stub import Stub
from prunus.tracing.variants import outputs_of

# After the first round only this many of the cheapest candidates are measured again.
SHORTLIST = 6
# The rounds take turns among this many parts of the data.
PARTS = 4

Forward = Callable[..., Any]


def least_useful(
    blocks: Blocks,
    candidates: Mapping[str, list[Replacement]],
    count: int,
    batches: list[Batch],
    progress: Progress,
    allowed: Callable[[list[str]], bool],
) -> tuple[list[str], dict[str, float]]:
    """``count`` candidates in the order in which they go, and the last harm measured for each.

    Each round drops the one that adds least to the distance from the dense model's outputs.
    """
    parts = min(PARTS, count, len(batches))
    total, done = len(candidates) + SHORTLIST * (count - 1), 0
    harm = dict.fromkeys(candidates, 0.0)
    chosen: list[str] = []
    left, turn = list(candidates), 0
    while left and len(chosen) < count:
        shortlist = left[:SHORTLIST] if turn else left
        part, gone = batches[turn % parts :: parts], [s for n in chosen for s in candidates[n]]
        harm |= dict.fromkeys(shortlist, 0.0)
        for number, batch in enumerate(part):
            trial = _Trial(blocks, batch, gone)
            for index, name in enumerate(shortlist, 1):
                harm[name] += trial.harm(candidates[name]) / len(part)
                step = (number * len(shortlist) + index) // len(part)
                progress("Ranking blocks", min(done + step, total), total)
        done, turn = done + len(shortlist), turn + 1
        for name in sorted(shortlist, key=harm.__getitem__):
            left.remove(name)
            if math.isfinite(harm[name]) and allowed([*chosen, name]):
                chosen.append(name)
                break
        left.sort(key=harm.__getitem__)
    progress("Ranking blocks", total, total)
    return chosen, {name: value for name, value in harm.items() if math.isfinite(value)}


class _Trial:
    """One batch. Layers that finish before a candidate starts are replayed rather than run."""

    def __init__(self, blocks: Blocks, batch: Batch, gone: list[Replacement]) -> None:
        self.model, self.graph, self.batch, self.gone = blocks.model, blocks.graph, batch, gone
        self.masks: list[Tensor] = []
        self.results: dict[str, Any] = {}
        layers = [name for name in blocks.layers if len(self.graph.calls.get(name, ())) == 1]
        try:
            self.dense, self.are_logits = self._run([], {}, () if gone else layers)
        except Exception as error:
            raise batch.rejected(error) from error
        if not self.dense:
            raise PrunusError(
                "Blocks are ranked by the model's floating-point outputs, and it has none. "
                "Pass batches that are functions which return scores, or give names."
            )
        self.base = self._distance(self._run(gone, {}, layers)[0]) if gone else 0.0

    def harm(self, stubs: list[Replacement]) -> float:
        start = min(self.graph.calls[stub.module][0].start for stub in stubs)
        done = {n: r for n, r in self.results.items() if self.graph.calls[n][0].stop <= start}
        # A replayed layer has no side effects, which a later one may need. Then run them all.
        for replayed in (done, {}) if done else ({},):
            try:
                distance = self._distance(self._run([*self.gone, *stubs], replayed, ())[0])
            except Exception:
                continue
            return distance - self.base if math.isfinite(distance) else math.inf
        return math.inf

    def _run(
        self, stubs: list[Replacement], replayed: Mapping[str, Any], recorded: Sequence[str]
    ) -> tuple[list[Tensor], bool]:
        with dry_run(self.model), unfused(), reporting_padding(self.model, self._see_masks):
            for each in outermost(stubs):
                module = self.model.get_submodule(each.module)
                vars(module)["forward"] = Stub(module, each.results, each.single).forward
            for name, result in replayed.items():
                vars(self.model.get_submodule(name))["forward"] = _replaying(result)
            for name in recorded:
                self.model.get_submodule(name).register_forward_hook(self._recorder(name))
            result = self.batch.call(self.model)
        logits = result.get("logits") if isinstance(result, Mapping) else None
        if isinstance(logits, Tensor) and logits.shape[-1] > 1:
            return [logits], True
        return [tensor for tensor in outputs_of(result) if tensor.is_floating_point()], False

    def _see_masks(self, masks: list[Tensor]) -> None:
        self.masks = masks

    def _recorder(self, name: str) -> Callable[..., None]:
        def record(_: nn.Module, args: Any, result: Any) -> None:
            self.results[name] = _copy(result)

        return record

    def _distance(self, outputs: list[Tensor]) -> float:
        """KL divergence for logits, and relative squared error for other outputs."""
        total = 0.0
        for pair in zip(outputs, self.dense, strict=True):
            if pair[0].shape != pair[1].shape:  # a detector found other boxes
                total += 1.0
                continue
            real = real_positions(self.masks, tuple(pair[1].shape[:-1]))
            got, want = (t.reshape(-1, *t.shape[-1:]) for t in pair)
            if real is not None and not real.all():
                got, want = got[real], want[real]
            total += _divergence(got, want) if self.are_logits else _relative_error(got, want)
        return total


def _divergence(got: Tensor, want: Tensor) -> float:
    total = 0.0
    for ours, theirs in zip(got.split(256), want.split(256), strict=True):
        ours, theirs = (t.float().log_softmax(-1).clamp(min=-1e4) for t in (ours, theirs))
        total += float((theirs.exp() * (theirs - ours)).sum())
    return total / max(len(want), 1)


def _relative_error(got: Tensor, want: Tensor) -> float:
    got, want = got.float(), want.float()
    return float((got - want).square().sum() / want.square().sum().clamp(min=1e-30))


def _copy(result: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, result)


def _replaying(result: Any) -> Forward:
    return lambda *args, **kwargs: _copy(result)
