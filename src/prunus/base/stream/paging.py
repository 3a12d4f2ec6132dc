"""Keep a streamed run's tensors in files, and send its heavy operators to an accelerator.

A checkpoint's weights are mapped from their files, so the system reads each when it is used and
drops it when memory is short. Here the same goes for all that a run makes, be it weights or
activations: past a limit, the oldest storages move to mapped files, under the tensors that use
them. So no verb has to know, and each computes what it would in memory.
"""

from __future__ import annotations

import ctypes
import platform
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from prunus.base.errors import PrunusError
from prunus.base.nested import leaves, map_leaves
from prunus.base.private import DispatchMode, OpOverload, memory_of, schema, storage_id, swap_memory
from prunus.base.stream.state import DiskFailed, Stream, current_stream, writing_to

RESIDENT_BYTES = 64 << 20  # beside the newest few, which are about to be used
NEWEST = 6
TRIM_BYTES = 32 << 20  # that go to disk between two calls of _trim
SMALLEST = 64 << 10  # bytes that are worth a file
MOST_FILES = 40_000  # Linux maps 65,530 by default
HEAVY = frozenset(
    {"mm", "bmm", "addmm", "addmm_", "baddbmm", "matmul", "linear", "einsum"}
    | {"convolution", "conv1d", "conv2d", "conv3d"}
    | {"linalg_cholesky_ex", "cholesky_solve", "cholesky_inverse", "linalg_solve_triangular"}
)
LEAST_ELEMENTS = 1 << 16  # of an operator's largest operand, to be worth the trip to a device


@contextmanager
def paging() -> Iterator[None]:
    """Does nothing unless a run is streaming."""
    try:
        with pager(current_stream()):
            yield
    except DiskFailed as error:
        raise PrunusError(str(error)) from error.__cause__


def pager(stream: Stream | None) -> AbstractContextManager[Any]:
    """For one thread."""
    return _Pager(stream) if stream else nullcontext()


@contextmanager
def in_memory() -> Iterator[None]:
    """Nothing moves to disk during this block, which works on one layer."""
    stream = current_stream()
    if stream is None or stream.is_working:
        yield
        return
    stream.is_working = True
    try:
        yield
    finally:
        stream.is_working = False


def page_out(stream: Stream, storage: UntypedStorage) -> None:
    # One that cannot be resized is mapped already, or numpy points into it.
    if not storage.resizable() or storage.nbytes() < SMALLEST or len(stream.mapped) >= MOST_FILES:
        return
    path = stream.scratch / uuid.uuid4().hex
    with writing_to(stream):
        # Written and not copied into the mapping, where a full disk would kill the process.
        path.write_bytes(memory_of(storage))
        mapped: Any = UntypedStorage.from_file(str(path), True, storage.nbytes())
        swap_memory(storage, mapped)
    stream.mapped.add(storage)
    with suppress(OSError):  # the space returns when the storage dies. Windows waits for the end.
        path.unlink()
    stream.freed += storage.nbytes()
    if stream.freed > TRIM_BYTES:
        stream.freed = 0
        _trim()


def _trim() -> None:
    """glibc keeps freed memory that lies between small blocks, which would add up with depth."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class _Pager(DispatchMode):
    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.stream = stream

    def dispatch(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.stream.device.type != "cpu" and _is_heavy(func, args):
            result = self._on_device(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if new := [each for each in leaves(result, Tensor) if _is_large(each)]:
            self._admit(new, leaves((args, kwargs), Tensor), func)
        return result

    def _on_device(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        moved, named = map_leaves((args, kwargs), Tensor, lambda x: x.to(self.stream.device))
        result = func(*moved, **named)
        if schema(func).is_mutable:
            return args[0].copy_(result)
        return map_leaves(result, Tensor, Tensor.cpu)

    def _admit(self, results: list[Tensor], operands: list[Tensor], func: OpOverload) -> None:
        stream, known = self.stream, {storage_id(tensor) for tensor in operands}
        new = {storage_id(x): x.untyped_storage() for x in results if storage_id(x) not in known}
        stream.resident.update(new)
        # A kernel that allocates its result may hold pointers to its operands.
        is_filled = _name(func) == "copy_" or (new and operands and "empty" not in _name(func))
        if stream.is_working or not is_filled:
            return
        older = list(stream.resident.items())[:-NEWEST]
        excess = sum(storage.nbytes() for _, storage in older) - RESIDENT_BYTES
        for key, storage in older:
            if excess <= 0:
                break
            excess -= storage.nbytes()
            del stream.resident[key]
            page_out(stream, storage)


@cache
def _name(func: OpOverload) -> str:
    return str(schema(func).name).removeprefix("aten::")


def _is_large(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided
    return is_plain and tensor.nbytes >= SMALLEST


def _is_heavy(func: OpOverload, args: tuple[Any, ...]) -> bool:
    if _name(func) not in HEAVY or any(argument.is_out for argument in schema(func).arguments):
        return False
    operands = leaves(args, Tensor)
    is_movable = all(x.is_cpu and x.layout == torch.strided for x in operands)
    is_movable &= all(x.dtype != torch.float64 for x in operands)  # which MPS lacks
    is_movable &= all(type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ for x in operands)
    return is_movable and max(x.numel() for x in operands) >= LEAST_ELEMENTS
