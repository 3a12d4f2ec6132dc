"""A first guess at every block's harm, from one backward pass."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.comparing import upcast
from prunus.base.nested import leaves, map_leaves
from prunus.base.running import unfused
from prunus.calibration.data import Batch
from prunus.calibration.distances import Logits
from prunus.calibration.gradients import NoGradient, backpropagate
from prunus.calibration.sensitivity import GradientRecorder
from prunus.cuts.blocks.finding import Blocks
from prunus.cuts.blocks.stubbing import Replacement
from prunus.surgery.stub import Stub


def estimate_harm(
    blocks: Blocks,
    candidates: Mapping[str, list[Replacement]],
    batches: list[Batch],
    logits: Logits,
) -> dict[str, float]:
    """To second order, and on a scale of its own. Without gradients, by how much each adds."""
    recorder = GradientRecorder()
    gauges = {}
    with unfused(), ExitStack() as stack:
        for name, stubs in candidates.items():
            last = max(stubs, key=lambda stub: blocks.graph.calls[stub.module][0].stop)
            module = blocks.model.get_submodule(last.module)
            gauge = gauges[name] = _Gauge(Stub(module, last.results, last.single), recorder.anchor)
            stack.enter_context(module.register_forward_pre_hook(gauge.enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(gauge.leave))
        with suppress(NoGradient):
            backpropagate(blocks.model, batches, logits=logits, recorder=recorder)
            return {name: gauge.effect for name, gauge in gauges.items()}
    return {name: gauge.share for name, gauge in gauges.items()}


class _Gauge:
    """Compares what a module gives with what its stub would."""

    def __init__(self, stub: Stub, anchor: Tensor) -> None:
        self.stub, self.anchor = stub, anchor
        self.effect = self.share = 0.0
        self._without: list[Tensor] = []
        self._energy = 1.0  # of the module's input

    @torch.no_grad()
    def enter(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        given = [each for each in leaves((args, kwargs), Tensor) if each.is_floating_point()]
        self._energy = _mean_square(given[0]) if given else 1.0
        self._without = [each.clone() for each in leaves(self.stub(*args, **kwargs), Tensor)]

    def leave(self, _: nn.Module, args: Any, result: Any) -> Any:
        outputs, without = leaves(result, Tensor), self._without
        self._without = []
        if not outputs or not without or outputs[0].shape != without[0].shape:
            return result
        change = upcast(outputs[0]) - upcast(without[0])
        self.share += _mean_square(change) / (self._energy or 1)
        anchored = outputs[0] + self.anchor
        if anchored.requires_grad:
            anchored.register_hook(partial(self._add, change))
        return map_leaves(result, Tensor, lambda each: anchored if each is outputs[0] else each)

    def _add(self, change: Tensor, gradient: Tensor) -> None:
        """Each token counts by itself, and each picture as a whole."""
        products = change * upcast(gradient)
        sums = products.flatten(1).sum(1) if products.dim() > 3 else products.sum(-1)
        self.effect += float(sums.square().sum())


def _mean_square(tensor: Tensor) -> float:
    return float(upcast(tensor).square().mean())
