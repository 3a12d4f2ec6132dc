"""A second copy of a model that costs no memory until one of the two is cut."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.running import SMALL_BUFFER
from prunus.base.state import named_tensors


def shared_copy(model: nn.Module) -> nn.Module:
    """In eval mode. Its weights share the model's storage, which surgery never writes into."""
    shared: dict[int, Any] = {}
    for tensor in named_tensors(model).values():
        alias = tensor.detach()
        if isinstance(tensor, nn.Parameter):
            alias = nn.Parameter(alias, requires_grad=False)
        elif tensor.numel() <= SMALL_BUFFER:
            alias = alias.clone()
        shared[id(tensor)] = alias
    try:
        result = copy.deepcopy(model, shared)
    except Exception as error:
        raise PrunusError(f"copy.deepcopy fails on the model: {error}") from error
    for module in result.modules():  # an overridden train() may write into the weights
        module.training = False
    return result
