"""Models read values that do not depend on their weights: masks, positions, lengths.

Meta tensors hold none, so those values are computed on the CPU beside them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from prunus.base.nested import leaves, map_leaves
from prunus.base.private import OpOverload
from prunus.base.running import Watcher, written
from prunus.libraries.patches import autocast_on_meta

MAX_BYTES = 4 << 20
META, CPU = torch.device("meta"), torch.device("cpu")


class MetaValues:
    """Under ``following``, a small meta tensor made from constants and real ones can be read."""

    def __init__(self) -> None:
        self._values = _Values()

    @contextmanager
    def following(self) -> Iterator[None]:
        with autocast_on_meta(), _Literals(), self._values:
            yield


class _Literals(TorchFunctionMode):
    """Python's numbers and lists become meta tensors with no operator that shows their values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            if not _on_meta(args):
                return func(*args, **kwargs | {"device": CPU}).to(META)
        elif func is Tensor.__getitem__ and args[0].is_meta and isinstance(args[1], tuple):
            index = (torch.tensor(x, device=CPU) if _is_numbers(x) else x for x in args[1])
            args = args[0], tuple(index)
        return func(*args, **kwargs)


def _is_numbers(index: Any) -> bool:
    return isinstance(index, list) and bool(index) and all(isinstance(x, int) for x in index)


class _Values(Watcher):
    def __init__(self) -> None:
        super().__init__()
        # By storage, so that views and writes need no care.
        self._real: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()

    def operate(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs, targets = _on_meta((args, kwargs)), written(func, args, kwargs)
        is_arbitrary = torch.Tag.nondeterministic_seeded in func.tags or "empty" in func.name()
        if is_arbitrary or any(x.untyped_storage() not in self._real for x in inputs):
            for tensor in _on_meta(targets):
                self._real.pop(tensor.untyped_storage(), None)
            return func(*args, **kwargs)
        real_args, real_kwargs = map_leaves((args, kwargs), (Tensor, torch.device), self._on_cpu)
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, NotImplementedError):
            if not inputs:
                raise
            # It returns a Python value or a CPU tensor, or its shape depends on the values.
            real = func(*real_args, **real_kwargs)
            if kwargs.get("device") == CPU:
                return real
            result = map_leaves(real, Tensor, lambda x: x.to(META))
        else:
            new = [x for x in _on_meta(result) if x.untyped_storage() not in self._real]
            if not (new or _on_meta(targets)) or any(_bytes(x) > MAX_BYTES for x in new):
                return result
            real = func(*real_args, **real_kwargs)
        for tensor, value in zip(leaves(result, Tensor), leaves(real, Tensor), strict=True):
            if _on_meta(tensor) and tensor.untyped_storage() not in self._real:
                self._real[tensor.untyped_storage()] = UntypedStorage(_bytes(tensor), device=CPU)
                self._on_cpu(tensor).copy_(value)
        return result

    def _on_cpu(self, item: Any) -> Any:
        if isinstance(item, Tensor) and item.is_meta:
            place = self._real[item.untyped_storage()], item.storage_offset()
            return torch.empty(0, dtype=item.dtype, device=CPU).set_(
                *place, item.shape, item.stride()
            )
        return CPU if isinstance(item, torch.device) and item == META else item


def _on_meta(value: Any) -> list[Tensor]:
    return [x for x in leaves(value, Tensor) if x.is_meta]


def _bytes(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes()
