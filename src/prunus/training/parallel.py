"""What differs when a model is replicated (DDP) or sharded (FSDP2) over several processes."""

from __future__ import annotations

import gc
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from prunus.base.errors import PrunusError
from prunus.base.support import live_modules


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor) not in (Tensor, nn.Parameter) and hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's part. Writing to it leaves the version alone, so that live graphs stay valid."""
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part.data


def full(tensor: Any) -> Tensor:
    """The whole tensor. Every rank must ask for it."""
    whole: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
    return whole


def placed_like(values: Tensor, like: Any) -> Tensor:
    """Whole values, the same on every rank, on the device and in the shards of ``like``."""
    values = values.to(like.device)
    if not is_sharded(like) or is_sharded(values):
        return values
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = like.device_mesh, like.placements
    return distribute_tensor(values.contiguous(), mesh, placements, src_data_rank=None)


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, FSDP2 still shows gathered copies."""
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            module.reshard()  # type: ignore[operator]


def require_unflattened(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if any(hasattr(parameter, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "ds_id")):
            raise PrunusError(
                f"{name} is flattened by FSDP1 or DeepSpeed, so its shape is hidden. Use DDP or "
                "FSDP2 (fully_shard), or prune before training."
            )


class Ranks:
    """The processes that train this model together. Make a new one for each pruning event."""

    def __init__(self, model: nn.Module) -> None:
        parameters = list(model.parameters())
        self.device = parameters[0].device
        self.wrappers: list[DistributedDataParallel] = []
        self._groups: list[Any] = []
        if not (dist.is_available() and dist.is_initialized()):
            return
        if shard := [p for p in parameters if is_sharded(p)][:1]:
            self._groups = shard[0].device_mesh.get_all_groups()  # type: ignore[attr-defined]
        else:
            self.wrappers = _wrappers_around(parameters)
            self._groups = [wrapper.process_group for wrapper in self.wrappers[:1]]

    def agree(self, tensor: Tensor) -> Tensor:
        """The first rank's values."""
        if not self._groups:
            return tensor
        dtype = torch.uint8 if tensor.dtype == torch.bool else tensor.dtype
        shared = tensor.to(self.device, dtype, copy=True).contiguous()
        for group in self._groups:
            dist.broadcast(shared, group=group, group_src=0)
        return shared.to(tensor)


def _wrappers_around(parameters: list[nn.Parameter]) -> list[DistributedDataParallel]:
    """Trainers show their callbacks only the inner model, which has no link to its wrapper.

    DDP names the active wrapper only during a forward pass, and a resumed run cuts before any.
    """
    gc.collect()  # a wrapper from an earlier run may linger on some ranks
    ours = set(map(id, parameters))
    return [
        found
        for found in live_modules()
        if isinstance(found, DistributedDataParallel)
        and "reducer" in vars(found)
        and not ours.isdisjoint(map(id, found.parameters()))
    ]
