"""Tune the cut model against the dense one by gradient descent, one stage at a time.

All batches pause before a stage of the cut model, and after the same stage of the dense one. The
stage then learns to turn the first into the second, so it also makes up for the errors before it.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call

from prunus.base.inputs import Inputs
from prunus.base.nested import tensors_in
from prunus.base.parking import parked
from prunus.base.ranks import Ranks
from prunus.base.state import join, named_tensors, point_at
from prunus.base.stream.journal import Journal, Task
from prunus.base.widening import Widening, widening
from prunus.calibration.data import Batch, reporting_padding
from prunus.calibration.descent import attempt, descend, trainable_copies
from prunus.calibration.distances import relative_error
from prunus.calibration.gradients import NoGradient
from prunus.calibration.passes import Calibration
from prunus.calibration.stages import Stage
from prunus.calibration.survivors import Survivors
from prunus.calibration.threads import PausingThread, ThreadFields, note_masks
from prunus.calibration.watching import opened
from prunus.tracing.variants import outputs_of

STAGE = "Tuning block by block"
PASSES, FEWEST_STEPS, MOST_STEPS = 4, 100, 360  # for each stage
RATES = (0.015, 0.005, 0.0015, 0.0005)  # of each tensor's root mean square
UNCHANGED = 1e-9  # a relative squared error that is only rounding
LOSS_SCALE = 1024.0  # keeps the gradients of fp16 from vanishing. Adam does not notice it.

T = TypeVar("T")


@dataclass(frozen=True)
class _Lesson:
    """For one batch: what the stage is given, and what it should give."""

    given: Inputs
    wanted: list[Tensor]
    masks: list[Tensor]


@dataclass
class _Pace:
    """The first stage that learns lowers the rate while that helps, later ones if they fail."""

    rate: float
    is_settled: bool = False

    def to_try(self) -> list[float]:
        lower = [rate for rate in RATES if rate <= self.rate]
        return lower[:2] if self.is_settled else lower


def tune(
    calibration: Calibration,
    dense: nn.Module,
    stages: Sequence[Stage],
    survivors: Survivors,
    batches: list[Batch],
    held_out: list[Batch],
) -> dict[str, Tensor]:
    """New values for the tensors of ``calibration.model``. ``held_out`` judges each stage."""
    model, ranks, values = calibration.model, calibration.ranks, dict[str, Tensor]()
    pace, problems = _Pace(RATES[0]), list[str]()
    journal = Journal(Task(STAGE, [vars(pace)]))
    everything = [*batches, *held_out]
    with (
        _paused(dense, everything, [stage.target.name for stage in stages], after=True) as teacher,
        _paused(model, everything, [stage.modules[0] for stage in stages], after=False) as student,
    ):
        for index, stage in enumerate(stages):
            calibration.progress(STAGE, index, len(stages))
            pairs = zip(student.reach(index), teacher.reach(index), strict=True)
            lessons = [_lesson(stage, survivors, mine, other) for mine, other in pairs]
            learnt = [lesson for lesson in lessons[: len(batches)] if lesson]
            unseen = [lesson for lesson in lessons[len(batches) :] if lesson]
            try:
                found = _improved(_Pupil(model, stage, ranks), learnt, unseen, pace, journal)
            except NoGradient as error:
                found = {}
                problems.append(str(error))
            del lessons, learnt, unseen
            for name, value in found.items():  # undone as the model is handed back
                point_at(model.get_parameter(name), value)
            values |= {name: parked(value) for name, value in found.items()}
    calibration.progress(STAGE, len(stages), len(stages))
    if problems:
        calibration.note(f"{len(problems)} of {len(stages)} blocks were not tuned. {problems[0]}")
    return ranks.broadcast(values)


def _improved(
    pupil: _Pupil, learnt: list[_Lesson], unseen: list[_Lesson], pace: _Pace, journal: Journal
) -> dict[str, Tensor]:
    def inputs() -> object:
        tensors = [named_tensors(module) for module in pupil.modules.values()]
        return (
            tensors,
            list(pupil.old),
            len(learnt),
            [tensors_in(lesson) for lesson in (*learnt, *unseen)],
        )

    return journal.step(inputs, lambda: pupil.improve(learnt, unseen, pace))


class _StageThread(PausingThread):
    index = -1  # of the stage at which it waits
    held: Any = None  # that stage's arguments or result


class _Pauses:
    """All the batches' calls of one model."""

    def __init__(self, model: nn.Module) -> None:
        self.threads: list[_StageThread] = []
        self._fields = ThreadFields(model)

    def reach(self, index: int) -> list[_StageThread | None]:
        """None for a batch that passes this stage by."""
        for thread in self.threads:
            while thread.index < index and not thread.is_finished:
                with self._fields.of(thread, search=thread is self.threads[0]):
                    thread.advance()
        return [each if each.index == index and each.held else None for each in self.threads]


