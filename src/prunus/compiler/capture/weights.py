"""A weight as the model applies it: a tensor plus the LoRAs that are active on it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


@dataclass(frozen=True)
class LowRankUpdate:
    """Adds ``scale * left @ right``, or ``scale * left`` for a bias."""

    scale: float
    left: Tensor
    right: Tensor | None = None
    transposed: bool = False


@dataclass(frozen=True)
class AdaptedWeight:
    tensor: Tensor
    updates: tuple[LowRankUpdate, ...] = ()

    def tensors(self) -> list[Tensor]:
        factors = [part for update in self.updates for part in (update.left, update.right)]
        return [self.tensor, *(part for part in factors if part is not None)]

    def value(self, scale: float) -> Tensor:
        """The contiguous sum, with every update scaled once more by ``scale``."""
        base = self.tensor.detach()
        if not self.updates:
            return base.contiguous()
        precise = torch.promote_types(base.dtype, torch.float32)
        total = base.to(precise, copy=True, memory_format=torch.contiguous_format)
        for update in self.updates:
            left, alpha = update.left.to(total), update.scale * scale
            if update.right is None:
                total.add_(left, alpha=alpha)
                continue
            left, right = left.flatten(1), update.right.to(total).flatten(1)
            if update.transposed:
                left, right = right.T, left.T
            total.view(len(total), -1).addmm_(left, right, alpha=alpha)
        return total.to(base.dtype)
