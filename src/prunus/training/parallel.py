"""What differs when a model is replicated (DDP) or sharded (FSDP2) over several processes."""

from __future__ import annotations

import gc
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from prunus.base.errors import PrunusError
from prunus.base.holders import holders_of
from prunus.base.ranks import Ranks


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


def ranks_of(model: nn.Module) -> Ranks:
    """The processes that train this model together. Ask again for each pruning event."""
    shards: list[Any] = [parameter for parameter in model.parameters() if is_sharded(parameter)]
    if shards:
        return Ranks(*shards[0].device_mesh.get_all_groups())
    return Ranks(*(wrapper.process_group for wrapper in ddp_wrappers(model)[:1]))


def ddp_wrappers(model: nn.Module) -> list[DistributedDataParallel]:
    """Those around the model, or around a part of it."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    gc.collect()  # a wrapper from an earlier run may linger on some ranks
    return [
        found
        for found in holders_of(*model.modules())
        if isinstance(found, DistributedDataParallel) and "reducer" in vars(found)
    ]
