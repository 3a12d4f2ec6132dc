"""``export``: a model in the form that another runtime loads."""

from __future__ import annotations

import inspect
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.inputs import Inputs, as_call
from prunus.base.support import require_supported, unwrap
from prunus.base.writing import replacing
from prunus.checkpoint.exports.compressed import model_in, write_compressed
from prunus.checkpoint.exports.gguf import find_converter, write_gguf
from prunus.checkpoint.exports.onnx import Shapes, write_onnx
from prunus.checkpoint.folders import require_free, staged
from prunus.libraries.given import opened_as_given, understand

FILES = (".onnx", ".gguf")


@dataclass(frozen=True)
class Export:
    """What was written."""

    path: Path
    bytes: int
    inputs: Shapes = field(default_factory=dict)
    """The shape of each input of an ONNX file. A name stands for a size that may vary."""
    difference: float | None = None
    """The export's largest error, as a share of the model's largest output. GGUF is not run."""
    notes: tuple[str, ...] = ()


def export(
    model: Any,
    path: str | os.PathLike[str],
    example: Any = None,
    *,
    converter: str | os.PathLike[str] | None = None,
) -> Export:
    """Write the model for ONNX Runtime, llama.cpp or vLLM. If anything fails, nothing is written.

    An ONNX file is run and compared with the model first, also at other sizes of each input that
    may vary. A folder for vLLM is loaded by transformers and compared. The weights of
    ``prunus.quantize`` stay integers in both. The model does not change.

    Args:
        model: Any module, or a library's object that holds one. For GGUF and vLLM, a transformers
            model that is dense or was pruned with that ``target``. For vLLM, a quantised one.
        path: A file that ends in ``.onnx`` or ``.gguf``, which replaces an existing one. Or a new
            or empty folder, for vLLM, in the format of compressed-tensors.
        example: Except for GGUF, one input: a tensor, a tuple of arguments, a dict of keyword
            arguments or ``prunus.Inputs``. A library's model needs none.
        converter: For GGUF, llama.cpp's ``convert_hf_to_gguf.py`` or its folder. By default it is
            looked for on the ``PATH``.
    """
    target, script = check_destination(path, converter)
    network = opened_as_given(model).model
    require_supported(network, quantized=True)
    if is_folder(target):
        return _export_folder(model, network, target, example)
    with replacing(target) as file:
        found: dict[str, Any] = {}
        if script:
            notes = write_gguf(model, network, file, script)
        else:
            inputs = _inputs(model, example)
            found["inputs"], found["difference"], notes = write_onnx(network, inputs, file)
        size = sum(each.stat().st_size for each in file.parent.iterdir())
    return Export(target, size, **found, notes=tuple(notes))


def check_destination(
    path: str | os.PathLike[str], converter: str | os.PathLike[str] | None
) -> tuple[Path, Path | None]:
    """The file or folder, and the converter if it needs one."""
    target = Path(path).expanduser()
    # Model names have dots too, as in Qwen2.5-7B. An ending of letters is meant as a file's.
    is_other_file = is_folder(target) and target.suffix[1:].isalpha() and not target.is_dir()
    if is_other_file or (not is_folder(target) and target.is_dir()):
        raise PrunusError(
            f"{target} must be a file whose name ends in .onnx or .gguf, or for vLLM a folder "
            "without such an ending."
        )
    if is_folder(target):
        require_free(target)
    if target.suffix.lower() == ".gguf":
        return target, find_converter(converter)
    if converter is not None:
        raise PrunusError(f"A converter writes GGUF, but the name {target} does not end in .gguf.")
    return target, None


def is_folder(target: Path) -> bool:
    return target.suffix.lower() not in FILES


def _export_folder(holder: Any, network: nn.Module, target: Path, example: Any) -> Export:
    model = model_in(holder, network)
    inputs = _inputs(model, example)
    with staged(target, last="config.json") as folder:
        difference, notes = write_compressed(holder, model, inputs, folder)
        size = sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())
    return Export(target, size, difference=difference, notes=tuple(notes))


def _inputs(model: Any, example: Any) -> Inputs:
    network, made, _ = understand(model, example, None)
    call = as_call(made)
    if not isinstance(call, Inputs):
        raise PrunusError("To export, the example must be the model's arguments, not a function.")
    return with_masks(unwrap(network), call) if example is None else call


def with_masks(model: nn.Module, example: Inputs) -> Inputs:
    """Analysis needs only a text model's ids. Its file should take all that a tokenizer gives."""
    ids, kwargs = example.kwargs.get("input_ids"), dict(example.kwargs)
    takes = inspect.signature(model.forward).parameters
    if ids is not None and "attention_mask" in takes:
        kwargs.setdefault("attention_mask", torch.ones_like(ids))
    if ids is not None and getattr(getattr(model, "config", None), "type_vocab_size", 0) > 1:
        kwargs.setdefault("token_type_ids", torch.zeros_like(ids))
    return Inputs(*example.args, **kwargs)
