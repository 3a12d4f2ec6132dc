"""A pruning callback for the ``Trainer`` of transformers."""

from __future__ import annotations

import os
import warnings
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.checkpoint import tensors
from prunus.libraries.dense import dense_settings
from prunus.surgery import history
from prunus.training.callbacks import ScheduledCallback, advance, figures, warn_unfinished
from prunus.training.optimizers import DEEPSPEED
from prunus.training.options import explains_options
from prunus.training.restoring import EDITS, edits_of, read_file, restore

__all__ = ["PruningCallback", "load_checkpoint"]

STATE = "prunus_pruner.pt"

Model = TypeVar("Model", bound=nn.Module)


def load_checkpoint(folder: str | os.PathLike[str], model: Model) -> Model:
    """Resize a freshly built model, load the weights of a Trainer's checkpoint, and return it.

    Args:
        folder: A ``checkpoint-N`` folder of a run with ``PruningCallback``.
        model: A model of the dense shapes, or one that this run has pruned less far.
    """
    path = Path(folder).expanduser()
    edits = read_file(path / STATE, EDITS)[EDITS]
    restore(model, edits, tensors.read(sorted(path.glob("model*.safetensors"))))
    return model


@explains_options
class PruningCallback(ScheduledCallback, require("transformers").TrainerCallback):  # type: ignore[misc]
    """A ``prunus.GradualPruner`` for the ``Trainer``. Pass it to the ``Trainer``'s constructor.

    A float ``start`` or ``end`` is a share of the run, and they default to 0.1 and 0.6.

    Args:
        example: One input as for ``prunus.prune``. By default, two rows of the training set.
        interval: Whether steps are those of the optimizer, or epochs.
    """

    _waiting: dict[str, Tensor] | None = None
    _hook: Any = None

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if self._options.resizes and model is not None:
            self._hook = model.register_load_state_dict_pre_hook(self._set_aside)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        model = parts["model"]
        if args.deepspeed:
            raise PrunusError(DEEPSPEED)
        if self._hook is not None:
            self._hook.remove()
        if self.pruner is not None:
            self.pruner.remove()
        waiting, self._waiting = self._waiting or {}, None
        saved = _saved_state(args, state) if state.global_step else None
        if saved is None and _misfits(model, waiting):
            raise PrunusError(
                f"The weights that were loaded have other shapes, and no {STATE} says how they "
                "were cut. Name the folder in TrainingArguments(resume_from_checkpoint=...) too."
            )
        needs_example = self._example is None and self._options.removes_units
        self.pruner = self._build(
            model,
            parts["optimizer"],
            state.num_train_epochs if self._by_epoch else state.max_steps,
            saved,
            _small_batch(parts["train_dataloader"]) if needs_example else None,
            self._options.copies,
        )
        if saved is not None and waiting:
            model.load_state_dict(waiting, strict=False)
        if self._options.resizes and hasattr(type(model), "save_pretrained"):
            _stop_saving_dense(model)
            own = vars(model).get("save_pretrained")
            model.save_pretrained = partial(_save_with_dense_config, model, own)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # An epoch ends here rather than in on_epoch_end, so that a checkpoint includes its event.
        steps = int(state.epoch) if self._by_epoch else state.global_step
        if self.pruner is not None and not self.pruner.done:
            control.should_log |= advance(self.pruner, steps)
            _forget_best(state)
        elif self.pruner is not None:
            advance(self.pruner, steps)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self.pruner is not None:
            for record in (logs, *state.log_history[-1:]):
                record.update(figures(self.pruner))

    def on_save(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if self.pruner is None:
            return
        folder = _checkpoint(args, state)
        saved = {
            "step": state.global_step,
            "pruner": self.pruner.state_dict(),
            EDITS: edits_of(model),
        }
        if args.should_save:
            torch.save(saved, folder / f"{STATE}.part")
            (folder / f"{STATE}.part").replace(folder / STATE)

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        _stop_saving_dense(model)
        if self.pruner is None:
            return
        self.pruner.remove()
        if not self.pruner.done:
            _forget_best(state)
            warn_unfinished(self.pruner.figures)

    def _set_aside(self, model: nn.Module, weights: dict[str, Tensor], *_: Any) -> None:
        """The Trainer loads the weights before a callback can know that it resumes."""
        self._waiting = dict(weights)
        weights.update(_misfits(model, weights))


def _forget_best(state: Any) -> None:
    """Earlier checkpoints are better only by being denser. This restarts early stopping too."""
    state.best_metric = state.best_global_step = state.best_model_checkpoint = None


def _save_with_dense_config(model: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    """A stock config may refuse the pruned widths, and the edits start from the dense ones."""
    with dense_settings(model, history(model)):
        return (own or partial(type(model).save_pretrained, model))(*args, **kwargs)


def _stop_saving_dense(model: Any) -> None:
    present: Any = vars(model).get("save_pretrained")
    if getattr(present, "func", None) is _save_with_dense_config:
        del model.save_pretrained
        if own := present.args[1]:
            model.save_pretrained = own


def _misfits(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The model's own tensors, where the weights have other shapes."""
    own = model.state_dict() if weights else {}
    return {name: x for name, x in own.items() if weights.get(name, x).shape != x.shape}


def _saved_state(args: Any, state: Any) -> dict[str, Any] | None:
    named = args.resume_from_checkpoint
    folders = [Path(named)] if isinstance(named, str) else []
    for file in (folder / STATE for folder in (*folders, _checkpoint(args, state))):
        saved = read_file(file, "pruner") if file.is_file() else {}
        if saved.get("step") == state.global_step:
            return dict(saved["pruner"])
    warnings.warn(f"Found no {file}, so pruning starts afresh from this step.", stacklevel=2)
    return None


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


def _small_batch(loader: Any) -> Any:
    """Not through the loader, whose sampler would count it as an epoch."""
    return loader.collate_fn(list(islice(loader.dataset, 2)))
