"""Run a model on several batches at once, one step at a time.

Python can only pause in the middle of arbitrary code by giving it a thread. Just one of the threads
runs at any moment, so the order of everything is defined.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from prunus.calibration.data import Batch
from prunus.calibration.layers import Layer
from prunus.calibration.watching import LayerWatcher, Use, View, Weights
from prunus.running import Watcher


class _Stop(BaseException):
    """Unwinds a paused call, past any ``except Exception`` in the model."""


class Lane(threading.Thread):
    """One batch's call of the model, which pauses before each layer that is not ``done``."""

    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        weights: Weights,
        layers: Mapping[str, Layer],
        done: set[View],
        guard: Watcher,
    ) -> None:
        super().__init__(daemon=True)
        self.model, self.batch, self.done, self.guard = model, batch, done, guard
        self.watcher = LayerWatcher(weights, layers, self._on_layer)
        self.at: Use | None = None
        self.masks: list[Tensor] = []
        self._error: BaseException | None = None
        self._is_cancelled = False
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._settings = _thread_settings()
        self._variables = contextvars.copy_context()

    def advance(self) -> None:
        """Run to the next pause, or to the end, where ``at`` is None."""
        if self.ident is None:
            self.start()
        self._go.release()
        self._paused.acquire()
        if self._error is not None:
            if not isinstance(self._error, Exception):
                raise self._error
            raise self.batch.rejected(self._error) from self._error

    def cancel(self) -> None:
        self._is_cancelled = True
        if self.ident is not None:
            self._go.release()
            self.join()

    def run(self) -> None:
        try:
            self._wait()
            with self._settings(), torch.no_grad(), self.guard, self.watcher:
                self._variables.run(self.batch.call, self.model)
        except _Stop:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self.at = None
            self._paused.release()

    def _on_layer(self, use: Use, run: Callable[[], Tensor]) -> Tensor:
        if use.view not in self.done:
            self.at = use
            self._paused.release()
            self._wait()
        return run()

    def _wait(self) -> None:
        if not self._is_cancelled:
            self._go.acquire()
        if self._is_cancelled:
            raise _Stop


def _thread_settings() -> Callable[[], ExitStack]:
    """What torch keeps for each thread, to be set up again in another."""
    device, threads = torch.get_default_device(), torch.get_num_threads()
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    kinds = [kind for kind in ("cpu", "cuda", "mps", "xpu") if torch.is_autocast_enabled(kind)]
    autocasts = [(kind, torch.get_autocast_dtype(kind)) for kind in kinds]

    def enter() -> ExitStack:
        stack = ExitStack()
        torch.set_num_threads(threads)
        if stream is not None:
            torch.cuda.set_stream(stream)
        if device.type != "cpu":
            stack.enter_context(device)
        for kind, dtype in autocasts:
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        return stack

    return enter
