"""Measure what a planned cut really does, and whose doing that is.

The scores estimate each layer's damage alone and to second order, which a deep cut outgrows. So the
whole cut is tried on unseen batches. The gradient of its distance from the dense model, along each
layer's change, then gives every layer's part in one backward pass.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from prunus.base.comparing import upcast
from prunus.base.out_of_memory import note_if_out_of_memory
from prunus.base.widening import Widening
from prunus.calibration.baseline import Baseline, run
from prunus.calibration.data import Batch
from prunus.calibration.layers import Layer
from prunus.calibration.passes import Calibration
from prunus.calibration.refit import refit
from prunus.calibration.watching import LayerWatcher, Use, WeightOverlay, opened

STAGE = "Trying the cut"
DOUBT = 0.6  # how far off an estimate is expected to be, as a share of itself
LARGEST_FACTOR = 4.0


@dataclass(frozen=True)
class Outcome:
    distance: float  # from the dense model
    factors: dict[str, float]  # for each group, its damage over its estimate. About 1 on average.


def try_cut(
    calibration: Calibration, keep: dict[str, list[int]], estimates: Mapping[str, float]
) -> Outcome:
    """``estimates`` are of the damage that each group in ``keep`` does. The model is untouched."""
    groups = [calibration.findings.structure.by_name[name] for name in keep]
    consumers = calibration.consumers
    batches = calibration.enough(consumers.of(groups))
    count = sum(calibration.ranks.gather(len(batches)))
    unseen = calibration.some(batches, count // 4)
    numbers = {batch.number for batch in unseen}
    fitted = [batch for batch in batches if batch.number not in numbers or count == 1]
    values = refit(calibration.on(fitted), keep, {})

    parts = _Parts(calibration, consumers.of(groups), values)
    for done, batch in enumerate(unseen):
        calibration.progress(STAGE, done, len(unseen))
        parts.add(batch)
    calibration.progress(STAGE, len(unseen), len(unseen))
    distances = [each for own in calibration.ranks.gather(parts.distances) for each in own]

    expected: dict[str, float] = defaultdict(float)
    for group in groups:
        layers = consumers.of([group])
        for name in layers:
            expected[name] += estimates[group.name] / len(layers)
    by_layer = _factors(calibration.ranks.add_up(parts.sums), expected)
    factors = {}
    for group in groups:
        own = [by_layer[name] for name in consumers.of([group]) if name in by_layer]
        factors[group.name] = sum(own) / len(own) if own else 1.0
    return Outcome(sum(distances) / len(distances), factors)


def _factors(sums: Mapping[str, Tensor], expected: Mapping[str, float]) -> dict[str, float]:
    """Each is believed as far as its measurement is more certain than its estimate."""
    names = [name for name in sums if expected[name] > 0 and sums[name].isfinite().all()]
    measured = sum(float(sums[name][0]) for name in names)
    if not measured > 0:
        return {}
    scale, factors = measured / sum(expected[name] for name in names), {}
    for name in names:
        total, squares, count = sums[name].tolist()
        usual = scale * expected[name]
        variance = max(squares - total**2 / count, 0) * count / max(count - 1, 1) / usual**2
        trust = DOUBT**2 / (DOUBT**2 + variance) if count > 1 else 0.5
        factor = 1 + trust * (total / usual - 1)
        factors[name] = min(max(factor, 1 / LARGEST_FACTOR), LARGEST_FACTOR)
    return factors


class _Parts:
    """For each layer: the sum over the samples of its part, the sum of squares, and their count."""

    def __init__(
        self, calibration: Calibration, layers: Mapping[str, Layer], values: dict[str, Tensor]
    ) -> None:
        self.calibration, self.layers, self.values = calibration, layers, values
        self.distances: list[float] = []
        self.sums: dict[str, Tensor] = {}
        with torch.inference_mode(False):
            self.anchor = torch.zeros((), device="cpu", requires_grad=True)

    def add(self, batch: Batch) -> None:
        model, guard = self.calibration.model, Widening()
        baseline = Baseline(run(model, batch), self.calibration.logits)
        with opened(model, guard) as weights:
            weights.values = self.values
            watcher = LayerWatcher(weights, self.layers, partial(self._on_layer, weights))
            has_gradients = not any(tensor.is_inference() for tensor in weights.tensors.values())
            with torch.set_grad_enabled(has_gradients):
                with guard, watcher:
                    output = batch.call(model)
                distance = baseline.distance(output)
            self.distances.append(float(distance.detach()))
            # Without gradients the estimates stand, and only their scale is measured.
            try:
                torch.autograd.grad(distance, [self.anchor])
            except RuntimeError as error:
                note_if_out_of_memory(error)

    def _on_layer(self, weights: WeightOverlay, use: Use, run: Callable[[], Tensor]) -> Tensor:
        weights.values = {}
        with torch.no_grad():
            dense = run()
        weights.values = self.values
        output = run() + self.anchor
        if output.requires_grad:
            change = upcast(output) - upcast(dense)
            self._add_intercept(weights, use, change)
            output.register_hook(partial(self._add, use.layer.name, change))
        return output

    def _add_intercept(self, weights: WeightOverlay, use: Use, change: Tensor) -> None:
        """One that comes after the layer, such as BatchNorm's mean, is a part of its change."""
        layer = use.layer
        if layer.intercept and not layer.node.bias:
            name, sign = layer.intercept
            shift = sign * (weights.current(name) - weights.tensors[name].detach())
            layer.output_dims.arrange(change).add_(shift)

    def _add(self, name: str, change: Tensor, gradient: Tensor) -> None:
        products = torch.atleast_1d(change * upcast(gradient))
        parts = products.unsqueeze(-1).flatten(1).sum(1).cpu().double()
        found = torch.stack([parts.sum(), parts.square().sum(), parts.new_tensor(len(parts))])
        self.sums[name] = found + self.sums.get(name, 0)
