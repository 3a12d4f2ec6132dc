"""Keep masked weights at zero, with no hook or extra tensor on the model."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from prunus.base.private import multiply_each
from prunus.base.state import named_tensors
from prunus.training.copies import Copies
from prunus.training.parallel import full, local, placed_like


class HeldMasks:
    """Masks have the dtype and layout of their weights, which makes applying them one fast call."""

    def __init__(self, model: nn.Module, copies: Copies) -> None:
        self._model, self._copies = model, copies
        self._weights: dict[str, Tensor] = {}
        self._masks: dict[str, Tensor] = {}
        self._local: list[Tensor] = []
        self.zeros = 0

    def get(self) -> dict[str, Tensor]:
        """Whole boolean masks by tensor name."""
        return {name: full(mask) != 0 for name, mask in self._masks.items()}

    def set(self, masks: Mapping[str, Tensor]) -> None:
        tensors = named_tensors(self._model)
        self._weights = {name: tensors[name] for name in masks}
        self._masks = {
            name: torch.empty_like(weight).copy_(placed_like(masks[name].to(weight.dtype), weight))
            for name, weight in self._weights.items()
        }
        self._local = [local(mask) for mask in self._masks.values()]
        self.zeros = sum(mask.numel() - int(mask.count_nonzero()) for mask in masks.values())
        self.apply()
        self._copies.mask(masks)

    def apply(self, *_: object) -> None:
        weights = [local(weight) for weight in self._weights.values()]
        if weights and weights[0].device != self._local[0].device:  # the model has moved
            self.set(self.get())
        elif weights:
            multiply_each(weights, self._local)
