"""A quantised model in floating point, for what cannot read quantised weights."""

from __future__ import annotations

import copy

from torch import nn

from prunus.base.quantized import quantized_parts
from prunus.base.state import named_tensors


def dequantized(model: nn.Module) -> nn.Module:
    """The model itself unless it is quantised. A copy shares all its other tensors."""
    tensors = {id(tensor): tensor for tensor in named_tensors(model).values()}
    values = {
        key: nn.Parameter(parts.dequantize(), requires_grad=False)
        for key, tensor in tensors.items()
        if (parts := quantized_parts(tensor))
    }
    return copy.deepcopy(model, tensors | values) if values else model
