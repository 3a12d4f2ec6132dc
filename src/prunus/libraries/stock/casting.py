"""Give a model the dtypes that it would have if its library had loaded it in another one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.private import registered_tensors
from prunus.base.state import join, point_at
from prunus.libraries.dense import dense_settings
from prunus.libraries.empty import skeleton
from prunus.libraries.registry import configured_parts, library_of
from prunus.surgery import history


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Unlike ``model.to``, this spares what must stay in float32, such as rotary frequencies."""
    parts = configured_parts(model).values()
    spared = {id(x) for part in parts for x in _in_float32(part, dtype)}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            point_at(tensor, tensor.detach().to(torch.float32 if id(tensor) in spared else dtype))
    for part in parts:
        for module in part.modules():
            if hasattr(vars(module).get("config"), "dtype"):
                vars(module)["config"].dtype = dtype


def _in_float32(model: nn.Module, dtype: torch.dtype) -> Iterator[Tensor]:
    library: Any = library_of(model)
    with dense_settings(model, history(model)):
        recipe = library.recipe(model)
    built = _built_in(library, recipe, dtype) if recipe else nn.Module()
    # By class, since dropped layers change the names.
    explicit = {
        (type(module), key)
        for module in built.modules()
        for key, tensor in registered_tensors(module).items()
        if tensor is not None and tensor.dtype == torch.float32
    }
    patterns = library.kept_in_float32(model, dtype)
    for name, module in model.named_modules():
        for key, tensor in registered_tensors(module).items():
            is_listed = any(re.search(pattern, join(name, key)) for pattern in patterns)
            if tensor is not None and (is_listed or (type(module), key) in explicit):
                yield tensor


def _built_in(library: Any, recipe: dict[str, Any], dtype: torch.dtype) -> nn.Module:
    recipe["config"].pop("dtype", None)
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return skeleton(library, recipe)
    finally:
        torch.set_default_dtype(before)
