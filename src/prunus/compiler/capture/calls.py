"""What a call is made of, apart from the values of its tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from prunus.compiler import private
from prunus.compiler.capture.trees import Outline

AutocastState = tuple[tuple[str, torch.dtype], ...]


class TensorKind(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    rank: int
    in_object: bool


class CallSignature(NamedTuple):
    """Calls with one signature differ only in their numbers: sizes, floats and counters."""

    path: str
    """Where in the model the called module is."""
    method: str
    outline: Outline
    tensors: tuple[tuple[torch.dtype, torch.device, int, bool], ...]
    has_objects: bool
    threads: int
    autocast: AutocastState
    default_dtype: torch.dtype

    def tensor_positions(self) -> list[tuple[TensorKind, range]]:
        """Each tensor's kind, and where its sizes are among the call's numbers."""
        found, start = [], 0
        for kind in map(TensorKind._make, self.tensors):
            found.append((kind, range(start, start + kind.rank)))
            start += kind.rank
        return found

    def count_sizes(self) -> int:
        return sum(TensorKind._make(kind).rank for kind in self.tensors)


@dataclass(frozen=True)
class TraceRequest:
    """A call to trace. It holds no tensor, so the caller may go on meanwhile."""

    signature: CallSignature
    numbers: Sequence[Any]
    """The tensors' sizes, the arguments' numbers, and the values of ``model_floats``."""
    model_floats: tuple[str, ...]
    """The paths of the model's floats that have changed before."""
    dynamic: frozenset[int] = frozenset()
    """The positions of the numbers that the graph should take as inputs."""
    equal: tuple[tuple[int, ...], ...] = ()
    """Groups of dynamic positions that may be assumed equal, which makes tracing faster."""


def autocast_state() -> AutocastState:
    if not private.is_autocasting():
        return ()
    accelerator = torch.accelerator.current_accelerator()
    devices = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    enabled = filter(torch.is_autocast_enabled, devices)
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


@contextmanager
def autocasting(state: AutocastState, *, enabled: bool = True) -> Iterator[None]:
    with ExitStack() as stack:
        for device, dtype in state:
            stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
        yield


def without_autocast() -> AbstractContextManager[None]:
    """A call is traced with autocast on. Its graph then has the casts, and runs with it off."""
    return autocasting(autocast_state(), enabled=False)
