"""``distill``: a whole training loop around ``Distillation``, on accelerate."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from prunus.base.arguments import whole
from prunus.base.errors import PrunusError
from prunus.calibration.data import Progress, require_batches
from prunus.coupling.selection import Selectors
from prunus.cuts.session import open_session
from prunus.libraries.given import understand
from prunus.libraries.registry import network_of
from prunus.masks.formats import MaskSource
from prunus.training.distillation import Distillation, Outputs
from prunus.training.recovery import DistillationRun, trained


@dataclass(frozen=True)
class Recovery:
    """The distillation loss on the first batches of the data, which were also trained on."""

    steps: int
    loss_before: float
    loss_after: float

    def __str__(self) -> str:
        if not self.loss_after < self.loss_before:
            return (
                f"{self.steps} steps of distillation did not lower the loss, so the weights stay "
                "as they were. Try a lower learning rate, or more steps."
            )
        return (
            f"{self.steps} steps of distillation took the loss from {self.loss_before:.4g} "
            f"to {self.loss_after:.4g}."
        )


def distill(
    model: Any,
    example: Any = None,
    *,
    teacher: Any,
    data: Iterable[Any],
    steps: int,
    lr: float = 1e-4,
    masks: MaskSource | None = None,
    accelerator: Any = None,
    progress: Progress | None = None,
    outputs: Outputs = "auto",
    temperature: float = 1.0,
    hidden_weight: float = 1.0,
    layers: Selectors | None = None,
) -> Recovery:
    """Train the model in place to imitate the teacher. The loss is ``Distillation``'s.

    Each layer first learns the teacher's state after it, and then the whole model is trained.
    If anything fails, or the loss does not fall, no weight changes.

    Args:
        model: The pruned model.
        example: One input, as for ``prunus.prune``.
        teacher: A copy of the model from before it was pruned.
        data: Batches in the form of the example, with no labels needed. They repeat as needed.
        steps: The number of batches to train on.
        lr: The peak of the learning rate. Single layers take 100 times this share of each tensor's
            size, up to 2%, and never less than ``lr``.
        masks: Masks, or their file, which are held at zero.
        accelerator: An ``accelerate.Accelerator`` of your own.
        progress: Called with the name of a stage, the steps done in it and their total.
        outputs: Whether the outputs are compared as "logits", by Kullback-Leibler divergence, or as
            "values", by relative squared error. "auto" takes those named ``logits`` for logits.
        temperature: That of the divergence.
        hidden_weight: The weight of the hidden states' error.
        layers: The modules whose outputs are those states. By default, the repeated ones.
    """
    model, example, data = understand(model, example, data)

    def loss_for(kind: type[Distillation], student: nn.Module) -> Distillation:
        return kind(
            student,
            example,
            teacher=network_of(teacher),
            outputs=outputs,
            temperature=temperature,
            hidden_weight=hidden_weight,
            layers=layers,
        )

    # The data may be endless, so the session does not read it.
    with open_session(model, example, progress=progress, trains=True) as session:
        _require_sound(session.model, data, steps, lr)
        run = DistillationRun(session.model, loss_for, data, masks, accelerator)
        before = run.loss
        run.train(steps, lr, session.progress)
    result = Recovery(steps, before, run.loss)
    if not result.loss_after < result.loss_before:
        warnings.warn(str(result), stacklevel=2)
    return result


def _require_sound(model: nn.Module, data: object, steps: object, lr: object) -> None:
    whole("steps", 0 if steps is None else steps, 1)
    if not (isinstance(lr, int | float) and 0 < lr < math.inf):
        raise PrunusError(f"lr must be above 0, not {lr!r}.")
    require_batches(data)
    if not trained(model):
        raise PrunusError("No parameter requires a gradient. Call model.requires_grad_().")
