"""Lightning checkpoints that carry the model's edits, and so load into a freshly built one."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from torch import nn

from prunus.base.attributes import write
from prunus.lightning.companions import TrainerCopies
from prunus.surgery import history
from prunus.training.callbacks import ScheduledCallback
from prunus.training.copies import Copies
from prunus.training.restoring import EDITS, edits_of, read_file, restore

Model = TypeVar("Model", bound=nn.Module)


def resize(model: nn.Module, checkpoint: Mapping[str, Any]) -> None:
    """Give the model the checkpoint's shapes. Call it in ``on_load_checkpoint``.

    Args:
        model: A model of the dense shapes, or one that the run has pruned less far.
        checkpoint: What Lightning passes to that hook.
    """
    restore(model, checkpoint.get(EDITS))


def load_checkpoint(path: str | os.PathLike[str], model: Model) -> Model:
    """Resize a freshly built model, load the checkpoint's weights into it, and return it.

    Args:
        path: A checkpoint that Lightning wrote.
        model: A model of the dense shapes, or one that the run has pruned less far.
    """
    checkpoint = read_file(path, "state_dict")
    restore(model, checkpoint.get(EDITS), checkpoint["state_dict"])
    return model


def follow_checkpoints(model: nn.Module) -> None:
    """Extend the module's own hooks: a callback's run too late to load, and not for every save."""
    for name, extra in ("on_load_checkpoint", _resize_with_copies), ("on_save_checkpoint", _record):
        hook = vars(model).get(name)
        if getattr(hook, "func", None) is not _extended:
            own = hook or partial(getattr(type(model), name), model)
            setattr(model, name, partial(_extended, model, extra, own))


def _extended(
    model: nn.Module, extra: Callable[..., None], own: Callable[..., None], checkpoint: Any
) -> None:
    extra(model, checkpoint)
    own(checkpoint)


def _resize_with_copies(model: Any, checkpoint: Mapping[str, Any]) -> None:
    """The callbacks load their averages next, in an order that is not ours to choose."""
    resize(model, checkpoint)
    trainer = model._trainer
    for callback in trainer.callbacks if trainer and trainer.state.fn == "fit" else ():
        if isinstance(callback, ScheduledCallback):
            given = TrainerCopies(trainer, callback._options.copies)
            Copies(model, given, required=False).resize()


def _record(model: nn.Module, checkpoint: dict[str, Any]) -> None:
    checkpoint[EDITS] = edits_of(model)
    # load_from_checkpoint builds the model from these, and the edits start from the dense one.
    settings = checkpoint.get("hyper_parameters", {})
    for edit in history(model).attributes:
        module, path = edit.attribute
        if (module, path[0]) == ("", "_hparams") and path[1] in settings:
            settings[path[1]] = copy.deepcopy(settings[path[1]])
            write(settings, path[1:], edit.old)
