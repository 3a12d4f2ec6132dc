"""What the callbacks of all trainers have in common."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from prunus.base.arguments import choice
from prunus.base.inputs import Inputs, as_call
from prunus.cuts.analysis import Analysis
from prunus.training.options import INTERVALS, PrunerOptions
from prunus.training.pruner import GradualPruner


class PrunerArguments:
    """A pruner's arguments, checked at once and used when training starts."""

    def __init__(self, example: Any, interval: str, options: Mapping[str, Any]) -> None:
        self.options = PrunerOptions.read(options, shares=True)
        self.by_epoch = choice("interval", interval, INTERVALS) == "epoch"
        self.example = example
        if example is not None and not isinstance(example, Analysis):
            as_call(example)

    def build(
        self,
        model: nn.Module,
        optimizer: Any,
        length: float,
        state: Mapping[str, Any] | None,
        example: Any = None,
    ) -> GradualPruner:
        """``length`` is that of the run, in the pruner's steps. ``example`` is a fallback."""
        device = next(model.parameters()).device
        if self.example is not None or not self.options.removes_units:
            example = self.example
        more = [_on(device, each) for each in self.options.more_examples]
        options = replace(self.options, more_examples=more).for_run(length)
        return GradualPruner(
            model, _on(device, example), optimizer=optimizer, state=state, **options
        )


def _on(device: torch.device, example: Any) -> Any:
    """The trainer has moved the model since the example was made."""
    if example is None or isinstance(example, Analysis):
        return example
    call = as_call(example)
    return call.map(lambda tensor: tensor.to(device)) if isinstance(call, Inputs) else call


def advance(pruner: GradualPruner, steps: int) -> bool:
    """Follow the trainer's own count, which may stand still or jump. Returns whether it pruned."""
    if steps <= pruner.steps:
        return False
    pruner.steps = steps - 1
    return pruner.step()


def figures(pruner: GradualPruner) -> dict[str, float]:
    return {f"pruning/{name}": value for name, value in pruner.figures.items()}
