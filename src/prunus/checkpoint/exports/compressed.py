"""A quantised model as a folder of compressed-tensors, checked by loading it with transformers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.comparing import difference, rounding
from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.base.inputs import Inputs
from prunus.base.quantized import QuantizedParts, Scheme, is_quantized, quantized_parts
from prunus.checkpoint.exports.quantized import QUANTIZED_TOLERANCE
from prunus.checkpoint.exports.schemes import RUNTIME, schemes_of
from prunus.cuts.uniform.runtimes import require_heads, require_plain, runtime_for
from prunus.libraries.base import explaining
from prunus.libraries.empty import skeleton
from prunus.libraries.registry import configured_parts, library_of
from prunus.surgery.checks import outputs
from prunus.tracing.variants import outputs_of


def model_in(holder: Any, network: nn.Module) -> nn.Module:
    """The transformers model that the folder is of."""
    runtime_for(RUNTIME, network, None)
    (model,) = configured_parts(network).values()
    if model is not network and not library_of(holder).parts(holder):
        raise PrunusError(
            f"{RUNTIME} would get only the {type(model).__name__} in this "
            f"{type(network).__name__}. Merge any adapters before quantising, and export that."
        )
    if not is_quantized(model):
        raise PrunusError(
            f"A folder is for a quantised model, so quantise this one first. In floating point, "
            f"{RUNTIME} loads what prunus saves. For one file, end the name in .onnx or .gguf."
        )
    require("compressed_tensors")
    return model


def write_compressed(
    holder: Any, model: nn.Module, example: Inputs, folder: Path
) -> tuple[float, list[str]]:
    """The largest difference from the model, and notes."""
    recipe = require_plain(model, RUNTIME)
    require_heads(model, RUNTIME)
    schemes, notes = schemes_of(model, example)
    with explaining("compressed-tensors could not store the model"):
        # Saving changes a model's config, so a stand-in does it.
        stand_in: Any = skeleton(library_of(model), recipe)
        stand_in.save_pretrained(folder, state_dict=_tensors(model, schemes))
        compressor = require("compressed_tensors").ModelCompressor
        compressor(quantization_config=_config(model, schemes)).update_config(str(folder))
    library = library_of(holder)
    with explaining("Could not save the tokenizer"):
        write = library.write_rest if library.parts(holder) else library.write_companions
        write(holder, folder)
    if not (folder / "tokenizer_config.json").is_file():
        notes.append(f"The model came without a tokenizer. Give {RUNTIME} one with --tokenizer.")
    return _checked(model, example, folder), notes


def _tensors(model: nn.Module, schemes: Mapping[str, Scheme]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    floats: dict[int, Tensor] = {}  # so that tied weights stay one tensor
    for name, tensor in model.state_dict(keep_vars=True).items():
        layer = name.rpartition(".")[0]
        parts = quantized_parts(tensor)
        if parts and layer in schemes:
            found |= {f"{layer}.{key}": x.cpu() for key, x in _packed(parts, schemes[layer])}
            continue
        if id(tensor) not in floats:
            floats[id(tensor)] = (parts.dequantize() if parts else tensor.detach()).cpu()
        found[name] = floats[id(tensor)]
    return found


def _packed(parts: QuantizedParts, scheme: Scheme) -> list[tuple[str, Tensor]]:
    """``scheme`` may have more bits and groups than the weight has. The values stay."""
    integers = parts.integers().contiguous()
    groups = integers.shape[1] // (scheme.group_size or integers.shape[1])
    scales = parts.scales().expand(-1, groups).to(parts.dtype).contiguous()
    if scheme.activations == "dynamic":
        return [("weight", integers), ("weight_scale", scales)]
    packed = require("compressed_tensors.compressors").pack_to_int32(integers, scheme.bits)
    shape = packed.new_tensor(integers.shape).long()
    return [("weight_packed", packed), ("weight_scale", scales), ("weight_shape", shape)]


def _config(model: nn.Module, schemes: Mapping[str, Scheme]) -> Any:
    library = require("compressed_tensors.quantization")
    layers: dict[Scheme, list[str]] = defaultdict(list)
    for name, scheme in schemes.items():
        layers[scheme].append(name)
    # vLLM renames the layers of some architectures, so only the exceptions go by name.
    layers[max(layers, key=lambda scheme: len(layers[scheme]))] = ["Linear"]
    groups = [_group(library, scheme, targets) for scheme, targets in layers.items()]
    formats = {group.format for group in groups}
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    return library.QuantizationConfig(
        config_groups={f"group_{index}": group for index, group in enumerate(groups)},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        ignore=[name for name in linear if name not in schemes],
        quantization_status="compressed",
    )


def _group(library: Any, scheme: Scheme, targets: list[str]) -> Any:
    strategy = "group" if scheme.group_size else "channel"
    weights = library.QuantizationArgs(
        num_bits=scheme.bits, strategy=strategy, group_size=scheme.group_size
    )
    if scheme.activations != "dynamic":
        return library.QuantizationScheme(targets=targets, weights=weights, format="pack-quantized")
    inputs = library.QuantizationArgs(num_bits=8, strategy="token", dynamic=True)
    return library.QuantizationScheme(
        targets=targets, weights=weights, input_activations=inputs, format="int-quantized"
    )


def _checked(model: Any, example: Inputs, folder: Path) -> float:
    with explaining("transformers cannot run the exported model"):
        stock = type(model).from_pretrained(folder, use_safetensors=True, trust_remote_code=False)
        with torch.no_grad():
            got = outputs_of(example.map(Tensor.cpu)(stock))  # this call unpacks the weights
    loaded = stock.state_dict()
    # Rounded activations leave the outputs much room, in which a wrong weight could hide.
    for name, tensor in model.state_dict().items():
        parts = quantized_parts(tensor)
        ours = [(parts.dequantize() if parts else tensor).cpu()]
        if name not in loaded or difference([loaded[name]], ours) > 2 * rounding(ours, 1e-6):
            raise PrunusError(f"transformers would give {name} other values. Nothing was written.")
    error = difference(got, [tensor.cpu() for tensor in outputs(model, example)])
    if not error <= QUANTIZED_TOLERANCE:
        raise PrunusError(
            f"Loaded by transformers, the outputs are {error:.2g} from the model's, as a share of "
            "their largest. Nothing was written."
        )
    return error
