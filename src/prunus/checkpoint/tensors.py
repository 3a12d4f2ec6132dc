"""Tensors to and from safetensors files, and into a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.private import storage_id
from prunus.base.state import named_tensors, point_at

AS_PAIRS = "..real_and_imaginary"  # no tensor's name has two dots in a row


def write(tensors: Mapping[str, Tensor], path: Path) -> None:
    packed, seen = {}, set()
    for name, tensor in tensors.items():
        dense = tensor.detach().to_dense().contiguous()
        if dense.is_complex() and dense.dtype != torch.complex64:  # safetensors has no other
            name, dense = name + AS_PAIRS, torch.view_as_real(dense.resolve_conj())
        # safetensors refuses views of one storage, such as a recurrent layer's flat weights.
        packed[name] = dense.clone() if storage_id(dense) in seen else dense
        seen.add(storage_id(packed[name]))
    save_file(packed, path, metadata={"format": "pt"})


def read(paths: Iterable[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            tensors |= load_file(path)
        except (OSError, SafetensorError) as error:
            raise PrunusError(
                f"{path} is missing, truncated or damaged ({error}). Copy or save it again."
            ) from error
    for name in [name for name in tensors if name.endswith(AS_PAIRS)]:
        tensors[name.removesuffix(AS_PAIRS)] = torch.complex(*tensors.pop(name).unbind(-1))
    return tensors


def as_stored(loaded: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of a model that its library loaded, less any cast that it made on the way."""
    values = named_tensors(loaded)
    for name in values.keys() & weights.keys():
        value, stored = values[name], weights[name]
        if value.dtype != stored.dtype and torch.equal(value, stored.to(value.dtype)):
            values[name] = stored
    return values


def fill(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Give each tensor its value and dtype. It keeps its identity and, unless meta, its device."""
    for name, tensor in named_tensors(model).items():
        value = values.get(name)
        if value is None or value.shape != tensor.shape:
            continue
        if not tensor.is_leaf:  # derived from a weight, as by weight_norm
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, value.clone())
        elif tensor.is_meta:
            filled = value.detach().clone()
            if isinstance(tensor, nn.Parameter):
                filled = nn.Parameter(filled, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, filled)
        elif tensor.layout != torch.strided:
            tensor.copy_(value.to(tensor.device).to_sparse(layout=tensor.layout))
        else:
            point_at(tensor, torch.empty_like(tensor, dtype=value.dtype).copy_(value))
