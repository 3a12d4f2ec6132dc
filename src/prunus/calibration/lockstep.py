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

from prunus.calibration.data import Batch, Progress, real_positions, reporting_padding, silent
from prunus.calibration.lanes import Lane
from prunus.calibration.layers import Layer
from prunus.calibration.statistics import Statistics, wide
from prunus.calibration.watching import View, Weights, opened
from prunus.errors import PrunusError
from prunus.running import Watcher

CHUNK = 1 << 23  # elements of the rows that are gathered at a time
# Neighbouring patches of an image say much the same, so a convolution sees a sample of them.
MIN_PATCHES, PATCHES_PER_COLUMN = 16384, 12


@dataclass(frozen=True)
class Visit:
    """One matrix of a layer. Its output is ``weight @ x`` for rows ``x`` with these statistics."""

    layer: Layer
    view: View
    part: int
    weight: Tensor  # (outputs, inputs), in fp32 or better; not to be written into
    statistics: Statistics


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
    stage: str = "Calibrating",
    progress: Progress = silent,
) -> dict[str, Tensor]:
    """Visit ``layers`` in order, and return the new values of the model's tensors by name.

    With ``full=False`` the statistics hold only their diagonal. A layer that runs several times
    is visited at its first call, and one that the data never reaches is not visited.
    """
    order = {name: index for index, name in enumerate(layers)}
    progress(stage, 0, len(layers))
    with Convoy.of(model, batches, layers) as convoy:
        while waiting := convoy.waiting():
            view = min(waiting, key=lambda view: (order[view.name], view))
            layer = layers[view.name]
            _visit_parts(convoy, layer, view, visit, full)
            progress(stage, order[view.name], len(layers))
            if order[view.name] == len(layers) - 1 and layer.is_single and len(waiting) == 1:
                break
            convoy.release(view)
    progress(stage, len(layers), len(layers))
    return convoy.weights.values


def _visit_parts(convoy: Convoy, layer: Layer, view: View, visit: Visitor, full: bool) -> None:
    weights = convoy.weights
    for part, matrix in enumerate(layer.parts(view.of(weights.current(view.name)))):
        statistics = Statistics(layer.width, matrix, full)
        for rows in convoy.rows(view, part):
            statistics.add(rows)
        if not statistics.is_finite():
            raise PrunusError(
                f"The data gives NaN or infinite activations at {layer.name}. Nothing was changed. "
                "Check the data, or calibrate in a wider dtype."
            )
        weight = wide(matrix).reshape(-1, layer.width)
        if statistics.count and (update := visit(Visit(layer, view, part, weight, statistics))):
            _store(weights, layer, view, part, update)


def _store(weights: Weights, layer: Layer, view: View, part: int, update: Update) -> None:
    target = layer.parts(view.of(weights.writable(view.name)))[part]
    target.copy_(update.weight.reshape(target.shape))
    if update.shift is not None and layer.intercept:
        name, sign = layer.intercept
        weights.writable(name).chunk(layer.groups)[part].add_(update.shift, alpha=sign)


class Convoy:
    """All the batches' calls of one model."""

    def __init__(self, weights: Weights, lanes: list[Lane], done: set[View]) -> None:
        self.weights, self.lanes, self.done = weights, lanes, done

    @staticmethod
    @contextmanager
    def of(
        model: nn.Module, batches: Sequence[Batch], layers: Mapping[str, Layer]
    ) -> Iterator[Convoy]:
        guard, done = Watcher(), set[View]()
        with opened(model, guard) as weights, reporting_padding(model, _note), ExitStack() as stack:
            lanes = [Lane(model, b, weights, layers, done, guard) for b in batches]
            for lane in lanes if layers else ():
                stack.callback(lane.cancel)
                lane.advance()
            yield Convoy(weights, lanes, done)

    def waiting(self) -> set[View]:
        return {lane.at.view for lane in self.lanes if lane.at}

    def release(self, view: View) -> None:
        self.done.add(view)
        for lane in self.lanes:
            if lane.at and lane.at.view == view:
                lane.advance()

    def rows(self, view: View, part: int) -> Iterator[Tensor]:
        """The inputs of one part of a layer, without padding."""
        for lane in self.lanes:
            if lane.at and lane.at.view == view:
                yield from _rows(lane, part, len(self.lanes))


def _note(masks: list[Tensor]) -> None:
    if isinstance(lane := threading.current_thread(), Lane):
        lane.masks = masks


def _rows(lane: Lane, part: int, lanes: int) -> Iterator[Tensor]:
    assert lane.at
    layer = lane.at.layer
    parts, shape = layer.inputs(lane.at.activation, lane.at.ends)
    x, real = parts[part], real_positions(lane.masks, shape)
    if not shape:
        x, shape = x[None], (1,)
    shape = tuple(x.shape[: len(shape)])
    index = torch.arange(math.prod(shape), device="cpu")
    index = index if real is None else index[real.cpu()]
    quota = -(-max(MIN_PATCHES, PATCHES_PER_COLUMN * layer.width) // lanes)
    if layer.window and len(index) > quota:
        generator = torch.Generator().manual_seed(lane.batch.number)
        index = index[
            torch.randperm(len(index), generator=generator, device="cpu")[:quota].sort()[0]
        ]
    for chunk in index.to(x.device).split(max(1, CHUNK // layer.width)):
        yield x[_unravel(chunk, shape)].reshape(-1, layer.width)


def _unravel(index: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    return tuple(index // math.prod(shape[d + 1 :]) % size for d, size in enumerate(shape))
