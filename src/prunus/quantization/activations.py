"""One pass over the data, which notes how large each layer's inputs are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from prunus.base.comparing import upcast
from prunus.base.errors import PrunusError
from prunus.base.rounding import Span
from prunus.base.widening import Widening
from prunus.calibration.data import real_positions, reporting_padding
from prunus.calibration.passes import Calibration
from prunus.calibration.watching import LayerWatcher, Use, opened

STAGE = "Measuring activations"
COVERED = 0.95  # the share of the samples that a static range holds whole


@dataclass(frozen=True)
class Sizes:
    """By the name of a layer's weight."""

    energies: dict[str, Tensor]  # of each input channel, up to a common factor
    peaks: dict[str, Tensor]  # of each input channel
    spans: dict[str, Span]  # for convolutions, unless their input is always 0


def measure_sizes(calibration: Calibration, names: Collection[str]) -> Sizes:
    model, batches, ranks = calibration.model, calibration.batches, calibration.ranks
    layers = {name: each for name, each in calibration.consumers.layers.items() if name in names}
    meter, guard = _RangeMeter(), Widening()
    with opened(model, guard) as weights, reporting_padding(model, meter.masks.extend):
        for done, batch in enumerate(batches if layers else ()):
            calibration.progress(STAGE, done, len(batches))
            meter.masks.clear()
            with guard, LayerWatcher(weights, layers, meter.on_layer):
                batch.run(model)
    calibration.progress(STAGE, len(batches), len(batches))
    peaks = {name: rows.amax(0) for name, rows in _joined(ranks.gather(meter.peaks)).items()}
    for name, peak in peaks.items():
        if not peak.isfinite().all():
            raise PrunusError(
                f"The data gives NaN or infinite activations at {name}. Nothing was changed. "
                "Check the data, or calibrate in a wider dtype."
            )
    spans = {name: _span(rows) for name, rows in _joined(ranks.gather(meter.extremes)).items()}
    spans = {name: span for name, span in spans.items() if span[1] - span[0] > 1e-30}
    return Sizes(ranks.add_up(meter.energies), peaks, spans)


class _RangeMeter:
    def __init__(self) -> None:
        self.masks: list[Tensor] = []
        self.energies: dict[str, Tensor] = {}
        self.peaks: dict[str, list[Tensor]] = defaultdict(list)
        self.extremes: dict[str, list[Tensor]] = defaultdict(list)  # (samples, low and high)

    def on_layer(self, use: Use, run: Callable[[], Tensor]) -> Tensor:
        dims = use.layer.input_dims.features
        if use.fits() and use.activation.numel() and len(dims) == 1:
            self._add(use.layer.name, upcast(use.activation), dims[0], bool(use.layer.window))
        return run()

    def _add(self, name: str, x: Tensor, dim: int, is_image: bool) -> None:
        if is_image:
            x = x.reshape(-1, x.shape[dim], x.shape[dim:][1:].numel())
            low, high = x.amin(-1), x.amax(-1)
            self.extremes[name].append(torch.stack([low.amin(1), high.amax(1)], 1).cpu())
            peak = torch.maximum(-low, high).amax(0)
            energy = torch.linalg.vector_norm(x, dim=-1).square().sum(0)
        else:
            x = x.movedim(dim, -1)
            real = real_positions(self.masks, tuple(x.shape[:-1]))
            rows = x.reshape(-1, x.shape[-1])
            rows = rows[real.to(x.device)] if real is not None and real.any() else rows
            peak = rows.abs().amax(0)
            # Each token counts alike, since it is rounded on a scale of its own.
            energy = F.normalize(rows, dim=1).square().sum(0)
        if name not in self.energies or self.energies[name].shape == energy.shape:
            self.energies[name] = energy + self.energies.get(name, 0)
            self.peaks[name].append(peak[None].cpu())


def _joined(ranks: list[dict[str, list[Tensor]]]) -> dict[str, Tensor]:
    names = dict.fromkeys(name for own in ranks for name in own)
    return {name: torch.cat([x for own in ranks for x in own.get(name, ())]) for name in names}


def _span(extremes: Tensor) -> Span:
    low = extremes[:, 0].quantile(1 - COVERED, interpolation="lower")
    high = extremes[:, 1].quantile(COVERED, interpolation="higher")
    return min(float(low), 0), max(float(high), 0)
