"""Which models prunus can work on, and the model inside a wrapper."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from prunus.base.compiled import Compiled
from prunus.base.errors import PrunusError
from prunus.base.private import foreign_store
from prunus.base.quantized import Quantized
from prunus.base.state import join, own_tensors


def wrappers(model: nn.Module) -> list[nn.Module]:
    """The compiling and data-parallel wrappers, outermost first, and last the model."""
    if not isinstance(model, nn.Module):
        parts = [k for k, v in getattr(model, "__dict__", {}).items() if isinstance(v, nn.Module)]
        hint = f" Pass one of its parts: {', '.join(parts)}." if parts else ""
        raise PrunusError(f"The model must be a torch.nn.Module, not {type(model).__name__}.{hint}")
    if isinstance(model, DataParallel | DistributedDataParallel):
        return [model, *wrappers(model.module)]
    if isinstance(model, Compiled):
        return [model, *wrappers(model.original())]
    inner = dict(model.named_children()).get("_orig_mod")
    return [model] if inner is None else [model, *wrappers(inner)]


def unwrap(model: nn.Module) -> nn.Module:
    return wrappers(model)[-1]


def as_served(model: nn.Module) -> nn.Module:
    """The model without its wrappers, except ``prunus.compile``, whose speed is what counts."""
    return next((each for each in wrappers(model) if isinstance(each, Compiled)), unwrap(model))


def require_supported(model: nn.Module, quantized: bool = False) -> None:
    """``quantized`` admits the weights that ``prunus.quantize`` makes."""
    for name, module in model.named_modules():
        if problem := _module_problem(module):
            raise PrunusError(f"{name or 'The model'} {problem}")
        for key, tensor in own_tensors(module):
            if quantized and isinstance(tensor, Quantized):
                continue
            if problem := _tensor_problem(tensor):
                raise PrunusError(f"{join(name, key)} {problem}")


def offloading_hooks(module: nn.Module) -> list[Any]:
    """Those of accelerate that keep the module's weights elsewhere until it runs."""
    hook = vars(module).get("_hf_hook")
    return [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]


_QUANTISED = "holds packed quantised weights. Prune the floating-point model, then quantise it."


def _module_problem(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return (
            "is TorchScript, whose sizes are compiled in. Prune the Python model, then script it."
        )
    if type(module).__module__.startswith("torch.ao.nn.quantized") and (
        "_packed_params" in vars(module) or "_packed_params" in module._modules
    ):
        return _QUANTISED
    if store := foreign_store(module):
        return f"keeps its tensors in a {store}, which prunus cannot edit. Load the original model."
    if offloading_hooks(module):
        return (
            "is offloaded by its device_map, so its weights are not in memory. "
            "Load the model with a device_map that fits, such as 'cpu'."
        )
    return None


def _tensor_problem(tensor: Tensor) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return "is a lazy parameter with no shape yet. Run the model once first."
    if hasattr(tensor, "device_mesh"):
        return "is sharded (a DTensor). Prune before sharding, or on the gathered weights."
    if isinstance(tensor, Quantized):
        return (
            "is quantised already. Quantising comes last, and once: prune, mask or distil the "
            "floating-point model, then quantise it. Nothing was changed."
        )
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, a tensor subclass that {_QUANTISED}"
    is_byte = not tensor.is_floating_point() and tensor.element_size() == 1
    if tensor.is_quantized or (isinstance(tensor, nn.Parameter) and is_byte and tensor.dim() > 1):
        return None if tensor.dtype == torch.bool else _QUANTISED
    return None
