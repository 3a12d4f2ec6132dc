"""What every verb does first: find the model, check it, read the data and open a transaction."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from prunus.base.arguments import some
from prunus.base.errors import PrunusError
from prunus.base.inputs import Call, as_call, listed
from prunus.base.out_of_memory import reporting_out_of_memory, require_memory
from prunus.base.ranks import Distributed, Ranks
from prunus.base.stream.paging import paging
from prunus.base.stream.state import current_stream
from prunus.base.support import as_served, require_supported, unwrap
from prunus.calibration.data import Batch, Progress, beside, read_batches, silent
from prunus.calibration.distances import logits_of
from prunus.calibration.forecast import announce
from prunus.calibration.gradients import Loss
from prunus.calibration.memory import MAX_MEMORY
from prunus.calibration.passes import Calibration
from prunus.calibration.quality import DenseAnswers
from prunus.calibration.splitting import Splitter
from prunus.cuts.analysis import Analysis, NothingToCut
from prunus.cuts.plan.plan import Report
from prunus.cuts.uniform.runtimes import Runtime
from prunus.libraries.given import opened_as_given, understand
from prunus.libraries.offloaded import gathered
from prunus.surgery import Surgery
from prunus.surgery.blame import GroupsFailed
from prunus.tracing.algebra.axes import Reason


@dataclass
class Session:
    """One call of a verb. Every change goes through ``surgery``."""

    served: nn.Module  # the model as it is timed
    surgery: Surgery
    ranks: Ranks
    examples: list[Call]
    batches: list[Batch] | None  # this rank's
    loss: Loss | None
    max_memory: int
    progress: Progress
    held_out: list[Batch] | None = None  # this rank's, if any rank has some. Nothing fits them.
    notes: list[str] = field(default_factory=list)
    _is_announced: bool = False
    _reference: DenseAnswers | None = None
    _broken: dict[tuple[str, int, str], Reason] = field(default_factory=dict)

    @property
    def model(self) -> nn.Module:
        """Without its wrappers."""
        return self.surgery.model

    def analyze(self, uniform: bool | Runtime = False) -> Analysis:
        """Of the model as it is now."""
        self.progress("Analysing", 0, 1)
        analysis = Analysis(self.model, self.examples, uniform, self._broken)
        self.progress("Analysing", 1, 1)
        if (stream := current_stream()) and not self._is_announced:
            self._is_announced = True
            announce(stream, analysis.findings, self.examples[0], self.batches, self.max_memory)
        return analysis

    def sparing_broken_groups(self, work: Callable[[], Report]) -> Report:
        """If the cut of some groups breaks the model, start again with their widths frozen."""
        notes: list[str] = []
        while True:
            try:
                with Surgery(self.model):
                    return work().noting(*notes)
            except NothingToCut as error:
                raise NothingToCut("\n".join([*notes, str(error)])) from None
            except GroupsFailed as failure:
                if failure.broken.keys() <= self._broken.keys():
                    raise
                self._broken |= failure.broken
                names = some(failure.names, 4)
                notes.append(f"Froze {names}, since the cut model {failure.problem}")

    def calibration(self, analysis: Analysis) -> Calibration | None:
        if self.batches is None:
            return None
        calibration = Calibration(
            self.model,
            analysis.findings,
            self.batches,
            self.loss,
            self.progress,
            self.notes,
            self.max_memory,
            self.ranks,
        )
        if self._reference:
            calibration.logits = self._reference.logits
        return calibration

    def reference(self) -> DenseAnswers | None:
        """What quality is measured against. Ask for it before the model changes."""
        has_values = not any(tensor.is_meta for tensor in self.model.parameters())
        if self._reference is None and self.batches is not None and has_values:
            is_held_out = self.held_out is not None
            batches = self.batches if self.held_out is None else self.held_out
            logits = logits_of(self.model, self.batches, self.ranks)
            self._reference = DenseAnswers(
                self.model, batches, logits, self.ranks, self.progress, is_held_out
            )
        return self._reference

    def judge(self, report: Report, advice: str) -> Report:
        """The report with what the model has lost since ``reference``.

        ``advice`` says what to try if it is ruined, as the end of a sentence that starts "Try".
        """
        if self._reference is None:
            return report
        return report.judged(self._reference.measure(self.model), advice)


@contextmanager
def open_session(
    model: Any,
    example: Any,
    more_examples: Iterable[Any] = (),
    *,
    data: Iterable[Any] | None = None,
    loss: Loss | None = None,
    max_memory: int = MAX_MEMORY,
    distributed: Distributed = False,
    progress: Progress | None = None,
    needs_example: bool = True,
    hold_out: float = 0,
    trains: bool = False,
) -> Iterator[Session]:
    """If the block raises, on any rank, the model is put back as it was.

    Where no example is needed and none is given, the first batch serves as one. About the
    share ``hold_out`` of the data stays out of ``batches``, to measure quality on. A verb that
    ``trains`` needs all weights in memory.
    """
    _check_data_options(max_memory, loss, data)
    ranks = Ranks.of(distributed)
    with ExitStack() as stack:
        if not trains:
            stack.enter_context(gathered(opened_as_given(model).model))
        stack.enter_context(paging())
        model, example, data = understand(model, example, data, needs_example)
        require_supported(unwrap(model))
        if current_stream() and (trains or ranks.size > 1):
            raise PrunusError("Streaming works in one process, and does not train. Leave it out.")
        surgery = stack.enter_context(Surgery(model))
        stack.enter_context(ranks.together())
        stack.enter_context(reporting_out_of_memory())
        has_example = needs_example or example is not None
        examples = [beside(surgery.model, as_call(example))] if has_example else []
        batches = held_out = None
        if data is not None:
            everyones = read_batches(data, examples[0] if examples else None, surgery.model)
            examples = examples or [everyones[0].call]
            if hold_out:
                # The labels that a loss reads may be of a kind that cannot be split.
                splitter = Splitter(surgery.model, examples[0])
                everyones, held = splitter.hold_out(everyones, hold_out, may_split=loss is None)
                held_out = ranks.share(data, held) if any(ranks.gather(bool(held))) else None
            batches = ranks.share(data, everyones)
        if examples:
            examples += (beside(surgery.model, as_call(each)) for each in listed(more_examples))
        served, progress = as_served(model), partial(_step, progress or silent)
        heard = _HeardLoss(loss) if loss else None
        yield Session(
            served, surgery, ranks, examples, batches, heard, int(max_memory), progress, held_out
        )
    if heard and batches and not heard.was_called:
        warnings.warn(
            "loss had no effect, since this method needs no gradients. importance='taylor' does.",
            stacklevel=4,
        )


@dataclass
class _HeardLoss:
    loss: Loss
    was_called: bool = False

    def __call__(self, output: Any, batch: Any) -> Tensor:
        self.was_called = True
        return self.loss(output, batch)


def _step(progress: Progress, stage: str, done: int, total: int) -> None:
    require_memory()
    progress(stage, done, total)


def _check_data_options(max_memory: int, loss: Any, data: Any) -> None:
    if not isinstance(max_memory, int | float) or not 1 << 10 <= max_memory < 1 << 60:
        raise PrunusError(f"max_memory is a number of bytes, such as 4 << 30, not {max_memory!r}.")
    if loss is not None and (data is None or not callable(loss)):
        raise PrunusError("loss is a function of the model's output and the batch, and needs data.")
