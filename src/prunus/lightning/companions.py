"""The trainer's other callbacks: those that keep a copy of the model, or its best score."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from prunus.training.copies import as_holders, is_average


def is_a(item: object, *names: str) -> bool:
    """By the name of a class, which is the same in both of Lightning's packages."""
    return any(cls.__name__ in names for cls in type(item).__mro__)


@dataclass(frozen=True)
class TrainerCopies:
    """The given copies, and the averages that the callbacks hold at the time of asking."""

    trainer: Any
    given: Any = ()

    def __iter__(self) -> Iterator[Any]:
        yield from as_holders(self.given)
        for callback in self.trainer.callbacks:
            if is_a(callback, "StochasticWeightAveraging"):
                yield callback  # its average is a plain copy
            yield from filter(is_average, vars(callback).values())


def outdate_checkpoints(trainer: Any, withdraw: bool = False) -> None:
    """Let any new score beat the saved ones, so that ``ModelCheckpoint`` replaces their files.

    With ``withdraw``, it offers no best model until then.
    """
    for saver in trainer.checkpoint_callbacks:
        if not is_a(saver, "ModelCheckpoint") or saver.monitor is None:
            continue
        saver.best_k_models = {
            path: torch.full_like(score, _worst(saver), dtype=torch.float32)
            for path, score in saver.best_k_models.items()
        }
        saver.kth_value = torch.tensor(_worst(saver))
        if withdraw:
            saver.best_model_path, saver.best_model_score = "", None


def restart_patience(trainer: Any) -> None:
    for stopper in trainer.early_stopping_callbacks:
        stopper.best_score, stopper.wait_count = torch.tensor(_worst(stopper)), 0


def _worst(callback: Any) -> float:
    return torch.inf if callback.mode == "min" else -torch.inf
