"""``StructuredPruning``: the model really shrinks as it trains."""

from __future__ import annotations

from typing import Any

from prunus.lightning.base import Misconfiguration, PrunerCallback, configuring
from prunus.lightning.checkpoints import follow_checkpoints
from prunus.training.callbacks import PrunerArguments, advance


class StructuredPruning(PrunerCallback):
    """Takes the options of ``prunus.GradualPruner``, counted in optimizer steps or in epochs.

    The example defaults to the module's ``example_input_array``. ``start`` and ``end`` may be
    shares of the run, and default to 0.1 and 0.6.
    """

    def __init__(self, example: Any = None, *, interval: str = "step", **options: Any) -> None:
        with configuring():
            self._recipe = PrunerArguments(example, interval, options)
        self._loaded: dict[str, Any] | None = None
        self._module: Any = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and self._spawns(trainer) and self._recipe.options.resizes:
            raise Misconfiguration(
                "Spawned or forked processes cannot hand a shrunk model back to this one. "
                "Use strategy='ddp'."
            )
        follow_checkpoints(pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        state = self._loaded
        if state is None and self.pruner is not None and self._module is pl_module:
            state = self.pruner.state_dict()  # a second fit goes on where the first stopped
        with configuring():
            self.pruner = self._recipe.build(
                pl_module,
                list(trainer.optimizers),
                self._length(trainer),
                state,
                trainer.precision_plugin.convert_input(pl_module.example_input_array),
            )
        self._loaded, self._module = None, pl_module
        if self._recipe.by_epoch:  # a run that resumes after an epoch's last batch skips its end
            advance(self.pruner, trainer.current_epoch)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if self.pruner is not None and not self._recipe.by_epoch:
            advance(self.pruner, trainer.global_step)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self.pruner is not None and self._recipe.by_epoch:
            advance(self.pruner, trainer.current_epoch + 1)
        self._log_figures(pl_module)

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or ({} if self.pruner is None else self.pruner.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def _length(self, trainer: Any) -> float:
        if self._recipe.by_epoch:
            return float(trainer.max_epochs or -1)
        # Lightning counts the step of each optimizer.
        each = len(trainer.optimizers) if trainer.max_steps == -1 else 1
        return float(trainer.estimated_stepping_batches * each)
