"""How many bytes a call of a model holds."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from prunus.base.nested import leaves
from prunus.base.private import OpOverload, storage_id
from prunus.base.running import Watcher


class LiveBytes(Watcher):
    """Follows the storages that operators create, on any device."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def operate(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        known = {storage_id(tensor) for tensor in leaves((args, kwargs), Tensor)}
        for tensor in leaves(result, Tensor):
            if tensor.layout == torch.strided and storage_id(tensor) not in known:
                known.add(storage_id(tensor))
                storage = tensor.untyped_storage()
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size: int) -> None:
        self.live -= size
