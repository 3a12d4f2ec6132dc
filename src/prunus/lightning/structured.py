"""``StructuredPruning``: the model really shrinks as it trains."""

from __future__ import annotations

from typing import Any

from prunus.lightning.base import Misconfiguration, PrunerCallback, configuring
from prunus.lightning.checkpoints import follow_checkpoints
from prunus.lightning.companions import TrainerCopies, restart_patience
from prunus.training.callbacks import ScheduledCallback, advance, warn_unfinished
from prunus.training.options import explains_options


@explains_options
class StructuredPruning(ScheduledCallback, PrunerCallback):
    """A ``prunus.GradualPruner`` for Lightning's ``Trainer``.

    A float ``start`` or ``end`` is a share of the run, and they default to 0.1 and 0.6.

    Args:
        example: One input as for ``prunus.prune``. By default, ``example_input_array``.
        interval: Whether steps are those of the optimizer, or epochs.
    """

    __init__ = configuring()(ScheduledCallback.__init__)
    _loaded: dict[str, Any] | None = None
    _module: Any = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and self._spawns(trainer) and self._options.resizes:
            raise Misconfiguration(
                "Spawned or forked processes cannot hand a shrunk model back to this one. "
                "Use strategy='ddp'."
            )
        follow_checkpoints(pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        state = self._loaded
        if state is None and self.pruner is not None and self._module is pl_module:
            state = self.state_dict()  # a second fit goes on where the first stopped
        with configuring():
            self.pruner = self._build(
                pl_module,
                list(trainer.optimizers),
                self._length(trainer),
                state,
                trainer.precision_plugin.convert_input(pl_module.example_input_array),
                TrainerCopies(trainer, self._options.copies),
            )
        self._loaded, self._module = None, pl_module
        self._scores_count = bool(state and state.get("scores_count"))
        if self._by_epoch:  # a run that resumes after an epoch's last batch skips its end
            self._advance(trainer, trainer.current_epoch)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if not self._by_epoch:
            self._advance(trainer, trainer.global_step)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._by_epoch:
            self._advance(trainer, trainer.current_epoch + 1)
        self._log_figures(pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.pruner is not None and not self.pruner.done:
            self._outdate_scores(trainer, withdraw=True)
            warn_unfinished(self.pruner.figures)

    def state_dict(self) -> dict[str, Any]:
        if self._loaded or self.pruner is None:
            return self._loaded or {}
        return self.pruner.state_dict() | {"scores_count": self._scores_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def _advance(self, trainer: Any, steps: int) -> None:
        if self.pruner is not None and advance(self.pruner, steps):
            self._outdate_scores(trainer, withdraw=True)

    def _outdate_scores(self, trainer: Any, withdraw: bool = False) -> None:
        super()._outdate_scores(trainer, withdraw)
        restart_patience(trainer)

    def _length(self, trainer: Any) -> float:
        if self._by_epoch:
            return float(trainer.max_epochs or -1)
        # Lightning counts the step of each optimizer.
        each = len(trainer.optimizers) if trainer.max_steps == -1 else 1
        return float(trainer.estimated_stepping_batches * each)