@contextmanager
def _paused(
    model: nn.Module, batches: list[Batch], modules: list[str], after: bool
) -> Iterator[_Pauses]:
    guard = Widening()
    with opened(model, guard), reporting_padding(model, note_masks), ExitStack() as stack:
        for index, name in enumerate(modules):
            module = model.get_submodule(name)
            if after:
                module.register_forward_hook(partial(_pause_after, index))
            else:
                module.register_forward_pre_hook(
                    partial(_pause_before, index), prepend=True, with_kwargs=True
                )
        pauses = _Pauses(model)
        for batch in batches:
            pauses.threads.append(_StageThread(model, batch, guard))
            stack.callback(pauses.threads[-1].cancel)
        pauses.reach(0)
        yield pauses


def _pause_before(index: int, _: nn.Module, args: Any, kwargs: Any) -> None:
    _pause(index, Inputs(*args, **kwargs))


def _pause_after(index: int, _: nn.Module, args: Any, result: Any) -> None:
    _pause(index, outputs_of(result))


def _pause(index: int, held: Any) -> None:
    thread = threading.current_thread()
    if isinstance(thread, _StageThread) and index > thread.index:
        thread.index, thread.held = index, held
        thread.pause()
        thread.held = None


def _lesson(
    stage: Stage, survivors: Survivors, mine: _StageThread | None, other: _StageThread | None
) -> _Lesson | None:
    if mine is None or other is None:
        return None
    wanted = [
        survivors.of(value, tensor)
        for value, tensor in zip(stage.target.outputs, other.held, strict=False)
    ]
    return _Lesson(mine.held, wanted, mine.masks)


class _Pupil:
    """One stage, with copies of its parameters in fp32 or better."""

    def __init__(self, model: nn.Module, stage: Stage, ranks: Ranks) -> None:
        self.ranks = ranks
        self.modules = {name: model.get_submodule(name) for name in stage.modules}
        self.old = {
            name: tensor
            for prefix, module in self.modules.items()
            for name, tensor in module.named_parameters(prefix)
            if name in stage.tensors and tensor.is_floating_point() and tensor.numel()
        }
        self.new = trainable_copies(self.old)

    def improve(
        self, lessons: list[_Lesson], unseen: list[_Lesson], pace: _Pace
    ) -> dict[str, Tensor]:
        """The tuned parameters, or none if they do no better on the unseen lessons."""
        most = max(self.ranks.gather(len(lessons)))
        if not self.new or not most:
            return {}
        unseen = unseen if any(self.ranks.gather(bool(unseen))) else lessons
        least = self._mean_loss(unseen)
        if not least > UNCHANGED:
            return {}
        steps = min(max(PASSES * most, FEWEST_STEPS), max(MOST_STEPS, most))
        best: dict[str, Tensor] = {}
        for rate in pace.to_try():
            self.new = trainable_copies(self.old)
            self._learn(lessons, steps, rate)
            loss = self._mean_loss(unseen)
            if loss < least:
                best = {name: new.detach().to(self.old[name]) for name, new in self.new.items()}
                least, pace.rate = loss, rate
            if best and (pace.is_settled or pace.rate != rate):
                break
        pace.is_settled = pace.is_settled or bool(best)
        return best

    def _learn(self, lessons: list[_Lesson], steps: int, rate: float) -> None:
        def gradients(lesson: _Lesson | None) -> list[Tensor]:
            return self._attempt(partial(self._gradients, lesson))

        descend(list(self.new.values()), lessons, gradients, steps, rate, self.ranks)

    def _attempt(self, work: Callable[[], T]) -> T:
        what = f"{next(iter(self.modules))} cannot be trained by itself"
        with widening(self.old.values()):
            return attempt(self.ranks, what, work)

    def _gradients(self, lesson: _Lesson | None) -> list[Tensor]:
        parameters = list(self.new.values())
        with torch.enable_grad():
            loss = None if lesson is None else self._loss(lesson) * LOSS_SCALE
        if loss is None or not loss.requires_grad:
            return [torch.zeros_like(each) for each in parameters]
        found = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return [gradient.to_dense() for gradient in found]

    def _mean_loss(self, lessons: list[_Lesson]) -> float:
        own = self._attempt(lambda: [float(self._loss(lesson)) for lesson in lessons])
        losses = [loss for each in self.ranks.gather(own) for loss in each]
        return math.fsum(losses) / max(len(losses), 1)

    def _loss(self, lesson: _Lesson) -> Tensor:
        # A stage may write into its arguments, such as a cache. Those in the cache it only reads.
        direct = {id(each) for each in (*lesson.given.args, *lesson.given.kwargs.values())}
        given = lesson.given.map(lambda each: each.clone() if id(each) in direct else each)
        for prefix, module in self.modules.items():
            keys = (key for key, _ in module.named_parameters() if join(prefix, key) in self.new)
            tensors = {key: self._cast(join(prefix, key)) for key in keys}
            result = functional_call(module, tensors, given.args, given.kwargs)
            given = Inputs(result)
        outputs, total = outputs_of(result), torch.zeros((), device="cpu")
        for got, want in zip(outputs, lesson.wanted, strict=False):
            # Other results, such as attention's weights and biases, are no streams.
            is_stream = got.is_floating_point() and got.dim() == outputs[0].dim()
            if is_stream and got.shape == want.shape:
                total = total + relative_error(got, want, lesson.masks).cpu()
        return total

    def _cast(self, name: str) -> Tensor:
        return self.new[name].to(self.old[name].dtype)
