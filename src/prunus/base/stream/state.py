"""The folder in which a streamed run keeps what memory cannot hold."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import UntypedStorage

from prunus.base.errors import PrunusError

LOCK, STEPS, SCRATCH = "prunus.lock", "prunus-steps", "prunus-scratch"

_current: ContextVar[Stream | None] = ContextVar("stream", default=None)


@dataclass
class Stream:
    folder: Path
    device: torch.device  # where the heavy operators run. Every tensor stays on the host.
    # The large storages that operators have made and that are still in memory, oldest first.
    resident: weakref.WeakValueDictionary[int, UntypedStorage] = field(
        default_factory=weakref.WeakValueDictionary
    )
    mapped: weakref.WeakSet[UntypedStorage] = field(default_factory=weakref.WeakSet)
    freed: int = 0  # bytes, since memory was last handed back to the system
    is_working: bool = False  # on one layer, whose matrices must not go to disk meanwhile

    @property
    def steps(self) -> Path:
        return self.folder / STEPS

    @property
    def scratch(self) -> Path:
        return self.folder / SCRATCH


def current_stream() -> Stream | None:
    return _current.get()


@contextmanager
def opened_stream(folder: Path | None, device: torch.device) -> Iterator[Stream]:
    """Finished steps stay in ``folder`` if the block fails. Without one, nothing outlives it."""
    if current_stream():
        raise PrunusError("A streamed run is under way already. Use one streaming block.")
    place = _temporary() if folder is None else _claimed(folder)
    with place as path:
        stream = Stream(path, device)
        shutil.rmtree(stream.scratch, ignore_errors=True)  # of a run that was killed
        stream.scratch.mkdir(exist_ok=True)
        stream.steps.mkdir(exist_ok=True)
        token = _current.set(stream)
        try:
            yield stream
            shutil.rmtree(stream.steps, ignore_errors=True)
        finally:
            _current.reset(token)
            shutil.rmtree(stream.scratch, ignore_errors=True)
            with suppress(OSError):
                stream.steps.rmdir()


@contextmanager
def _temporary() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="prunus-", ignore_cleanup_errors=True) as name:
        yield Path(name)


@contextmanager
def _claimed(folder: Path) -> Iterator[Path]:
    path = folder.expanduser().resolve()
    is_new, lock = not path.exists(), FileLock(path / LOCK, timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        is_ours = is_new or (path / STEPS).exists()
        lock.acquire()
    except Timeout as error:
        raise PrunusError(f"Another run is streaming through {folder}. Wait for it.") from error
    except OSError as error:
        raise PrunusError(f"Cannot stream through {folder}: {error}. Choose another.") from error
    try:
        yield path
    finally:
        lock.release()
        with suppress(OSError):
            (path / LOCK).unlink(missing_ok=True)
            if is_ours:
                path.rmdir()


@contextmanager
def writing_to(stream: Stream) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DiskFailed(
            f"Cannot write to {stream.folder}: {error}. Nothing was changed. Make room, and run "
            "this again: it resumes."
        ) from error


class DiskFailed(BaseException):
    """Passes every handler that would blame the model. ``paging`` makes it a ``PrunusError``."""
