"""What the passes over the data share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from prunus.analysis.findings import Findings
from prunus.calibration.consumers import Consumers
from prunus.calibration.data import Batch, Progress, silent, spread
from prunus.calibration.gradients import Loss, NoGradient, Sensitivity, backpropagate
from prunus.calibration.layers import Layer
from prunus.calibration.lockstep import Visitor, lockstep
from prunus.calibration.memory import MAX_MEMORY, batches_that_fit, widest_solvable
from prunus.calibration.ranks import ALONE, Ranks
from prunus.errors import PrunusError

MAX_THREADS = 8192  # each paused batch has a pool of its own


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
    sensitivities: Sensitivity = field(default_factory=dict)  # of the layers, once it is measured

    def __post_init__(self) -> None:
        if not self.findings.proven:
            raise PrunusError("A model on the meta device cannot run data. Load its weights.")

    @cached_property
    def consumers(self) -> Consumers:
        return Consumers(self.findings)

    @property
    def widest(self) -> int:
        return widest_solvable(self.max_memory)

    @cached_property
    def room(self) -> int:
        """How many batches can be paused at once."""
        if len(self.batches) < 2:
            return 2
        layers = self.consumers.layers.values()
        fit = batches_that_fit(self.model, self.batches, layers, self.max_memory)
        return min(fit, MAX_THREADS // torch.get_num_threads())

    def fitting(self, copies: int = 1) -> list[Batch]:
        """As many of the batches as fit in memory, with so many copies of the model running."""
        batches = spread(self.batches, self.room // copies)
        if len(batches) < len(self.batches):
            self.note(
                f"There was room for {len(batches)} of the {len(self.batches)} batches. "
                "A larger max_memory may admit more."
            )
        return batches

    def lockstep(
        self,
        stage: str,
        layers: Mapping[str, Layer],
        visit: Visitor,
        full: bool = True,
        hold_out: bool = False,
    ) -> dict[str, Tensor]:
        if not layers:
            return {}
        if full and (wide := [name for name, each in layers.items() if each.width > self.widest]):
            self.note(
                f"To stay under max_memory, layers with more than {self.widest} inputs, such as "
                f"{wide[0]}, had only their bias corrected."
            )
        return lockstep(
            self.model,
            self.fitting(),
            layers,
            visit,
            full=full,
            hold_out=hold_out,
            widest=self.widest,
            ranks=self.ranks,
            stage=stage,
            progress=self.progress,
        )

    def gradients(
        self,
        names: Iterable[str] = (),
        visit: Callable[[str, Tensor], None] = lambda name, gradient: None,
        layers: Mapping[str, Layer] | None = None,
    ) -> None:
        """Also measures the sensitivity of ``layers``. If any rank has no gradient, all raise."""
        found, problem = {}, None
        try:
            found = backpropagate(
                self.model,
                self.fitting(),
                names,
                visit,
                loss=self.loss,
                layers=layers,
                progress=self.progress,
            )
        except NoGradient as error:
            problem = str(error)
        for each in filter(None, self.ranks.gather(problem)):
            raise NoGradient(each)
        self.sensitivities |= self.ranks.add_up(found)

    def sensitivity(self, layers: Mapping[str, Layer]) -> Sensitivity:
        self.gradients(layers=layers)
        return self.sensitivities

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
