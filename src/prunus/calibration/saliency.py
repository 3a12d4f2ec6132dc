"""Scores from a weight times its gradient, the first-order change in the loss if it is removed."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from prunus.base.comparing import upcast

_OF_CHANGE = {
    "taylor": torch.abs,
    "fisher": torch.square,
    "hessian": torch.square,
    "movement": torch.neg,
}


def saliency(method: str, weight: Tensor, gradient: Tensor) -> Tensor:
    """A score for each single weight."""
    return _OF_CHANGE[method](upcast(weight) * upcast(gradient))


def unit_saliency(
    method: str, weight: Tensor, gradient: Tensor, add_up: Callable[[Tensor], Tensor]
) -> Tensor:
    """A score for each unit. ``add_up`` sums a tensor like the weight over each unit's entries.

    ``fisher`` squares each unit's sum, where ``hessian`` adds up the squares.
    """
    if method == "fisher":
        return add_up(upcast(weight) * upcast(gradient)).square()
    return add_up(saliency(method, weight, gradient))
