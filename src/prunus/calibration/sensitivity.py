"""What a backward pass tells of the layers: which outputs and positions the model depends on."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from prunus.base.comparing import upcast
from prunus.calibration.layers import Layer
from prunus.calibration.watching import Use, View

PROBES = 4  # for each batch whose gradients are kept

ByBatch = tuple[int, View]


@dataclass
class Sensitivity:
    # For each part of each layer, the squared gradient of each output, summed over all positions.
    outputs: dict[tuple[View, int], Tensor] = field(default_factory=dict)
    # The size of the gradient at each token, by the layer's name and the batch's number.
    positions: dict[str, dict[int, Tensor]] = field(default_factory=dict)
    # For a few batches the gradients themselves, as (*positions, outputs), one for each probe.
    gradients: dict[ByBatch, list[Tensor]] = field(default_factory=dict)
    holds_out: bool = False  # whether there are enough other batches to fit without those

    def sizes(self, batch: int, layer: str) -> Tensor | None:
        """A batch that was not measured gets the mean at each place, such as a class token's."""
        measured = self.positions.get(layer, {})
        if batch in measured:
            return measured[batch]
        if len({sizes.shape[1:] for sizes in measured.values()}) != 1:
            return None
        return torch.cat(list(measured.values())).mean(0, keepdim=True)

    def update(self, other: Sensitivity) -> None:
        self.outputs |= other.outputs
        self.positions |= other.positions
        self.gradients |= other.gradients
        self.holds_out = other.holds_out


class GradientRecorder:
    """Listens at the layers' outputs. It keeps ``room`` bytes of the gradients of some batches."""

    def __init__(self, kept: frozenset[int] = frozenset(), room: int = 0) -> None:
        self.found, self.kept, self.room = Sensitivity(), kept, room
        self._share = room / max(len(kept), 1)
        self._batch = self._probe = self._bytes = 0
        with torch.inference_mode(False):
            self.anchor = torch.zeros((), device="cpu", requires_grad=True)

    def start(self, batch: int) -> None:
        self._batch, self._probe, self._bytes = batch, 0, 0

    def next_probe(self) -> int | None:
        """After a backward pass: the number of another probe, if this batch has room for one."""
        self._probe += 1
        fits = 0 < self._bytes * (1 + 1 / self._probe) <= self._share
        return self._probe if fits and self._probe < PROBES else None

    def on_layer(self, use: Use, run: Callable[[], Tensor]) -> Tensor:
        # Added to each output, so that autograd must reach them all and needs no weight's gradient.
        output = run() + self.anchor
        if output.requires_grad:
            output.register_hook(partial(self._add, use.layer, use.view, use.ends))
        return output

    def _add(self, layer: Layer, view: View, ends: Tensor | None, gradient: Tensor) -> None:
        parts, shape = layer.outputs(upcast(gradient), ends)
        for part, rows in enumerate(parts if self._probe == 0 else ()):
            total = rows[None].square().sum(tuple(range(len(shape) + 1))).flatten()
            self.found.outputs[view, part] = total + self.found.outputs.get((view, part), 0)
        if not layer.is_single or not shape or not math.prod(shape):
            return
        rows, key = parts[0].flatten(len(shape)), (self._batch, view)
        if self._probe == 0 and not layer.window:
            self.found.positions.setdefault(view.name, {})[self._batch] = rows.norm(dim=-1).cpu()
        if self._batch in self.kept:
            self._keep(key, rows)

    def _keep(self, key: ByBatch, rows: Tensor) -> None:
        size = rows.numel() * torch.bfloat16.itemsize
        if size <= self.room:
            self.room -= size
            self._bytes += size
            self.found.gradients.setdefault(key, []).append(
                rows.to("cpu", torch.bfloat16, copy=True, memory_format=torch.contiguous_format)
            )
