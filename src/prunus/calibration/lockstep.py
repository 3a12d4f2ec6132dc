"""One pass over the data that stops at each layer, with the statistics of its inputs.

All batches pause before a layer. A visitor may then give that layer a new weight, with which they
all go on. So each layer sees what the changed layers before it produce, only one layer's statistics
exist at a time, and the model itself is never changed.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from prunus.base.comparing import upcast
from prunus.base.ranks import ALONE, Ranks
from prunus.base.stream.journal import Journal, Task
from prunus.base.widening import Widening
from prunus.calibration.data import Batch, Progress, real_positions, reporting_padding, silent
from prunus.calibration.layers import Layer
from prunus.calibration.sensitivity import Sensitivity
from prunus.calibration.statistics import Statistics
from prunus.calibration.threads import BatchThread, ThreadFields, note_masks
from prunus.calibration.watching import View, WeightOverlay, opened
from prunus.calibration.wide import Rows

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
    held_out: Sequence[BatchThread] = ()  # the batches whose gradients at this layer were kept


class Update(NamedTuple):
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
    widest: int = sys.maxsize,
    ranks: Ranks = ALONE,
    stage: str = "Calibrating",
    progress: Progress = silent,
    task: Task | None = None,
) -> dict[str, Tensor]:
    """Visit ``layers`` in order, and return the new values of the model's tensors by name.

    The statistics hold only their diagonal with ``full=False``, and no block over ``widest``.
    A layer that runs several times is visited at its first call, and one that the data never
    reaches is not visited. Tokens count by their ``sensitivity``. The batches that it holds out
    stay out of the statistics. With a ``task``, a streamed run can resume at any layer.
    """
    known, journal = sensitivity or Sensitivity(), Journal(task)
    with Lockstep.of(model, batches, layers, ranks, widest) as paused:
        while view := paused.next():
            layer = layers[view.name]
            progress(stage, paused.order[view.name], len(layers))
            for part in range(len(layer.parts(view.of(paused.weights.current(view.name))))):
                inputs = partial(_all_that_counts, paused, view, part, full, known)
                work = partial(_visit_part, paused, view, part, visit, full, known)
                paused.store(layer, view, part, journal.step(inputs, work))
            paused.release(view)
    if layers:
        progress(stage, len(layers), len(layers))
    return paused.weights.values


def _all_that_counts(
    paused: Lockstep, view: View, part: int, full: bool, known: Sensitivity
) -> object:
    keys = [(thread.batch.number, view) for thread in paused.threads]
    gradients = [known.gradients.get(key) for key in keys], known.positions.get(view.name)
    return paused.state(view), part, full, known.outputs.get((view, part)), gradients


def _visit_part(
    paused: Lockstep, view: View, part: int, visit: Visitor, full: bool, known: Sensitivity
) -> Update | None:
    layer = paused.layers[view.name]
    here = [thread for thread in paused.threads if thread.is_at(view)]
    spare = [thread for thread in here if (thread.batch.number, view) in known.gradients]
    used = [thread for thread in here if not (known.holds_out and thread in spare)]
    weight = paused.matrix(layer, view, part)

    def rows() -> Iterator[tuple[Tensor, Tensor | None]]:
        """Without padding."""
        for thread in used:
            x, shape = thread.inputs(part)
            sizes = known.sizes(thread.batch.number, view.name)
            for index in sample(thread, shape, len(paused.threads)):
                # Not by the squared gradient: a few tokens would be all that is fitted.
                yield gather(x, shape, index), token_weights(sizes, shape, index)

    statistics = paused.statistics(layer, rows, weight, full=full)
    at = Visit(layer, view, part, weight, statistics, spare)
    update = visit(at) if statistics.count else None
    dtype = paused.weights.tensors[view.name].dtype
    return update and Update(update.weight.to(dtype), update.shift)


class Lockstep:
    """All the batches' calls of one model."""

    def __init__(
        self,
        model: nn.Module,
        weights: WeightOverlay,
        layers: Mapping[str, Layer],
        ranks: Ranks,
        widest: int,
    ) -> None:
        self.weights, self.layers, self.ranks, self.widest = weights, layers, ranks, widest
        self.order = {name: index for index, name in enumerate(layers)}
        self.threads: list[BatchThread] = []
        self.done: set[View] = set()
        self._fields = ThreadFields(model)

    @staticmethod
    @contextmanager
    def of(
        model: nn.Module,
        batches: Sequence[Batch],
        layers: Mapping[str, Layer],
        ranks: Ranks,
        widest: int,
        kind: type[BatchThread] = BatchThread,
    ) -> Iterator[Lockstep]:
        guard = Widening()
        with (
            opened(model, guard) as weights,
            reporting_padding(model, note_masks),
            ExitStack() as stack,
        ):
            paused = Lockstep(model, weights, layers, ranks, widest)
            for batch in batches if layers else ():
                thread = kind(model, batch, weights, layers, paused.done, guard)
                paused.threads.append(thread)
                stack.callback(thread.cancel)
            paused._advance(paused.threads)
            yield paused

    def next(self) -> View | None:
        """The earliest layer at which any batch waits. The others wait for it to catch up."""
        mine = {thread.at.view for thread in self.threads if thread.at}
        waiting = set[View]().union(*self.ranks.gather(mine)) - self.done
        return min(waiting, key=lambda view: (self.order[view.name], view), default=None)

    def reach(self, name: str) -> View | None:
        """Go on to this layer. None if the batches pass it by."""
        view = self.next()
        while view and self.order[view.name] < self.order[name]:
            self.release(view)
            view = self.next()
        return view if view and view.name == name else None

    def release(self, view: View) -> None:
        self.done.add(view)
        # After the last layer, the rest of the model need not run.
        if self.order[view.name] < len(self.layers) - 1 or self.layers[view.name].uses > 1:
            self._advance([thread for thread in self.threads if thread.is_at(view)])

    def _advance(self, threads: list[BatchThread]) -> None:
        for thread in threads:
            with self._fields.of(thread, search=thread is threads[0]):
                thread.advance()

    def statistics(
        self, layer: Layer, rows: Rows, like: Tensor, targets: int = 0, full: bool = True
    ) -> Statistics:
        """Each row holds the layer's inputs, and then this many ``targets``."""
        widest = self.widest if layer.width > self.widest else None
        found = Statistics.of(rows, layer.width + targets, like, self.ranks, full, widest)
        found.require_finite(layer.name)
        return found

    def matrix(self, layer: Layer, view: View, part: int) -> Tensor:
        weight = view.of(self.weights.current(view.name))
        return upcast(layer.parts(weight)[part]).reshape(-1, layer.width)

    def state(self, view: View) -> object:
        """The layer, and what the batches bring to it."""
        here = [(each, each.at) for each in self.threads if each.at and each.is_at(view)]
        given = [(each.batch.number, at.activation, at.ends, each.masks) for each, at in here]
        weight = view.of(self.weights.current(view.name))
        return view, weight, given, len(self.threads), self.widest

    def store(self, layer: Layer, view: View, part: int, update: Update | None) -> None:
        if update is None:
            return
        weight, shift = update  # a plain pair, if it comes from the journal
        target = layer.parts(view.of(self.weights.writable(view.name)))[part]
        target.copy_(weight.reshape(target.shape))
        if shift is not None and layer.intercept:
            name, sign = layer.intercept
            self.weights.writable(name).chunk(layer.groups)[part].add_(shift, alpha=sign)


