"""A quantised model in the files that transformers loads through torchao."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from prunus.base.extras import require
from prunus.base.quantized import quantized_parts
from prunus.base.state import named_tensors, own_tensors
from prunus.libraries.base import Library
from prunus.surgery.checks import outputs


def write_quantized(model: Any, library: Library, folder: Path) -> dict[str, Tensor]:
    """The tensors that were written: none unless transformers can express the model.

    Raises if ``from_pretrained`` then gives another model, or one that does not run.
    """
    if library.name != "transformers" or not all(map(_is_expressed, model.modules())):
        return {}
    from prunus.surgery.quantized_tensors import as_torchao

    stored = model.state_dict().keys()
    ours = {name: x.detach().cpu() for name, x in named_tensors(model).items() if name in stored}
    weights = {
        name: as_torchao(parts) if (parts := quantized_parts(tensor)) else tensor.contiguous()
        for name, tensor in ours.items()
    }
    support = require("torchao.prototype.safetensors.safetensors_support")
    flat, metadata = support.flatten_tensor_state_dict(weights)
    save_file(flat, folder / "model.safetensors", metadata={"format": "pt", **metadata})
    _config(model).save_pretrained(folder)
    stock = type(model).from_pretrained(folder, use_safetensors=True, trust_remote_code=False)
    loaded = stock.state_dict()
    for name, tensor in model.state_dict().items():
        theirs = _value(loaded[name]) if quantized_parts(tensor) else loaded[name]
        if not torch.allclose(theirs, tensor.to(theirs)):
            raise ValueError(f"it would give {name} other values")
    # torchao's tensors serve few operators, and the model's code may use others.
    if example := library.example(stock):
        outputs(stock, example)
    return dict(flat)


def _value(weight: Any) -> Any:
    """torchao's ``dequantize`` leaves out the factors that its product applies."""
    factors = 1 if weight.act_pre_scale is None else weight.act_pre_scale
    return (weight.dequantize(torch.float32) * factors).to(weight.dtype)


def _is_expressed(module: nn.Module) -> bool:
    schemes = [parts.scheme for _, each in own_tensors(module) if (parts := quantized_parts(each))]
    # torchao's lookup would leave out a balanced weight's factors.
    is_table = isinstance(module, nn.Embedding) and not any(each.is_balanced for each in schemes)
    is_known = is_table or isinstance(module, nn.Linear)
    return all(is_known and (each.bits, each.inputs) == (8, (1,)) for each in schemes)


def _config(model: Any) -> Any:
    """Each stored tensor states its own scheme, so the config need only name the kind."""
    torchao, config = require("torchao.quantization"), copy.deepcopy(model.config)
    found = filter(None, map(quantized_parts, model.parameters()))
    is_dynamic = any(parts.scheme.activations == "dynamic" for parts in found)
    kind = "Int8DynamicActivationInt8WeightConfig" if is_dynamic else "Int8WeightOnlyConfig"
    config.quantization_config = require("transformers").TorchAoConfig(
        getattr(torchao, kind)(set_inductor_config=False), include_input_output_embeddings=True
    )
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    return config
