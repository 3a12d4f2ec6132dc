"""What the passes over the data share."""

from __future__ import annotations

import copy
import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.ranks import ALONE, Ranks
from prunus.base.sampling import spread
from prunus.base.stream.journal import Task, remembered
from prunus.base.stream.state import current_stream
from prunus.calibration.baseline import run
from prunus.calibration.consumers import Consumers
from prunus.calibration.data import Batch, Progress, silent
from prunus.calibration.distances import Logits, logits_of
from prunus.calibration.gradients import Loss, NoGradient, backpropagate, on_all_ranks
from prunus.calibration.layers import Layer
from prunus.calibration.lockstep import Visitor, lockstep
from prunus.calibration.memory import (
    GRADIENT_SHARE,
    MAX_MEMORY,
    batches_that_fit,
    beside_solver,
    most_threads,
    widest_solvable,
)
from prunus.calibration.sensitivity import GradientRecorder, Sensitivity
from prunus.calibration.splitting import tensors_of
from prunus.coupling.findings import Findings
from prunus.tracing.tape import Origin
from prunus.tracing.variants import outputs_of

ROWS_PER_COLUMN, FEWEST_BATCHES = 3, 4  # to compare layers

T = TypeVar("T")


@dataclass
class Calibration:
    model: nn.Module
    findings: Findings
    batches: list[Batch]  # this rank's
    loss: Loss | None = None
    progress: Progress = silent
    notes: list[str] = field(default_factory=list)
    max_memory: int = MAX_MEMORY
    ranks: Ranks = ALONE
    sensitivity: Sensitivity = field(default_factory=Sensitivity)  # empty until it is measured

    def __post_init__(self) -> None:
        if not self.findings.proven:
            raise PrunusError("A model on the meta device cannot run data. Load its weights.")

    @cached_property
    def consumers(self) -> Consumers:
        return Consumers(self.findings)

    @cached_property
    def logits(self) -> Logits:
        return logits_of(self.model, self.batches, self.ranks)

    @property
    def widest(self) -> int:
        return widest_solvable(self.max_memory)

    @property
    def spare_bytes(self) -> int:
        return beside_solver(self.consumers.layers.values(), self.max_memory)

    @cached_property
    def room(self) -> int:
        """How many batches can be paused at once."""
        if len(self.batches) < 2:
            return 2
        threads = most_threads(self.model, self.max_memory)
        if current_stream():  # their activations go to disk
            return threads
        return min(threads, batches_that_fit(self.model, self.batches, self.spare_bytes))

    def fitting(self, share: float = 1) -> list[Batch]:
        """As many of the batches as fit in this share of the memory."""
        batches = spread(self.batches, int(self.room * share))
        if len(batches) < len(self.batches):
            self.note(
                f"There was room for {len(batches)} of the {len(self.batches)} batches. "
                "A larger max_memory may admit more."
            )
        return batches

    def enough(self, layers: Mapping[str, Layer]) -> list[Batch]:
        """The batches that it takes to compare these layers, which is fewer than to refit them."""
        nodes = self.findings.tape.runs[0].nodes
        given = (value for node in nodes for value in node.inputs if value.source is None)
        example = [math.prod(value.shape) for value in given if value.origin is Origin.ACTIVATION]
        sizes = [max((t.numel() for t in tensors_of(batch)), default=0) for batch in self.batches]
        sizes = [size for own in self.ranks.gather(sizes) for size in own]
        if not layers or not any(example) or not any(sizes):
            return self.batches
        examples_per_batch = statistics.mean(sizes) / max(example)
        examples = max(ROWS_PER_COLUMN * layer.width / layer.rows for layer in layers.values())
        count = math.ceil(examples / examples_per_batch * 4 / 3)  # a quarter is for trials
        return self.some(self.batches, max(count, FEWEST_BATCHES))

    def some(self, batches: list[Batch], count: int) -> list[Batch]:
        """This rank's part of ``count`` of all the ranks' batches, whatever the number of ranks."""
        numbers = enumerate(self.ranks.gather([batch.number for batch in batches]))
        every = sorted((number, rank) for rank, own in numbers for number in own)
        chosen = set(spread(every, count))
        return [batch for batch in batches if (batch.number, self.ranks.rank) in chosen]

    def on(self, batches: list[Batch]) -> Calibration:
        """With some of the batches. What either finds out about the layers, both know."""
        other = copy.copy(self)
        other.batches, other.room, other.logits = batches, self.room, self.logits
        return other

    def few(self, count: int) -> Calibration:
        return self.on(self.some(self.batches, count))

    def lockstep(
        self,
        stage: str,
        layers: Mapping[str, Layer],
        visit: Visitor,
        full: bool = True,
        task: Task | None = None,
    ) -> dict[str, Tensor]:
        if not layers:
            return {}
        if full and (wide := [name for name, each in layers.items() if each.width > self.widest]):
            self.note(
                f"To stay under max_memory, layers with more than {self.widest} inputs, such as "
                f"{wide[0]}, were solved in blocks, which takes longer."
            )
        return lockstep(
            self.model,
            self.fitting(1 - GRADIENT_SHARE * bool(self.sensitivity.gradients)),
            layers,
            visit,
            full=full,
            sensitivity=self.sensitivity,
            widest=self.widest,
            ranks=self.ranks,
            stage=stage,
            progress=self.progress,
            task=task,
        )

    def gradients(self, names: Iterable[str], visit: Callable[[str, Tensor], None]) -> None:
        """Hand ``visit`` each batch's gradient of each named tensor."""
        self._backpropagate(self.fitting(), names=names, visit=visit)

    def sense(self, layers: Mapping[str, Layer], keep: bool = False) -> Sensitivity:
        """With ``keep``, the result holds the gradients of every fourth batch."""
        batches = self.fitting(1 - GRADIENT_SHARE * keep)
        # Chosen among all the ranks' batches, so that the number of ranks makes no difference.
        numbers = enumerate(self.ranks.gather([batch.number for batch in batches]))
        every = sorted((number, rank) for rank, own in numbers for number in own if keep)
        kept = frozenset(n for n, rank in every[3::4] or every[-1:] if rank == self.ranks.rank)
        recorder = GradientRecorder(kept, int(self.spare_bytes * GRADIENT_SHARE))

        def measure() -> dict[str, Any]:
            self._backpropagate(batches, layers=layers, recorder=recorder)
            return vars(recorder.found)

        try:
            found = Sensitivity(
                **self._remembered([*layers, kept, recorder.room], batches, measure)
            )
        except NoGradient as error:
            self.note(f"Layers were compared by their relative errors. {error}")
            return Sensitivity()
        outputs = self.ranks.add_up(found.outputs)
        return replace(found, outputs=outputs, holds_out=bool(every[3::4]))

    def _remembered(self, options: object, batches: list[Batch], work: Callable[[], T]) -> T:
        """A pass over the whole model. A user's function cannot be told from another one."""
        given = [(batch.number, tensors_of(batch)) for batch in batches]
        if not current_stream() or self.loss or not all(tensors for _, tensors in given):
            return work()
        answer = outputs_of(run(self.model, batches[0]).output)  # shows the model's settings
        return remembered([options, given, answer, dict(self.model.named_parameters())], work)

    def _backpropagate(self, batches: list[Batch], **options: Any) -> None:
        if self.loss is None:
            options["logits"] = self.logits
        with on_all_ranks(self.ranks):
            backpropagate(self.model, batches, loss=self.loss, progress=self.progress, **options)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
