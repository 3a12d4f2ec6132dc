"""Notices changes to a model, cheaply enough to ask before every call.

A tensor's version counter misses `.data` edits, fused optimizers and LoRA merges. Copy-on-write
does not: every write clears the mark. Whoever finds it cleared gives that memory a new edition
number and marks it again, so several watchers of one model never hide an edit from each other.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor

from prunus.compiler import private
from prunus.compiler.capture.structure import ModelWalk
from prunus.compiler.errors import Uncapturable
from prunus.compiler.kernels import native

Stamp = tuple[object, ...]


class _Editions:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.latest = 0
        self.numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self.numbers = weakref.WeakKeyDictionary()

    def stamp(self, tensor: Tensor) -> Stamp:
        storage = tensor.untyped_storage()
        if not private.is_armed(tensor) or storage not in self.numbers:
            self.latest += 1
            try:
                private.arm(tensor)
            except RuntimeError:
                if tensor.is_cpu and tensor.is_shared():
                    raise Uncapturable("a weight has moved to shared memory") from None
                # Memory in a mapped file or a NumPy array cannot be marked, but a copy can.
                tensor.data = tensor.detach().clone()
                private.arm(tensor)
            storage = tensor.untyped_storage()
            self.numbers[storage] = self.latest
        return self.numbers[storage], tensor.storage_offset(), tensor.shape, tensor.stride()


_EDITIONS = _Editions()


class TensorWatch:
    """Stamps tensors, and tells whether the stamps still hold."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list({id(tensor): tensor for tensor in tensors if tensor.numel()}.values())
        with _EDITIONS.lock:
            self._stamps = {id(tensor): _EDITIONS.stamp(tensor) for tensor in self._tensors}
            self._edition = _EDITIONS.latest
        self._aliases = [tensor.detach() for tensor in self._tensors]
        self._fingerprint: int | None = None

    def stamp(self, tensor: Tensor) -> Stamp:
        """Equal for two watches only if the tensor had the same values for both."""
        return self._stamps.get(id(tensor), ())

    def rearm(self) -> None:
        """Some operators ask for write access to an input that they only read."""
        for tensor in self._tensors:
            if not private.is_armed(tensor):
                private.arm(tensor)
        self._fingerprint = native.fingerprint(self._tensors) if native.fingerprint else None

    def same_memory(self) -> bool:
        return all(map(Tensor.is_set_to, self._tensors, self._aliases))

    def same_values(self) -> bool:
        if self._edition != _EDITIONS.latest:
            return False
        if native.fingerprint and self._fingerprint is not None:
            return native.fingerprint(self._tensors) == self._fingerprint
        return all(map(private.is_armed, self._tensors)) and self.same_memory()


class StructureWatch:
    """Tells whether any attribute, child, hook or adapter setting has been assigned."""

    def __init__(self, structure: ModelWalk) -> None:
        self._dicts, self._collections = structure.dicts, structure.collections
        self._version = self._sum_versions()
        self._lengths = list(map(len, self._collections))
        self._items = list(chain.from_iterable(self._collections))

    def _sum_versions(self) -> int:
        """Versions only grow. Copying the list first fetches the dicts from memory in parallel."""
        return sum(map(private.dict_version, self._dicts.copy()))

    def same(self) -> bool:
        return (
            self._sum_versions() == self._version
            and list(map(len, self._collections)) == self._lengths
            and all(map(operator.is_, chain.from_iterable(self._collections), self._items))
        )
