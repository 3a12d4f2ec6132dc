"""Let values that are not in use wait on the host, so that a device holds the model only once."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import psutil
import torch
from torch import Tensor

from prunus.base.private import storage_id

HOST_RESERVE = 2 << 30  # bytes that parking leaves free

_kept: weakref.WeakValueDictionary[Hashable, Kept] = weakref.WeakValueDictionary()


def can_park(tensor: Tensor) -> bool:
    has_own_memory = tensor.device.type not in ("cpu", "meta", "mps")
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return has_own_memory and is_plain and tensor.layout == torch.strided


def parked(tensor: Tensor) -> Tensor:
    """The values on the host, if that has room for them and is worth it. Else the tensor itself."""
    if not can_park(tensor) or psutil.virtual_memory().available < tensor.nbytes + HOST_RESERVE:
        return tensor
    return tensor.detach().cpu()


class Kept:
    """A tensor's present storage, to go back to. All who keep the same one share this."""

    # Known once it is parked: the storage on the device, and where the tensor lay in it.
    _storage: weakref.ref[torch.UntypedStorage]
    _layout: tuple[Any, ...]

    def __init__(self, tensor: Tensor) -> None:
        self._values, self._device = tensor.detach(), tensor.device

    @staticmethod
    def of(tensor: Tensor) -> Kept:
        if not can_park(tensor):
            return Kept(tensor)
        return _kept.setdefault(_place(tensor), Kept(tensor))

    @staticmethod
    def park(tensor: Tensor) -> None:
        """Call this as the tensor is about to leave its storage."""
        kept = _kept.pop(_place(tensor), None) if _kept and can_park(tensor) else None
        if kept is not None:
            kept._storage = weakref.ref(tensor.untyped_storage())
            kept._layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            kept._values = parked(kept._values)

    @property
    def is_parked(self) -> bool:
        return self._values.device != self._device

    def get(self) -> Tensor:
        """In the very storage, if that is still alive. On the host, if the device has no room."""
        if not self.is_parked:
            return self._values
        with suppress(torch.OutOfMemoryError):
            if (storage := self._storage()) is None:
                self._values = self._values.to(self._device)
            else:
                empty = self._values.new_empty(0, device=self._device)
                self._values = empty.set_(storage, *self._layout)
            _kept[_place(self._values)] = self
        return self._values


def _place(tensor: Tensor) -> Hashable:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
