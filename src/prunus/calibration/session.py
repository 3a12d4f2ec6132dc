"""What the passes over the data share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor, nn

from prunus.analysis.findings import Findings
from prunus.calibration.consumers import Consumers
from prunus.calibration.data import Batch, Progress, silent
from prunus.calibration.gradients import Loss, Sensitivity, backpropagate
from prunus.calibration.layers import Layer
from prunus.calibration.lockstep import Visitor, lockstep


@dataclass
class Calibration:
    model: nn.Module
    findings: Findings
    batches: list[Batch]
    loss: Loss | None = None
    progress: Progress = silent
    notes: list[str] = field(default_factory=list)

    @cached_property
    def consumers(self) -> Consumers:
        return Consumers(self.findings)

    def lockstep(
        self, stage: str, layers: Mapping[str, Layer], visit: Visitor, full: bool = True
    ) -> dict[str, Tensor]:
        return lockstep(
            self.model, self.batches, layers, visit, full=full, stage=stage, progress=self.progress
        )

    def gradients(self, names: Iterable[str], visit: Callable[[str, Tensor], None]) -> None:
        backpropagate(
            self.model, self.batches, names, visit, loss=self.loss, progress=self.progress
        )

    def sensitivity(self, layers: Mapping[str, Layer]) -> Sensitivity:
        return backpropagate(
            self.model, self.batches, loss=self.loss, layers=layers, progress=self.progress
        )

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
