"""Notices changes to a model, cheaply enough to ask before every call.

No one signal shows every write to a tensor, so there are four:

- Its memory is marked copy-on-write, and a write clears the mark. That shows `.data` edits, fused
  optimizers and LoRA merges on a CPU, but some kernels of other devices leave the mark alone.
- Its version counter shows most in-place operators on any device.
- An optimizer's step is announced by torch's global hook.
- Off the CPU, a sample of its values is compared.

Whoever finds a mark cleared gives that memory a new revision number and marks it again, so several
watchers of one model never hide an edit from each other.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from prunus.compiler import private
from prunus.compiler.capture.structure import ModelWalk
from prunus.compiler.capture.weights import is_plain
from prunus.compiler.errors import Uncapturable
from prunus.compiler.kernels import native

Stamp = tuple[object, ...]

SAMPLE_LENGTH = 64


class _Revisions:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.latest = 0
        self._numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self._numbers = weakref.WeakKeyDictionary()
        register_optimizer_step_post_hook(self._after_step)

    def stamp(self, tensor: Tensor) -> Stamp:
        if not private.is_marked(tensor) or tensor.untyped_storage() not in self._numbers:
            self.latest += 1
            mark(tensor)
            self._numbers[tensor.untyped_storage()] = self.latest
        revision = self._numbers[tensor.untyped_storage()]
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return revision, private.version(tensor), *layout

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """Count these as written."""
        with self.lock:
            for tensor in tensors:
                if self._numbers.pop(tensor.untyped_storage(), None) is not None:
                    self.latest += 1

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and self._numbers:
            groups = (group["params"] for group in optimizer.param_groups)
            self.forget(filter(is_plain, chain.from_iterable(groups)))


def mark(tensor: Tensor) -> None:
    try:
        private.mark(tensor)
    except RuntimeError:
        if tensor.is_cpu and tensor.is_shared():
            raise Uncapturable("a weight has moved to shared memory") from None
        # Memory in a mapped file or a NumPy array cannot be marked, but a copy can.
        tensor.data = tensor.detach().clone()
        private.mark(tensor)


_REVISIONS = _Revisions()


class _ValueSamples:
    """A few values from the middle of each tensor. Kernels that skip the mark write them all."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        groups: dict[Any, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            length = min(SAMPLE_LENGTH, tensor.numel())
            start = int(tensor.storage_offset()) + (tensor.numel() - length) // 2
            if tensor.is_contiguous():
                view = tensor.detach().as_strided([length], [1], start)
            else:
                view = tensor.detach().as_strided([1], [1])
            groups[tensor.device, tensor.dtype].append(view)
        self._groups = list(groups.values())
        self._values = list(map(self._read, self._groups))

    def changed(self) -> Iterable[Tensor]:
        for views, before in zip(self._groups, self._values, strict=True):
            if not torch.equal(self._read(views), before):
                yield from views

    @staticmethod
    def _read(views: list[Tensor]) -> Tensor:
        return torch.cat(views).view(torch.uint8)  # as bytes, NaN equals itself


def needs_sampling(tensor: Tensor) -> bool:
    return not tensor.is_cpu


class TensorWatch:
    """Stamps tensors, and tells whether the stamps still hold."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list({id(tensor): tensor for tensor in tensors if tensor.numel()}.values())
        with _REVISIONS.lock:
            self._stamps = {id(tensor): _REVISIONS.stamp(tensor) for tensor in self._tensors}
            self._revision = _REVISIONS.latest
        self._aliases = [tensor.detach() for tensor in self._tensors]
        self._versions = list(map(private.version, self._tensors))
        self._samples = _ValueSamples(filter(needs_sampling, self._tensors))
        self._fingerprint: int | None = None

    def stamp(self, tensor: Tensor) -> Stamp:
        """Equal for two watches only if the tensor had the same values for both."""
        return self._stamps.get(id(tensor), ())

    def mark_again(self) -> None:
        """Some operators ask for write access to an input that they only read."""
        for tensor in self._tensors:
            if not private.is_marked(tensor):
                private.mark(tensor)
        if native.CORE.is_loaded:
            self._fingerprint = native.fingerprint(self._tensors)

    def check_samples(self) -> None:
        """Count a tensor as written if its sample has changed."""
        _REVISIONS.forget(self._samples.changed())

    def same_memory(self) -> bool:
        return all(map(Tensor.is_set_to, self._tensors, self._aliases))

    def same_values(self) -> bool:
        if self._revision != _REVISIONS.latest:
            return False
        if self._fingerprint is not None:
            return bool(native.fingerprint(self._tensors) == self._fingerprint)
        return (
            all(map(private.is_marked, self._tensors))
            and list(map(private.version, self._tensors)) == self._versions
            and self.same_memory()
        )


class StructureWatch:
    """Tells whether any attribute, child, class, hook or adapter setting has been assigned."""

    def __init__(self, walk: ModelWalk) -> None:
        self._dicts = walk.dicts
        self._collections = walk.collections
        self._objects = walk.objects
        self._version = self._sum_versions()
        self._lengths = list(map(len, self._collections))
        self._items = list(chain.from_iterable(self._collections))
        self._classes = list(map(type, self._objects))

    def _sum_versions(self) -> int:
        """Versions only grow. Copying the list first fetches the dicts from memory in parallel."""
        return sum(map(private.dict_version, self._dicts.copy()))

    def same(self) -> bool:
        return (
            self._sum_versions() == self._version
            and list(map(type, self._objects)) == self._classes
            and list(map(len, self._collections)) == self._lengths
            and all(map(operator.is_, chain.from_iterable(self._collections), self._items))
        )
