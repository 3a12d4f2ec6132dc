"""``convert_lora``: from a LoRA of the dense model to one of the pruned model."""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from prunus.base.arguments import some
from prunus.base.errors import PrunusError
from prunus.base.quantized import is_quantized
from prunus.base.support import unwrap
from prunus.checkpoint import tensors
from prunus.libraries.base import explaining
from prunus.libraries.lora import KEY, LoraCutter
from prunus.libraries.registry import library_of, network_of
from prunus.surgery import History, history

FILES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")
KOHYA = {"text_encoder": ("lora_te_", "lora_te1_"), "text_encoder_2": ("lora_te2_",)}


def convert_lora(
    pruned: Any, lora: Mapping[str, Tensor] | str | os.PathLike[str]
) -> dict[str, Tensor]:
    """Cut a LoRA of the dense model as the model was cut, and return its state dict.

    The keys keep their format. A warning names what could not be carried over, such as the
    adapters of dropped blocks. The model does not change.

    Args:
        pruned: The pruned model, or a pipeline of which some models were pruned.
        lora: A state dict in the format of PEFT, diffusers or kohya, its safetensors file, or the
            folder of that.
    """
    state = _read(Path(lora).expanduser()) if isinstance(lora, str | os.PathLike) else lora
    is_state = isinstance(state, Mapping) and all(isinstance(x, Tensor) for x in state.values())
    if not is_state:
        raise PrunusError("lora is a state dict of tensors, or the path of a safetensors file.")
    network = unwrap(network_of(pruned))
    cutters = [LoraCutter(network)]
    others = {name: part for name, part in library_of(pruned).parts(pruned).items() if name}
    others = {name: part for name, part in others.items() if part is not network}
    prefixes = {name: (f"{name}.", *KOHYA.get(name, ())) for name in others}
    converted: dict[str, Tensor] = {}
    for name, part in others.items():
        own = {key: x for key, x in state.items() if key.startswith(prefixes[name])}
        state = {key: x for key, x in state.items() if key not in own}
        if own and history(part) != History():
            cutters.append(LoraCutter(part))
            own = cutters[-1].convert(own)
        converted |= own
    if state or not converted:
        converted |= cutters[0].convert(state)
    if is_quantized(network):
        warnings.warn(
            "The model is quantised. If that moved outliers, as it does with data, the LoRA does "
            "not fit. Add it before quantising, or use quantize with move_outliers=False.",
            stacklevel=2,
        )
    for cutter in cutters:
        for reason, names in cutter.lost.items():
            layers = some(list(dict.fromkeys(names)), 3)
            warnings.warn(f"Not carried over for {layers}: {reason}.", stacklevel=2)
    return converted


def _read(path: Path) -> dict[str, Tensor]:
    file = next((path / name for name in FILES if (path / name).is_file()), path)
    if not file.is_file() or file.suffix != ".safetensors":
        raise PrunusError(f"{path} is no safetensors file, and holds no {' or '.join(FILES)}.")
    state = tensors.read([file])
    with safe_open(file, "pt") as opened, explaining(f"The settings in {file} are damaged"):
        settings = json.loads((opened.metadata() or {}).get("lora_adapter_metadata", "{}"))
        return (
            {key: x * _scale(key, x, settings) for key, x in state.items()} if settings else state
        )


def _scale(key: str, value: Tensor, settings: dict[str, Any]) -> float:
    """diffusers keeps alpha in the file's metadata. A state dict counts as alpha = rank."""
    match = KEY["up"].fullmatch(key)
    if match is None:
        return 1
    component = f"{key.partition('.')[0]}."
    own = {name.removeprefix(component): setting for name, setting in settings.items()}
    rank, alpha = value.shape[1], own.get("lora_alpha", value.shape[1])
    for ending, other in (own.get("alpha_pattern") or {}).items():
        alpha = other if f".{match['layer']}".endswith(f".{ending}") else alpha
    return float(alpha / (math.sqrt(rank) if own.get("use_rslora") else rank))
