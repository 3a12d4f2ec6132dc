"""Under ``torchrun``, each process runs a share of the data, and all reach the same result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, Union

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler

from prunus.base.errors import PrunusError

T = TypeVar("T")
Distributed = Union[bool, "dist.ProcessGroup"]


class _Told(PrunusError):
    """A failure of which all ranks know."""


class _Failure(str):
    pass


def is_shared_out(data: Iterable[Any]) -> bool:
    """A loader with a ``DistributedSampler`` gives each rank only its own batches."""
    samplers = (getattr(h, "sampler", None) for h in (data, getattr(data, "batch_sampler", 0)))
    return any(isinstance(sampler, DistributedSampler) for sampler in samplers)


class Ranks:
    """Every exchange starts with ``gather``, which is where a failed rank meets the others."""

    def __init__(self, *groups: dist.ProcessGroup) -> None:
        """A device mesh has a group for each of its dimensions. With none, a process is alone."""
        self._groups = groups
        self.rank, self.size = 0, 1
        for group in groups:
            self.rank += self.size * dist.get_rank(group)
            self.size *= dist.get_world_size(group)

    @staticmethod
    def of(distributed: Distributed) -> Ranks:
        if not (distributed and dist.is_available() and dist.is_initialized()):
            return Ranks()
        group = dist.group.WORLD if distributed in (True, 1) else distributed
        if not isinstance(group, dist.ProcessGroup):
            raise PrunusError(
                "distributed is True, False or a process group of which this rank is a member, "
                f"not {distributed!r}."
            )
        return Ranks(group)

    def share(self, data: Iterable[Any], items: list[T]) -> list[T]:
        """This rank's items."""
        return items if is_shared_out(data) else items[self.rank :: self.size]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If one rank fails in this block, all do, instead of waiting for it."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, _Told):
                self._exchange(_Failure(error))
            raise
        self.gather(None)

    def gather(self, item: T) -> list[T]:
        items = self._exchange(item)
        for rank, each in enumerate(items):
            if isinstance(each, _Failure):
                raise _Told(f"Rank {rank} failed, so nothing was changed: {each}")
        return items

    def _exchange(self, item: T) -> list[T]:
        items = [item]
        for group in self._groups if self.size > 1 else ():
            parts = [items] * dist.get_world_size(group)
            dist.all_gather_object(parts, items, group)
            items = [each for part in parts for each in part]
        return items

    def agree(self, item: T) -> T:
        """Rank 0's item."""
        return self.gather(item)[0]

    def add_up(self, totals: dict[T, Tensor]) -> dict[T, Tensor]:
        """The sums over the ranks of small tensors, on the CPU. A rank may lack some keys."""
        result: dict[T, Tensor] = {}
        for each in self.gather({key: tensor.cpu() for key, tensor in totals.items()}):
            for key, tensor in each.items():
                result[key] = result[key] + tensor if key in result else tensor
        return result

    def all_reduce(self, tensor: Tensor) -> None:
        """Add the other ranks' tensors to this one, in place."""
        for group in self._groups:
            dist.all_reduce(tensor, group=group)

    def broadcast(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """Rank 0's values, in case the ranks' hardware rounds differently."""
        for name in self.agree(list(values)) if self.size > 1 else ():
            values[name] = self.first(values[name])
        return values

    def first(self, tensor: Tensor, device: torch.device | None = None) -> Tensor:
        """Rank 0's tensor, sent by way of ``device``. Every rank has one of this shape."""
        if self.size == 1:
            return tensor
        if device is None:  # the same on every rank, though one may have parked its tensor
            kinds = [
                each.split(":")[0] for each in dist.get_backend_config(self._groups[0]).split(",")
            ]
            device = torch.device("cpu" if "cpu" in kinds else kinds[0])
        shared = tensor.to(device, copy=True, memory_format=torch.contiguous_format)
        for group in self._groups:
            dist.broadcast(shared.view(-1).view(torch.uint8), group=group, group_src=0)
        return shared.to(tensor.device)


ALONE = Ranks()
