"""Refit the last layer of each residual branch, so that the stream meets the dense model's again.

Both models pause at each addition. What the cut model's sum lacks is traced back to the output of
the branch's last layer, which is then fitted by ridge regression to make up for it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.comparing import upcast
from prunus.base.nested import leaves, map_leaves
from prunus.base.out_of_memory import note_if_out_of_memory
from prunus.base.stream.journal import Journal, Task, fingerprint
from prunus.calibration import solver
from prunus.calibration.layers import Layer
from prunus.calibration.lockstep import Lockstep, Update, gather, sample, token_weights
from prunus.calibration.passes import Calibration
from prunus.calibration.survivors import Survivors
from prunus.calibration.threads import BatchThread
from prunus.calibration.watching import LayerWatcher, Use, View, WeightOverlay
from prunus.tracing.tape import Value

STAGE = "Refitting the residual stream"
# The pull towards the present weight, as a share of the mean diagonal, for one row per column.
DAMPING, MOST_DAMPING = 2.5, 2.0
UNCHANGED = 1e-10  # a relative squared error that is only rounding
_ADDITIONS = ("add", "add_", "__add__", "__iadd__", "__radd__")


@dataclass(frozen=True)
class Junction:
    """Where a branch joins the stream."""

    layer: str  # the branch's last
    stream: Value
    # The dense model's last layer before the sum to meet. It lies further on if blocks are dropped.
    target: str


def fit_stream(
    calibration: Calibration, dense: nn.Module, junctions: Sequence[Junction], survivors: Survivors
) -> dict[str, Tensor]:
    """New values for the tensors of ``calibration.model``."""
    known, ranks = calibration.consumers.layers, calibration.ranks
    by_layer = {junction.layer: junction for junction in junctions}
    ours = {junction.layer: known[junction.layer] for junction in junctions}
    theirs = {junction.target: known[junction.target] for junction in junctions}
    batches, widest = calibration.fitting(share=0.4), calibration.widest
    journal = Journal(Task(STAGE))
    with (
        Lockstep.of(dense, batches, theirs, ranks, widest, _JunctionThread) as teacher,
        Lockstep.of(calibration.model, batches, ours, ranks, widest, _JunctionThread) as student,
    ):
        while view := student.next():
            calibration.progress(STAGE, student.order[view.name], len(ours))
            junction = by_layer[view.name]
            target = teacher.reach(junction.target)
            if target:
                pairs = _pairs(student, view, teacher, target)
                surviving = partial(survivors.of, junction.stream)
                _fit(calibration, student, view, pairs, surviving, journal)
            student.release(view)
    calibration.progress(STAGE, len(ours), len(ours))
    return ranks.broadcast(student.weights.values)


@dataclass
class _Tail:
    """The operators from a branch's last layer to its addition, so that they can run again."""

    use: Use
    run: Callable[[], Tensor]
    output: Tensor  # of the layer
    steps: list[tuple[Callable[..., Any], Any, Any]] = field(default_factory=list)
    # Known once the addition is reached.
    operand: Tensor | None = None
    shortcut: Tensor | None = None

    def holds(self, tensor: Tensor) -> bool:
        results = [result for _, _, result in self.steps]
        return any(tensor is each for each in leaves([self.output, results], Tensor))

    def again(self, output: Tensor) -> Tensor:
        """The operand, had the layer given this."""
        new = {id(self.output): output}
        for call, arguments, result in self.steps:
            found = call(*map_leaves(arguments, Tensor, lambda each: new.get(id(each), each)))
            new.update(zip(map(id, leaves(result, Tensor)), leaves(found, Tensor), strict=True))
        return new[id(self.operand)]

    def total(self) -> Tensor:
        assert self.operand is not None and self.shortcut is not None
        return upcast(self.operand) + upcast(self.shortcut)


class _TailWatcher(LayerWatcher):
    """Follows each layer's output, and calls ``on_sum`` before it is added to a stream."""

    def __init__(
        self, weights: WeightOverlay, layers: Mapping[str, Layer], on_sum: Callable[[_Tail], None]
    ) -> None:
        super().__init__(weights, layers, self._start)
        self.on_sum = on_sum
        self.tail: _Tail | None = None

    def _start(self, use: Use, run: Callable[[], Tensor]) -> Tensor:
        self.tail = _Tail(use, run, run())
        return self.tail.output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, tail = partial(super().__torch_function__, func, types), self.tail
        if tail is None or not any(map(tail.holds, leaves((args, kwargs), Tensor))):
            return call(args, kwargs)
        if getattr(func, "__name__", "") in _ADDITIONS and not kwargs and _is_join(tail, args):
            tail.operand, tail.shortcut = args if tail.holds(args[0]) else args[::-1]
            self.tail = None
            self.on_sum(tail)
            return call(args, kwargs)
        result = call(args, kwargs)
        tail.steps.append((call, (args, kwargs), result))
        return result


def _is_join(tail: _Tail, terms: Any) -> bool:
    if len(terms) != 2 or not all(isinstance(term, Tensor) for term in terms):
        return False
    return terms[0].shape == terms[1].shape and tail.holds(terms[0]) != tail.holds(terms[1])


