"""Run a model on several batches at once, one step at a time.

Python can only pause in the middle of arbitrary code by giving it a thread. Just one of the threads
runs at any moment, so the order of everything is defined.
"""

from __future__ import annotations

import contextvars
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.running import Watcher
from prunus.base.state import contents_of, refill
from prunus.base.stream.paging import pager
from prunus.base.stream.state import current_stream
from prunus.calibration.data import Batch
from prunus.calibration.layers import Layer
from prunus.calibration.watching import LayerWatcher, Use, View, WeightOverlay


class _Stop(BaseException):
    """Unwinds a paused call, past any ``except Exception`` in the model."""


class PausingThread(threading.Thread):
    """One batch's call of the model, which hands control back wherever it calls ``pause``."""

    def __init__(self, model: nn.Module, batch: Batch, guard: Watcher) -> None:
        super().__init__(daemon=True)
        self.model, self.batch, self.guard = model, batch, guard
        self.watcher: AbstractContextManager[Any] = nullcontext()
        self.masks: list[Tensor] = []
        self.is_finished = False
        self._error: BaseException | None = None
        self._is_cancelled = False
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._settings = _thread_settings()
        self._variables = contextvars.copy_context()

    def advance(self) -> None:
        """Run to the next pause, or to the end."""
        if self.ident is None:
            self.start()
        self._go.release()
        self._paused.acquire()
        if self._error is not None:
            if not isinstance(self._error, Exception):
                raise self._error
            raise self.batch.rejected(self._error) from self._error

    def pause(self) -> None:
        self._paused.release()
        self._wait()

    def cancel(self) -> None:
        self._is_cancelled = True
        if self.ident is not None:
            self._go.release()
            self.join()

    def run(self) -> None:
        try:
            self._wait()
            with self._settings(), torch.no_grad(), self.guard, self.watcher:
                self._call()
                # Leaving a mode resets flags that all threads share, so they leave in order.
                self.pause()
        except _Stop:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self.is_finished = True
            self._paused.release()

    def _call(self) -> None:
        try:
            self._variables.run(self.batch.call, self.model)
        except Exception as error:
            self._error = error
        self.is_finished = True

    def _wait(self) -> None:
        if not self._is_cancelled:
            self._go.acquire()
        if self._is_cancelled:
            raise _Stop


def note_masks(masks: list[Tensor]) -> None:
    """For ``reporting_padding``: each thread keeps those of its own batch."""
    thread = threading.current_thread()
    if isinstance(thread, PausingThread):
        thread.masks = masks


class BatchThread(PausingThread):
    """Pauses before each layer that is not ``done``. ``at`` is None unless it waits at one."""

    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        weights: WeightOverlay,
        layers: Mapping[str, Layer],
        done: set[View],
        guard: Watcher,
    ) -> None:
        super().__init__(model, batch, guard)
        self.done = done
        self.watcher = self.watch(weights, layers)
        self.at: Use | None = None

    def watch(self, weights: WeightOverlay, layers: Mapping[str, Layer]) -> LayerWatcher:
        return LayerWatcher(weights, layers, self._on_layer)

    def wait_at(self, use: Use) -> None:
        self.at = use
        try:
            self.pause()
        finally:
            self.at = None

    def is_at(self, view: View) -> bool:
        return self.at is not None and self.at.view == view

    def inputs(self, part: int) -> tuple[Tensor, tuple[int, ...]]:
        """What one part of the next layer takes as (*positions, *features), and the positions."""
        assert self.at
        parts, shape = self.at.layer.inputs(self.at.activation, self.at.ends)
        x = parts[part] if shape else parts[part][None]
        return x, tuple(x.shape[: max(len(shape), 1)])

    def _on_layer(self, use: Use, run: Callable[[], Tensor]) -> Tensor:
        # An input of the wrong width goes straight on, for the model to reject.
        if use.view not in self.done and use.fits():
            self.wait_at(use)
        return run()


class ThreadFields:
    """Gives each thread its own view of what ``forward`` stores on the modules."""

    def __init__(self, model: nn.Module) -> None:
        holders: list[Any] = [vars(module) for module in model.modules()]
        holders += [each for d in holders for each in d.values() if isinstance(each, dict | list)]
        self._clean = [(holder, contents_of(holder)) for holder in holders]
        self._written: list[tuple[Any, list[Any]]] = []
        self._saved: dict[PausingThread, list[list[Any]]] = {}

    @contextmanager
    def of(self, thread: PausingThread, search: bool) -> Iterator[None]:
        """The first thread to run a stretch of the model shows what that stretch writes."""
        saved = self._saved.get(thread, [])
        for index, (holder, first) in enumerate(self._written):
            refill(holder, saved[index] if index < len(saved) else first)
        yield
        if search:
            same = [_is_same(holder, first) for holder, first in self._clean]
            self._written += [
                pair for pair, kept in zip(self._clean, same, strict=True) if not kept
            ]
            self._clean = list(itertools.compress(self._clean, same))
        self._saved[thread] = [contents_of(holder) for holder, _ in self._written]


def _is_same(holder: Any, contents: list[Any]) -> bool:
    if len(holder) != len(contents):
        return False
    if isinstance(holder, dict):
        return all(a is b for a, (_, b) in zip(holder.values(), contents, strict=True))
    return all(a is b for a, b in zip(holder, contents, strict=True))


def _thread_settings() -> Callable[[], ExitStack]:
    """What torch keeps for each thread, to be set up again in another."""
    device, threads = torch.get_default_device(), torch.get_num_threads()
    streamed = current_stream()
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    kinds = [kind for kind in ("cpu", "cuda", "mps", "xpu") if torch.is_autocast_enabled(kind)]
    autocasts = [(kind, torch.get_autocast_dtype(kind)) for kind in kinds]

    def enter() -> ExitStack:
        stack = ExitStack()
        stack.enter_context(pager(streamed))
        torch.set_num_threads(threads)
        if stream is not None:
            torch.cuda.set_stream(stream)
        if device.type != "cpu":
            stack.enter_context(device)
        for kind, dtype in autocasts:
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        return stack

    return enter
