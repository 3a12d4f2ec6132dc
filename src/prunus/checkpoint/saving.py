"""``prunus.save``."""

from __future__ import annotations

import gc
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.quantized import is_quantized
from prunus.base.state import named_tensors
from prunus.base.stream.paging import paging
from prunus.base.support import require_supported, unwrap
from prunus.base.writing import scratch_in
from prunus.checkpoint import tensors
from prunus.checkpoint.folders import staged
from prunus.checkpoint.manifest import MANIFEST, WEIGHTS, Manifest
from prunus.checkpoint.quantized import take_apart
from prunus.libraries.base import Library, Recipe
from prunus.libraries.empty import transient_tensors
from prunus.libraries.offloaded import gathered
from prunus.libraries.registry import library_of, network_of
from prunus.libraries.stock.quantized import write_quantized
from prunus.libraries.stock.recipes import recipes
from prunus.surgery import history


def save(model: Any, folder: str | os.PathLike[str]) -> None:
    """Write the model to a new or empty folder, completely or not at all.

    Where the model's own config describes it, as after ``uniform=True``, the folder also loads
    with its library's ``from_pretrained``. Any other folder makes that call fail.

    Args:
        model: Any module, pruned, quantised or not, also inside DDP or a compiling wrapper.
            A pipeline or a model of sentence-transformers is saved whole.
        folder: Where it goes. Nothing is ever overwritten.
    """
    holder = unwrap(model) if isinstance(model, nn.Module) else model
    library = library_of(holder)
    parts = library.parts(holder)
    last = library.index_file if parts else MANIFEST
    with (
        gathered(*(parts.values() or [network_of(holder)])),
        paging(),
        staged(folder, last) as staging,
    ):
        for name, part in parts.items():
            (staging / name).mkdir(exist_ok=True)
            _write_model(part, staging / name)
        if parts:
            library.write_rest(holder, staging)
        else:
            _write_model(unwrap(network_of(holder)), staging)
            _write_companions(holder, library, staging)
        gc.collect()  # the model that was read back maps the files, which Windows then cannot move


def _write_model(model: nn.Module, folder: Path) -> None:
    require_supported(model, quantized=True)
    values, transient = named_tensors(model), transient_tensors(model)
    empty = [name for name, x in values.items() if x.is_meta and name not in transient]
    if empty:
        raise PrunusError(f"{empty[0]} is on the meta device and has no values. Load them first.")
    values = {name: tensor for name, tensor in values.items() if not tensor.is_meta}
    values, quantized = take_apart(values)
    library, edits = library_of(model), history(model)
    dense, plain = recipes(model, library, edits)
    stock = _write_plain(model, library, plain, folder) if plain else {}
    plain_files = sorted(file.name for file in folder.glob("*.safetensors"))
    rest = {name: x for name, x in values.items() if not _identical(stock.get(name), x)}
    if rest:
        tensors.write(rest, folder / WEIGHTS)
    Manifest(
        model_class=type(model).__name__,
        edits=edits,
        transient=sorted(transient),
        files=[WEIGHTS] if rest else [],
        library=library.name,
        dense=dense,
        plain=plain if stock else None,
        plain_files=plain_files,
        quantized=quantized,
    ).write(folder)


def _write_plain(
    model: nn.Module, library: Library, recipe: Recipe, folder: Path
) -> dict[str, Tensor]:
    """Write the library's own files, and keep them if it reads the same model back from them."""
    try:
        if is_quantized(model):
            return write_quantized(model, library, folder)
        if not library.write_plain(model, folder):
            return {}
        weights = tensors.read(folder.glob("*.safetensors"))
        stock = tensors.as_stored(library.read_plain(recipe, weights), weights)
        for name, ours in named_tensors(model).items():
            if name in stock and not _same_but_for_dtype(stock[name], ours):
                raise ValueError(f"it would give {name} other values")
        return stock
    except (OSError, SafetensorError):
        raise
    except Exception as error:
        warnings.warn(
            f"Only prunus.load reads this folder, not {library.name}: {error}", stacklevel=3
        )
        shutil.rmtree(folder)
        folder.mkdir()
        return {}


def _write_companions(model: Any, library: Library, folder: Path) -> None:
    try:
        with scratch_in(folder) as scratch:  # so that a failure leaves no half of a file
            library.write_companions(model, scratch)
            for file in scratch.iterdir():
                file.replace(folder / file.name)
    except Exception as error:
        if getattr(error, "errno", None):  # the disk's fault, not the tokenizer's
            raise
        warnings.warn(f"The tokenizer or processor was not saved: {error}", stacklevel=3)


def _identical(a: Tensor | None, b: Tensor) -> bool:
    return a is not None and a.dtype == b.dtype and torch.equal(a, b.to(a.device))


def _same_but_for_dtype(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:  # a cache that grew; the other shapes were compared before
        return True
    coarser = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    a, b = a.to(coarser), b.to(a.device, coarser)
    return torch.equal(a, b) or torch.allclose(a, b, equal_nan=True)
