"""What the callbacks of all trainers have in common."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, get_args

import torch
from torch import nn

from prunus.base.arguments import choice
from prunus.base.inputs import as_call, on_device
from prunus.coupling.selection import Kinds, Ratio, Selectors
from prunus.cuts.analysis import Analysis
from prunus.masks.formats import MaskSource
from prunus.training.options import STRENGTH, PrunerOptions, Ranking, Regularizer, hints_at_options
from prunus.training.pruner import GradualPruner
from prunus.training.schedule import Curve

Interval = Literal["step", "epoch"]


class ScheduledCallback:
    """Takes a pruner's arguments, checks them at once, and uses them when training starts."""

    pruner: GradualPruner | None = None

    @hints_at_options
    def __init__(
        self,
        example: Any = None,
        *,
        interval: Interval = "step",
        ratio: Ratio | None = None,
        keep_macs: float | None = None,
        keep_params: float | None = None,
        sparsity: Ratio | None = None,
        masks: MaskSource | None = None,
        shrink: bool = True,
        pattern: str = "unstructured",
        global_ranking: bool = False,
        max_ratio: Ratio | None = None,
        kinds: Kinds | None = None,
        only: Selectors | None = None,
        ignore: Selectors | None = None,
        round_to: int | None = None,
        more_examples: Iterable[Any] = (),
        schedule: Curve | None = None,
        start: float | None = None,
        end: float | None = None,
        every: int | None = None,
        importance: Ranking | None = None,
        regularizer: Regularizer | None = None,
        strength: float = STRENGTH,
        rewind_to: int | None = None,
        copies: Any = (),
    ) -> None:
        self._options = PrunerOptions.read(locals(), shares=True)
        self._by_epoch = choice("interval", interval, get_args(Interval)) == "epoch"
        self._example = example
        if example is not None and not isinstance(example, Analysis):
            as_call(example)

    def _build(
        self,
        model: nn.Module,
        optimizer: Any,
        length: float,
        state: Mapping[str, Any] | None,
        example: Any,
        copies: Any,
    ) -> GradualPruner:
        """``length`` is that of the run, in the pruner's steps. ``example`` is a fallback."""
        device = next(model.parameters()).device
        if self._example is not None or not self._options.removes_units:
            example = self._example
        more = [_on(device, each) for each in self._options.more_examples]
        options = replace(self._options, more_examples=more, copies=copies).for_run(length)
        return GradualPruner(
            model, _on(device, example), optimizer=optimizer, state=state, **options
        )


def _on(device: torch.device, example: Any) -> Any:
    """The trainer has moved the model since the example was made."""
    if example is None or isinstance(example, Analysis):
        return example
    call = as_call(example)
    return on_device(call, device)


def advance(pruner: GradualPruner, steps: int) -> bool:
    """Follow the trainer's own count, which may stand still or jump. Returns whether it pruned."""
    if steps <= pruner.steps:
        return False
    pruner.steps = steps - 1
    return pruner.step()


def warn_unfinished(figures: Mapping[str, float]) -> None:
    warnings.warn(
        f"Training ended before the pruning did, at {figures['params']:,.0f} parameters of which "
        f"{figures['sparsity']:.0%} are masked. Resume the run, or let the pruning end sooner.",
        stacklevel=2,
    )


def figures(pruner: GradualPruner) -> dict[str, float]:
    return {f"pruning/{name}": value for name, value in pruner.figures.items()}