class _JunctionThread(BatchThread):
    """Pauses at the addition that follows each layer, where a plain one pauses before the layer."""

    tail: _Tail | None = None
    is_stale = False  # the layer was refitted during the pause

    def watch(self, weights: WeightOverlay, layers: Mapping[str, Layer]) -> LayerWatcher:
        return _TailWatcher(weights, layers, self._on_sum)

    def _on_sum(self, tail: _Tail) -> None:
        if tail.use.view in self.done:
            return
        self.tail, self.is_stale = tail, False
        self.wait_at(tail.use)
        self.tail = None
        if self.is_stale and tail.operand is not None:
            tail.operand.copy_(tail.again(tail.run()))


def _pairs(
    student: Lockstep, view: View, teacher: Lockstep, target: View
) -> list[tuple[_JunctionThread, _Tail]]:
    """The cut model's batches that wait here, each with the dense model's at its target."""
    found = []
    for mine, other in zip(student.threads, teacher.threads, strict=True):
        assert isinstance(mine, _JunctionThread) and isinstance(other, _JunctionThread)
        if mine.is_at(view) and other.is_at(target) and other.tail:
            found.append((mine, other.tail))
    return found


def _fit(
    calibration: Calibration,
    student: Lockstep,
    view: View,
    pairs: list[tuple[_JunctionThread, _Tail]],
    surviving: Callable[[Tensor], Tensor],
    journal: Journal,
) -> None:
    layer = student.layers[view.name]
    layer = layer.narrowed(math.prod(view.shape[dim] for dim in layer.weight_dims.features))
    weight = student.matrix(layer, view, 0)

    def rows() -> Iterator[tuple[Tensor, Tensor | None]]:
        for thread, target in pairs:
            assert thread.tail
            thread.at = thread.tail.use._replace(layer=layer)
            sizes = calibration.sensitivity.sizes(thread.batch.number, view.name)
            yield from _rows(thread, surviving(target.total()), len(student.threads), sizes)

    def fitted() -> Update | None:
        statistics = student.statistics(layer, rows, weight, targets=len(weight))
        if not statistics.count:
            return None
        damping = min(max(DAMPING * layer.width / statistics.count, solver.DAMPING), MOST_DAMPING)
        has_intercept = layer.intercept is not None
        change, shift = solver.regress(statistics, layer.width, has_intercept, damping)
        return Update(weight + change, shift)

    def inputs() -> object:
        sums = ((mine.tail.total(), surviving(other.total())) for mine, other in pairs if mine.tail)
        return (
            student.state(view),
            [*map(fingerprint, sums)],
            calibration.sensitivity.positions.get(view.name),
        )

    if update := journal.step(inputs, fitted):
        student.store(layer, view, 0, update)
        for thread, _ in pairs:
            thread.is_stale = True


def _rows(
    thread: _JunctionThread, wanted: Tensor, threads: int, sizes: Tensor | None
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Rows of the layer's inputs, each followed by what the layer should add to its output."""
    tail = thread.tail
    assert tail
    total, layer = tail.total(), tail.use.layer
    if total.shape != wanted.shape:
        return
    missing = wanted.to(total.device) - total
    if missing.square().sum() <= UNCHANGED * total.square().sum():
        return
    traced = _traced_back(tail, [missing, total])
    if traced is None:
        return
    x, shape = thread.inputs(0)
    missing, stream = (layer.outputs(each, None)[0][0].reshape(*shape, -1) for each in traced)
    energy = stream.square().sum(-1).flatten().cpu()
    for index in sample(thread, shape, threads):
        rows = torch.cat([upcast(gather(x, shape, index)), gather(missing, shape, index)], dim=1)
        weights = (
            None if layer.window else _relative(energy[index], token_weights(sizes, shape, index))
        )
        yield rows, weights


def _relative(energy: Tensor, weights: Tensor | None) -> Tensor:
    """Errors count against their token's size, or a few huge ones would be all that is fitted."""
    found = 1 / (energy.double() + 0.1 * energy.median()).clamp(min=1e-30)
    found = found if weights is None else found * weights
    return found / found.mean()


def _traced_back(tail: _Tail, changes: list[Tensor]) -> list[Tensor] | None:
    """For each change of the operand, the change of the layer's output that brings it about.

    That is exact where the tail scales and moves channels, as BatchNorm and a layer scale do.
    """
    if tail.operand is tail.output and not tail.steps:
        return changes
    generator = torch.Generator(changes[0].device).manual_seed(0)
    signs = torch.empty_like(changes[0]).random_(2, generator=generator) * 2 - 1
    try:
        with torch.enable_grad():
            output = tail.output.detach().clone().requires_grad_()
            operand = tail.again(output.clone())
        gain, *pulled = (
            upcast(torch.autograd.grad(operand, output, each.to(operand), retain_graph=True)[0])
            for each in (signs, *changes)
        )
    except RuntimeError as error:  # an operator without a gradient
        note_if_out_of_memory(error)
        return None
    channels = [dim % gain.dim() for dim in tail.use.layer.output_dims.features]
    positions = [dim for dim in range(gain.dim()) if dim not in channels]
    gain = gain.square().mean(positions, keepdim=True) if positions else gain.square()
    # A channel that the tail all but mutes is not worth a huge weight.
    gain = gain + 0.01 * gain.median() + 1e-4 * gain.mean()
    return [each / gain.clamp(min=1e-30) for each in pulled]
