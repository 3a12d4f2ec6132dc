"""One pass over the data that stops at each layer, with the statistics of its inputs.

All batches pause before a layer. A visitor may then give that layer a new weight, with which they
all go on. So each layer sees what the changed layers before it produce, only one layer's statistics
exist at a time, and the model itself is never changed.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunus.base.ranks import ALONE, Ranks
from prunus.base.running import Watcher
from prunus.calibration.data import Batch, Progress, real_positions, reporting_padding, silent
from prunus.calibration.layers import Layer
from prunus.calibration.sensitivity import Sensitivity
from prunus.calibration.statistics import Statistics, wide
from prunus.calibration.threads import Fields, Lane
from prunus.calibration.watching import View, Weights, opened

CHUNK = 1 << 23  # elements of the rows that are gathered at a time
# Neighbouring patches of an image say much the same, so a convolution sees a sample of them.
MIN_PATCHES, PATCHES_PER_COLUMN = 16384, 12
EVEN = 0.1  # the share of the statistics in which all tokens count alike


@dataclass(frozen=True)
class Visit:
    """One matrix of a layer. Its output is ``weight @ x`` for rows ``x`` with these statistics."""

    layer: Layer
    view: View
    part: int
    weight: Tensor  # (outputs, inputs), in fp32 or better; not to be written into
    statistics: Statistics
    held_out: Sequence[Lane] = ()  # the batches whose gradients at this layer were kept


@dataclass(frozen=True)
class Update:
    weight: Tensor
    shift: Tensor | None = None  # to add to the output; needs ``layer.intercept``


Visitor = Callable[[Visit], Update | None]


def lockstep(
    model: nn.Module,
    batches: Sequence[Batch],
    layers: Mapping[str, Layer],
    visit: Visitor,
    *,
    full: bool = True,
    sensitivity: Sensitivity | None = None,
    widest: float = math.inf,
    ranks: Ranks = ALONE,
    stage: str = "Calibrating",
    progress: Progress = silent,
) -> dict[str, Tensor]:
    """Visit ``layers`` in order, and return the new values of the model's tensors by name.

    The statistics hold only their diagonal with ``full=False``, or for more than ``widest`` inputs.
    A layer that runs several times is visited at its first call, and one that the data never
    reaches is not visited. Tokens count by their ``sensitivity``. The batches that it holds out
    stay out of the statistics.
    """
    known = sensitivity or Sensitivity()
    with Convoy.of(model, batches, layers, ranks) as convoy:
        while view := convoy.next():
            layer = layers[view.name]
            progress(stage, convoy.order[view.name], len(layers))
            here = [lane for lane in convoy.lanes if lane.is_at(view)]
            spare = [lane for lane in here if (lane.batch.number, view) in known.gradients]
            used = [lane for lane in here if not (known.holds_out and lane in spare)]
            for part in range(len(layer.parts(view.of(convoy.weights.current(view.name))))):
                weight = convoy.matrix(layer, view, part)
                statistics = Statistics(layer.width, weight, full and layer.width <= widest)
                for lane in used:
                    sizes = known.positions.get((lane.batch.number, view))
                    _measure(lane, part, len(convoy.lanes), sizes, statistics)
                convoy.finish(statistics, layer)
                at = Visit(layer, view, part, weight, statistics, spare)
                if statistics.count and (update := visit(at)):
                    convoy.store(layer, view, part, update)
            convoy.release(view)
    if layers:
        progress(stage, len(layers), len(layers))
    return convoy.weights.values


class Convoy:
    """All the batches' calls of one model."""

    def __init__(
        self, model: nn.Module, weights: Weights, layers: Mapping[str, Layer], ranks: Ranks
    ) -> None:
        self.weights, self.layers, self.ranks = weights, layers, ranks
        self.order = {name: index for index, name in enumerate(layers)}
        self.lanes: list[Lane] = []
        self.done: set[View] = set()
        self._fields = Fields(model)

    @staticmethod
    @contextmanager
    def of(
        model: nn.Module,
        batches: Sequence[Batch],
        layers: Mapping[str, Layer],
        ranks: Ranks,
    ) -> Iterator[Convoy]:
        guard = Watcher()
        with opened(model, guard) as weights, reporting_padding(model, _note), ExitStack() as stack:
            convoy = Convoy(model, weights, layers, ranks)
            for batch in batches if layers else ():
                convoy.lanes.append(Lane(model, batch, weights, layers, convoy.done, guard))
                stack.callback(convoy.lanes[-1].cancel)
            convoy._advance(convoy.lanes)
            yield convoy

    def next(self) -> View | None:
        """The earliest layer at which any batch waits. The others wait for it to catch up."""
        mine = {lane.at.view for lane in self.lanes if lane.at}
        waiting = set[View]().union(*self.ranks.gather(mine)) - self.done
        return min(waiting, key=lambda view: (self.order[view.name], view), default=None)

    def release(self, view: View) -> None:
        self.done.add(view)
        # After the last layer, the rest of the model need not run.
        if self.order[view.name] < len(self.layers) - 1 or self.layers[view.name].uses > 1:
            self._advance([lane for lane in self.lanes if lane.is_at(view)])

    def _advance(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            with self._fields.of(lane, search=lane is lanes[0]):
                lane.advance()

    def finish(self, statistics: Statistics, layer: Layer) -> None:
        statistics.merge(self.ranks)
        statistics.require_finite(layer.name)

    def matrix(self, layer: Layer, view: View, part: int) -> Tensor:
        weight = view.of(self.weights.current(view.name))
        return wide(layer.parts(weight)[part]).reshape(-1, layer.width)

    def store(self, layer: Layer, view: View, part: int, update: Update) -> None:
        target = layer.parts(view.of(self.weights.writable(view.name)))[part]
        target.copy_(update.weight.reshape(target.shape))
        if update.shift is not None and layer.intercept:
            name, sign = layer.intercept
            self.weights.writable(name).chunk(layer.groups)[part].add_(update.shift, alpha=sign)


def _note(masks: list[Tensor]) -> None:
    if isinstance(lane := threading.current_thread(), Lane):
        lane.masks = masks


def _measure(lane: Lane, part: int, lanes: int, sizes: Tensor | None, into: Statistics) -> None:
    """Add the inputs of one part of a layer, without padding. ``sizes`` are of their gradients."""
    x, shape = lane.inputs(part)
    for index in sample(lane, shape, lanes):
        weights = None
        # Not by the squared gradient, as in the loss: a few tokens would be all that is fitted.
        if sizes is not None and sizes.shape == shape and (own := sizes.flatten()[index]).any():
            weights = EVEN + (1 - EVEN) * own / own.mean()
        into.add(gather(x, shape, index), weights)


def sample(lane: Lane, shape: tuple[int, ...], lanes: int) -> Sequence[Tensor]:
    """The flat positions that count in the statistics, in chunks."""
    assert lane.at
    layer, real = lane.at.layer, real_positions(lane.masks, shape)
    index = torch.arange(math.prod(shape), device="cpu")
    if real is not None and lane.at.ends is None:
        index = index[real.cpu()]
    quota = -(-max(MIN_PATCHES, PATCHES_PER_COLUMN * layer.width) // lanes)
    if layer.window and len(index) > quota:
        generator = torch.Generator().manual_seed(lane.batch.number)
        shuffled = torch.randperm(len(index), generator=generator, device="cpu")
        index = index[shuffled[:quota].sort()[0]]
    return index.split(max(1, CHUNK // layer.width)) if len(index) else []


def gather(x: Tensor, shape: tuple[int, ...], index: Tensor) -> Tensor:
    index = index.to(x.device)
    at = tuple(index // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))
    return x[at].reshape(len(index), -1)
