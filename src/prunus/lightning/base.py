"""Lightning comes as two packages, each of which accepts only its own classes."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.lightning.companions import is_a, outdate_checkpoints
from prunus.training.callbacks import figures
from prunus.training.pruner import GradualPruner

_PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
] or [require("lightning.pytorch")]

if TYPE_CHECKING:
    _CALLBACKS = _ERRORS = ()
else:
    _CALLBACKS = [package.Callback for package in _PACKAGES]
    _ERRORS = [package.utilities.exceptions.MisconfigurationException for package in _PACKAGES]


class Misconfiguration(PrunusError, *_ERRORS):  # type: ignore[misc]
    """Caught as a ``PrunusError`` and as Lightning's own ``MisconfigurationException``."""


@contextmanager
def configuring() -> Iterator[None]:
    try:
        yield
    except PrunusError as error:
        raise Misconfiguration(str(error)) from error


class PrunerCallback(*_CALLBACKS):  # type: ignore[misc]
    """Owns the pruner of the present run, and logs its figures.

    A denser model scores better, so scores count only from the first that follows the last event.
    """

    pruner: GradualPruner | None = None
    _scores_count = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        hiding = "FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy"
        if stage == "fit" and is_a(trainer.strategy, *hiding):
            raise Misconfiguration(
                f"{type(trainer.strategy).__name__} flattens the parameters, which hides their "
                "shapes. Use strategy='ddp', or ModelParallelStrategy for FSDP2."
            )

    @staticmethod
    def _spawns(trainer: Any) -> bool:
        """The parent then takes back only the weights whose names and shapes it already has."""
        return getattr(trainer.strategy, "_start_method", "popen") != "popen"

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._before_scoring(trainer, is_fresh=not trainer.enable_validation)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._before_scoring(trainer, is_fresh=True)

    def _before_scoring(self, trainer: Any, is_fresh: bool) -> None:
        """``is_fresh`` says that the monitored metric is about to be measured anew."""
        if not self._scores_count:
            self._outdate_scores(trainer)
            self._scores_count = is_fresh and self.pruner is not None and self.pruner.done

    def _outdate_scores(self, trainer: Any, withdraw: bool = False) -> None:
        self._scores_count = False
        outdate_checkpoints(trainer, withdraw)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self.pruner is not None:
            self.pruner.remove()

    def _log_figures(self, pl_module: Any) -> None:
        if self.pruner is not None:
            pl_module.log_dict(figures(self.pruner), sync_dist=True, batch_size=1)