def token_weights(sizes: Tensor | None, shape: tuple[int, ...], index: Tensor) -> Tensor | None:
    """How much each of these positions counts. ``sizes`` may be one row for all the samples."""
    if sizes is None or sizes.shape not in (shape, (1, *shape[1:])):
        return None
    own = sizes.expand(shape).flatten()[index]
    return EVEN + (1 - EVEN) * own / own.mean() if own.any() else None


def sample(thread: BatchThread, shape: tuple[int, ...], threads: int) -> Sequence[Tensor]:
    """The flat positions that count in the statistics, in chunks."""
    assert thread.at
    layer, real = thread.at.layer, real_positions(thread.masks, shape)
    index = torch.arange(math.prod(shape), device="cpu")
    if real is not None and thread.at.ends is None:
        index = index[real.cpu()]
    quota = -(-max(MIN_PATCHES, PATCHES_PER_COLUMN * layer.width) // threads)
    if layer.window and len(index) > quota:
        generator = torch.Generator().manual_seed(thread.batch.number)
        shuffled = torch.randperm(len(index), generator=generator, device="cpu")
        index = index[shuffled[:quota].sort()[0]]
    return index.split(max(1, CHUNK // layer.width)) if len(index) else []


def gather(x: Tensor, shape: tuple[int, ...], index: Tensor) -> Tensor:
    index = index.to(x.device)
    at = tuple(index // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))
    return x[at].reshape(len(index), -1)
