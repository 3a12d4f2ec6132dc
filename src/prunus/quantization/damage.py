"""Estimate, in one backward pass, what each rounding does to the model's output.

Rounding errors are close to independent, so each adds its square times the squared gradient there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.comparing import upcast
from prunus.base.quantized import Scheme, round_activation
from prunus.base.rounding import activation_grid, divided, multiplied
from prunus.base.state import named_tensors
from prunus.calibration.data import Batch
from prunus.calibration.distances import Logits, compared
from prunus.calibration.gradients import NoGradient, backpropagate, on_all_ranks
from prunus.calibration.passes import Calibration
from prunus.calibration.sensitivity import GradientRecorder
from prunus.calibration.watching import Use
from prunus.cuts.plan.bits_cut import Precision

# What counts as a damage of 1.
DIVERGENCE = 0.01  # of a prediction, in nats
SQUARED_ERROR = 0.002  # of other outputs, as a share of their energy


@dataclass(frozen=True)
class Damage:
    """By the name of the weight."""

    weights: dict[str, float]
    activations: dict[str, float]

    @property
    def total(self) -> float:
        return sum(self.weights.values()) + sum(self.activations.values())


def measure_damage(calibration: Calibration, weights: Mapping[str, Precision]) -> Damage | None:
    """Of rounding to the nearest integers. None, with a note, if the model has no gradient."""
    ranks, tensors = calibration.ranks, named_tensors(calibration.model)
    schemes = {name: weight.scheme for name, weight in weights.items() if weight.scheme}
    factors = {name: weight.factors for name, weight in weights.items()}
    noise = {
        name: rounding_noise(divided(scheme.matrix(tensors[name]), factors[name]), scheme)
        for name, scheme in schemes.items()
    }
    probe = _Probe(weights, calibration.logits)

    def visit(name: str, gradient: Tensor) -> None:
        matrix = multiplied(schemes[name].matrix(upcast(gradient)), factors[name])
        groups = schemes[name].grouped(matrix)
        probe.add("weights", name, torch.linalg.vector_norm(groups, dim=-1).square() * noise[name])

    layers = calibration.consumers.layers
    try:
        with on_all_ranks(ranks):
            backpropagate(
                calibration.model,
                [probe.watched(batch) for batch in calibration.batches],
                schemes,
                visit,
                logits=calibration.logits,
                layers={n: layers[n] for n, s in schemes.items() if s.activations != "float"},
                recorder=probe,
                progress=calibration.progress,
            )
    except NoGradient as error:
        calibration.note(f"No layer could be measured as sensitive. {error}")
        return None
    totals = {key: float(total) for key, total in ranks.add_up(probe.totals).items()}
    unit = totals.pop(("unit", "")) or 1.0
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for (kind, name), total in totals.items():
        found[kind][name] = total / unit
    return Damage(found["weights"], found["activations"])


def rounding_noise(matrix: Tensor, scheme: Scheme) -> Tensor:
    """The variance of the rounding error in each group."""
    peaks = scheme.grouped(upcast(matrix)).abs().amax(-1)
    return (peaks / -scheme.limits[0]).square() / 12


class _Probe(GradientRecorder):
    """Listens to the gradient of each layer's own input."""

    def __init__(self, weights: Mapping[str, Precision], logits: Logits) -> None:
        super().__init__()
        self.weights, self.logits = weights, logits
        self.totals: dict[tuple[str, str], Tensor] = {}

    def add(self, kind: str, name: str, terms: Tensor) -> None:
        self.totals[kind, name] = terms.sum().cpu().double() + self.totals.get((kind, name), 0)

    def watched(self, batch: Batch) -> Batch:
        def call(model: nn.Module) -> Any:
            output = batch.call(model)
            for key, tensor in compared(output).items():
                if key in self.logits:  # the divergence is half of the sum
                    self.add("unit", "", torch.tensor(2 * DIVERGENCE * tensor[..., 0].numel()))
                elif not self.logits:
                    self.add("unit", "", SQUARED_ERROR * upcast(tensor).square())
            return output

        return replace(batch, call=call)

    def on_layer(self, use: Use, run: Callable[..., Tensor]) -> Tensor:
        # A tensor of its own, so that what other readers add to the gradient stays out.
        x = use.activation
        x = x.view_as(x) if x.requires_grad else x + self.anchor
        if x.requires_grad and x.numel():
            x.register_hook(partial(self._add_input, use.layer.name, x.detach()))
        return run(x)

    def _add_input(self, name: str, x: Tensor, gradient: Tensor) -> None:
        span, factors = self.weights[name].span, self.weights[name].factors
        scale, zero = activation_grid(span, x.device) if span else (None, None)
        x = upcast(x)
        rounded = round_activation(
            x, scale, zero, None if factors is None else factors.to(x.device)
        )
        self.add("activations", name, rounded.sub_(x).mul_(gradient).square_())
