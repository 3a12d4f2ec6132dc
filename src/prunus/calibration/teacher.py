"""The dense model that a cut one is fitted to. A device holds only the stages that are running."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.copies import shared_copy
from prunus.base.errors import PrunusError
from prunus.base.parking import can_park, parked
from prunus.calibration.passes import Calibration
from prunus.calibration.stages import find_stages


def dense_copy(calibration: Calibration) -> nn.Module | None:
    """None, with a note, if the model cannot be copied."""
    try:
        copy = shared_copy(calibration.model)
    except PrunusError as error:
        calibration.note(f"The cut model was not fitted to the dense one: {error}")
        return None
    run = calibration.findings.tape.runs[0]
    weights = {n: each for n, each in copy.named_parameters() if _is_matrix(each)}
    stages: list[_ParkedStage] = []
    for stage in find_stages(run, (), ()) if weights else ():
        own = [weights[name] for name in stage.tensors if name in weights]
        stages.append(_ParkedStage([(weight, parked(weight.detach())) for weight in own]))
        first, last = (copy.get_submodule(stage.modules[end]) for end in (0, -1))
        first.register_forward_pre_hook(partial(stages[-1].enter, stages), prepend=True)
        last.register_forward_hook(stages[-1].leave)
        stages[-1].unload()
    return copy


@dataclass
class _ParkedStage:
    weights: list[tuple[Tensor, Tensor]]  # each with its values
    threads: set[threading.Thread] = field(default_factory=set)  # that are inside it

    def enter(self, stages: list[_ParkedStage], *_: Any) -> None:
        self.threads.add(threading.current_thread())
        absent = [(weight, values) for weight, values in self.weights if _is_absent(weight)]
        for stage in stages if absent else ():
            if not any(thread.is_alive() for thread in stage.threads):
                stage.unload()
        for weight, values in absent:
            weight.data = values.to(weight.device)

    def leave(self, *_: Any) -> None:
        self.threads.discard(threading.current_thread())

    def unload(self) -> None:
        """Code elsewhere may still ask for a weight's shape. If it reads values, it gets NaN."""
        for weight, _ in self.weights:
            if not _is_absent(weight):
                weight.data = weight.new_full((), torch.nan).expand(weight.shape)


def _is_matrix(weight: Tensor) -> bool:
    return can_park(weight) and weight.is_floating_point() and weight.dim() > 1


def _is_absent(weight: Tensor) -> bool:
    return not any(weight.stride())
