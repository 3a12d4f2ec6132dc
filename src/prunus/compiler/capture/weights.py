"""A weight as the model applies it: a tensor plus the LoRAs that are active on it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from prunus.base.quantized import quantized_parts

Part = Literal["integers", "packed", "scales", "grid", "factors", "down", "up"]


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

    def stored(self) -> list[Tensor]:
        """The plain tensors that hold the weight."""
        parts = quantized_parts(self.tensor)
        return [self.tensor] if parts is None else list(parts.tensors().values())

    def tensors(self) -> list[Tensor]:
        factors = [part for update in self.updates for part in (update.left, update.right)]
        return [*self.stored(), *(part for part in factors if part is not None)]

    def part(self, name: Part, scale: float) -> Tensor:
        """What a kernel needs of a quantised weight."""
        parts = quantized_parts(self.tensor)
        assert parts is not None
        if name == "integers":
            return parts.integers()
        if name == "packed":
            return parts.qdata.flatten(0, -2)
        if name == "scales":
            return parts.scales()
        if name == "grid":
            grid: Any = parts.act_quant_scale, parts.act_quant_zero_point
            return torch.stack([number.float().reshape(()) for number in grid])
        factors = parts.act_pre_scale
        if name == "factors":
            assert factors is not None
            return factors.float()
        down, up = self._low_rank(parts.scheme.inputs[0], scale)
        if factors is not None:
            down = down / factors[:, None]  # a kernel's input has been multiplied by them
        return down if name == "down" else up

    def _low_rank(self, input_dim: int, scale: float) -> tuple[Tensor, Tensor]:
        """All updates of a matrix as one: [input, rank] and [rank, output]. The rank may be 0."""
        shape, device = self.tensor.shape, self.tensor.device
        downs = [torch.empty(shape[input_dim], 0, dtype=torch.float32, device=device)]
        ups = [torch.empty(0, shape[1 - input_dim], dtype=torch.float32, device=device)]
        for update in self.updates:
            assert update.right is not None
            left = update.left.detach().float() * (update.scale * scale)
            right = update.right.detach().float()
            is_reversed = update.transposed == (
                input_dim == 1
            )  # as for an embedding that is a head
            downs.append(left if is_reversed else right.T)
            ups.append(right if is_reversed else left.T)
        return torch.cat(downs, 1), torch.cat(ups)

    def value(self, scale: float) -> Tensor:
        """The contiguous sum, with every update scaled once more by ``scale``."""
        parts = quantized_parts(self.tensor)
        base = self.tensor.detach() if parts is None else parts.dequantize()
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
