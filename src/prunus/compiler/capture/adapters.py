"""What the compiler knows of PEFT and diffusers LoRAs. Neither library is imported."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from prunus.compiler.capture.weights import LowRankUpdate

_LAYERS = {kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding)}
_WRAPPERS = {
    "peft.tuners.lora.layer": ("Linear", "Conv1d", "Conv2d", "Conv3d", "Embedding"),
    "peft.tuners.lora.torchao": ("TorchaoLoraLinear",),
}
_BOOKKEEPING = {
    "peft_config",
    "_peft_config",
    "_hf_peft_config_loaded",
    "_is_hf_initialized",
    "_weight_conversions",
    "_safe_fusing",
    "_hotswap_enabled",
    "_prepare_lora_hotswap_kwargs",
    "_prepare_peft_hotswap_kwargs",
}


def is_layer(module: nn.Module) -> bool:
    """Whether the output is linear in ``module.weight``, so that a LoRA can be added to it."""
    forward = type(module).forward
    transposed = (forward.__module__, forward.__qualname__) == (
        "transformers.pytorch_utils",
        "Conv1D.forward",
    )
    return (
        (forward in _LAYERS or transposed)
        and getattr(type(module), "_conv_forward", nn.Module).__module__.startswith("torch.")
        and module._parameters.get("weight") is not None
        and vars(module).get("max_norm") is None
        and not _is_altered(module)
    )


def is_tuner(module: nn.Module) -> bool:
    return "base_layer" in module._modules and type(module).__module__.startswith("peft.")


def can_fold(wrapper: Any) -> bool:
    """Whether this is a PEFT layer whose active adapters are all plain LoRAs on a plain layer."""
    kind = type(wrapper)
    if kind.__name__ not in _WRAPPERS.get(kind.__module__, ()):
        return False
    base = wrapper.base_layer
    if not is_layer(base) or any(map(_is_altered, wrapper.modules())):
        return False
    return all(
        name not in wrapper.lora_variant
        and getattr(base, "groups", 1) == 1
        and getattr(base, "padding_mode", "zeros") == "zeros"
        and (not wrapper.lora_bias.get(name) or base.bias is not None)
        for name in _active(wrapper)
    )


def updates_of(wrapper: Any) -> dict[str, tuple[LowRankUpdate, ...]]:
    """What the active LoRAs add to the wrapped layer's weight and bias."""
    if wrapper.disable_adapters and wrapper.merged:
        wrapper.unmerge()  # as the wrapper's own forward does
    weight, bias = [], []
    for name in _active(wrapper):
        scale = float(wrapper.scaling[name])
        if name in wrapper.lora_embedding_A:
            factors = wrapper.lora_embedding_B[name], wrapper.lora_embedding_A[name]
            weight.append(LowRankUpdate(scale, *factors, transposed=True))
            continue
        up, down = wrapper.lora_B[name], wrapper.lora_A[name]
        transposed = not isinstance(wrapper.base_layer, nn.Linear | nn.modules.conv._ConvNd)
        weight.append(LowRankUpdate(scale, up.weight, down.weight, transposed))
        if up.bias is not None:
            bias.append(LowRankUpdate(scale, up.bias))
    return {"weight": tuple(weight), "bias": tuple(bias)}


def is_bookkeeping(module: nn.Module, attribute: str) -> bool:
    """Whether adapters change this attribute although the computation does not read it."""
    if attribute in _BOOKKEEPING or (attribute == "lora_scale" and hasattr(module, "fuse_lora")):
        return True
    if not type(module).__module__.startswith("peft.") or is_tuner(module):
        return False
    configs = getattr(module, "peft_config", {})
    return bool(configs) and not any(config.is_prompt_learning for config in configs.values())


def scale_argument(module: nn.Module, kwargs: Mapping[str, Any]) -> str | None:
    """The argument through which this call asks a diffusers model to scale its LoRAs."""
    for name, value in kwargs.items():
        if name.endswith("attention_kwargs") and isinstance(value, Mapping) and "scale" in value:
            return name if takes_scale(module) else None
    return None


def takes_scale(module: nn.Module) -> bool:
    """Whether ``forward``, or the diffusers decorator around it, scales the LoRAs."""
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and "scale_lora_layers" in code.co_names


def _active(wrapper: Any) -> list[str]:
    if wrapper.disable_adapters or wrapper.merged:
        return []
    loaded = {*wrapper.lora_A, *wrapper.lora_embedding_A}
    return [name for name in wrapper.active_adapters if name in loaded]


def _is_altered(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
