"""Tune the cut model's vectors, such as norms and biases, towards the dense model's predictions.

A fit of hidden states does not know which of their errors reach the output. This does, and has too
few parameters to learn the data by heart. It still needs a prediction for each token: one for each
sample is too little to go by.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.running import Watcher
from prunus.base.sampling import spread
from prunus.base.state import point_at
from prunus.calibration.baseline import Baseline, Seen, run
from prunus.calibration.data import Batch
from prunus.calibration.descent import attempt, descend, trainable_copies
from prunus.calibration.distances import Logits, compared, divergence
from prunus.calibration.gradients import NoGradient, backpropagate
from prunus.calibration.passes import Calibration
from prunus.calibration.watching import opened

STAGE = "Tuning norms and biases"
RATE = 0.007
PASSES, MOST_STEPS = 2, 128
FEWEST_PREDICTIONS = 4096


def polish(calibration: Calibration, dense: nn.Module, batches: list[Batch]) -> dict[str, Tensor]:
    """New values for the tensors of ``calibration.model``."""
    model, ranks, batches = calibration.model, calibration.ranks, spread(batches, MOST_STEPS)
    old = {name: each for name, each in model.named_parameters() if _is_vector(each)}
    if not old or not _has_enough_predictions(calibration, dense, batches):
        return {}
    new, done = trainable_copies(old), 0
    steps = min(PASSES * max(ranks.gather(len(batches))), MOST_STEPS)

    def gradients(batch: Batch | None) -> list[Tensor]:
        nonlocal done
        calibration.progress(STAGE, done, steps)
        done += 1
        for name, tensor in old.items():  # undone as the model is handed back
            point_at(tensor, new[name].detach().to(tensor.dtype, copy=True))
        work = partial(_gradients, calibration, dense, batch, new)
        return attempt(ranks, "The norms and biases were not tuned", work)

    try:
        with opened(model, Watcher()):
            descend(list(new.values()), batches, gradients, steps, RATE, ranks)
    except NoGradient as error:
        calibration.note(str(error))
        return {}
    calibration.progress(STAGE, steps, steps)
    return ranks.broadcast({name: new[name].detach().to(old[name].dtype) for name in old})


def _is_vector(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and tensor.is_floating_point() and tensor.numel() > 0


def _has_enough_predictions(
    calibration: Calibration, dense: nn.Module, batches: list[Batch]
) -> bool:
    count = 0
    for batch in spread(batches, 1) if calibration.logits else ():
        answers = Baseline(run(dense, batch), calibration.logits).answers
        count = len(batches) * sum(map(len, answers.values()))
    return sum(calibration.ranks.gather(count)) >= FEWEST_PREDICTIONS


def _gradients(
    calibration: Calibration, dense: nn.Module, batch: Batch | None, new: dict[str, Tensor]
) -> list[Tensor]:
    found = {name: torch.zeros_like(tensor) for name, tensor in new.items()}

    def keep(name: str, gradient: Tensor) -> None:
        found[name].copy_(gradient)

    if batch is not None:
        loss = partial(_loss, run(dense, batch), calibration.logits)
        backpropagate(calibration.model, [batch], new, keep, loss=loss)
    return list(found.values())


def _loss(dense: Seen, logits: Logits, output: Any, _: Any) -> Tensor:
    ours, theirs = compared(output), compared(dense.output)
    keys = [key for key in theirs if key in logits]
    return torch.stack([divergence(ours[key], theirs[key], dense.masks) for key in keys]).sum()
