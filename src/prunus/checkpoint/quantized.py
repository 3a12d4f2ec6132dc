"""Quantised weights in a checkpoint: plain tensors under torchao's names, and their schemes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prunus.base.errors import PrunusError
from prunus.base.quantized import QuantizedParts, Scheme, quantized_parts
from prunus.base.state import join

DTYPES = {str(x): x for x in (torch.float64, torch.float32, torch.bfloat16, torch.float16)}


def take_apart(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Plain tensors, and the JSON with which ``put_together`` finds the quantised weights."""
    plain, described = {}, {}
    for name, tensor in tensors.items():
        parts = quantized_parts(tensor)
        if parts is None:
            plain[name] = tensor
            continue
        plain |= {_key(name, key): each for key, each in parts.tensors().items()}
        described[name] = {**asdict(parts.scheme), "shape": parts.shape, "dtype": str(parts.dtype)}
    return plain, described


def put_together(
    tensors: dict[str, Tensor], described: Mapping[str, Any], folder: Path
) -> dict[str, QuantizedParts]:
    """The quantised weights. Their tensors are taken out of ``tensors``."""
    try:
        return {name: _parts(name, data, tensors) for name, data in described.items()}
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise PrunusError(
            f"The quantised weights in {folder} are damaged ({error!r}). Copy or save it again."
        ) from error


def _parts(name: str, data: dict[str, Any], tensors: dict[str, Tensor]) -> QuantizedParts:
    shape = tuple(map(int, data["shape"]))
    scheme, stored = Scheme.from_json(data, shape), {}
    for key, layout in scheme.layout(shape).items():
        stored[key] = tensors.pop(_key(name, key)).clone()  # no longer mapped from the file
        if (stored[key].shape, stored[key].dtype) != layout:
            raise ValueError(f"the {key} of {name} is not {layout}")
    return QuantizedParts(scheme, shape, DTYPES[data["dtype"]], **stored)


def _key(name: str, part: str) -> str:
    module, _, key = name.rpartition(".")
    return join(module, f"_{key}_{part}")
