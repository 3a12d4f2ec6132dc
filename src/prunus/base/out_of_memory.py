"""Report a lack of memory as that, whichever handler has taken it for a fault of the model."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from prunus.base.errors import PrunusError

_seen: ContextVar[list[str] | None] = ContextVar("out_of_memory", default=None)


class OutOfMemory(PrunusError, torch.OutOfMemoryError):
    """Code that retries on torch's error retries on this too."""


def note_if_out_of_memory(error: BaseException) -> None:
    """For a handler that goes on after ``error``, or that raises another in its place."""
    seen, cause = _seen.get(), lack_of_memory(error)
    if seen is not None and cause is not None:
        seen.append(str(cause).partition("\n")[0])


def require_memory() -> None:
    if seen := _seen.get():
        raise OutOfMemory(
            "Ran out of memory, and nothing was changed. Use smaller batches or a lower "
            f"max_memory, or stream the model (--stream, or prunus.streaming).\n{seen[0]}"
        )


@contextmanager
def reporting_out_of_memory() -> Iterator[None]:
    token = _seen.set([])
    try:
        yield
        require_memory()
    except OutOfMemory:
        raise
    except Exception as error:
        note_if_out_of_memory(error)
        release_frames(error)
        require_memory()
        raise
    finally:
        _seen.reset(token)


def release_frames(error: BaseException) -> None:
    """A traceback holds the tensors that filled the memory."""
    for each in _chain(error) if lack_of_memory(error) else ():
        traceback.clear_frames(each.__traceback__)


def _chain(error: BaseException) -> list[BaseException]:
    found = [error]
    while (earlier := found[-1].__cause__) is not None and earlier not in found:
        found.append(earlier)
    return found


def lack_of_memory(error: BaseException) -> BaseException | None:
    """The failed allocation that led to this error, if one did."""
    return next(filter(_is_out_of_memory, _chain(error)), None)


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # The allocators of MPS and of the CPU have no error type of their own.
    words = ("MPS backend out of memory", "DefaultCPUAllocator:")
    return type(error) is RuntimeError and any(each in str(error) for each in words)
