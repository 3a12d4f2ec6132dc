"""Masks in NNI's format, ``{module: {tensor: mask}}``, where 1 keeps and 0 removes."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator, Mapping, MutableMapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from prunus.base.arguments import did_you_mean
from prunus.base.errors import PrunusError
from prunus.base.state import join, named_tensors, own_tensors
from prunus.masks.weights import Weight

Masks = dict[str, dict[str, Tensor]]
MaskSource = Mapping[str, Mapping[str, Any]] | str | os.PathLike[str]


def as_nni(masks: Mapping[Weight, Tensor]) -> Masks:
    """In each weight's dtype, on its device. A tied weight is listed under all of its owners."""
    result: dict[str, dict[str, Any]] = {}
    for weight, mask in masks.items():
        like = weight.tensor
        values = mask.to(like) if like.is_cpu else cache(partial(mask.to, like.device, like.dtype))
        for module, key in weight.owners:
            result.setdefault(module, {} if like.is_cpu else _OnDemand())[key] = values
    return result


class _OnDemand(dict[str, Any]):
    """Masks are as large as their weights, so each goes to the device when it is first read."""

    def __getitem__(self, key: str) -> Any:
        found = super().__getitem__(key)
        return found() if callable(found) else found

    def __iter__(self) -> Iterator[str]:  # makes ``dict`` and ``**`` go through __getitem__
        return super().__iter__()

    def __reduce__(self) -> Any:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self.copy())

    def copy(self) -> dict[str, Tensor]:
        return {key: self[key] for key in self}

    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]
    pop, popitem = MutableMapping.pop, MutableMapping.popitem


def save_masks(masks: Mapping[str, Mapping[str, Any]], path: str | os.PathLike[str]) -> None:
    """Write masks to a safetensors file, at one byte an entry.

    Args:
        masks: What ``sparsify`` returns: a mask for each module's name and tensor's name.
        path: The file, whose name should end in ``.safetensors``.
    """
    flat = {
        join(module, key): _as_boolean(join(module, key), mask).cpu().contiguous()
        for module, key, mask in _entries(masks)
    }
    try:
        safetensors.torch.save_file(flat, Path(path).expanduser())
    except (OSError, safetensors.SafetensorError) as error:
        raise PrunusError(f"Could not write the masks to {path}: {error}") from error


def load_masks(path: str | os.PathLike[str]) -> Masks:
    """Read a ``.safetensors`` file, or one from ``torch.save`` without running any code in it.

    Args:
        path: A file from ``save_masks``, or the masks that NNI made.
    """
    file = Path(path).expanduser()
    if file.suffix.lower() != ".safetensors":
        return nested(read_plain(file, " A safetensors file needs the suffix .safetensors."))
    try:
        return nested(safetensors.torch.load_file(file))
    except (OSError, safetensors.SafetensorError) as error:
        raise PrunusError(f"Could not read masks from {path}: {error!r}") from error


def read_plain(path: str | os.PathLike[str], advice: str = "") -> Any:
    """What ``torch.save`` wrote, if that is only tensors and plain values."""
    try:
        return torch.load(Path(path).expanduser(), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise PrunusError(
            f"{path} is not a torch.save file of plain dicts and tensors, and prunus unpickles "
            f"nothing else.{advice}"
        ) from error
    except Exception as error:
        raise PrunusError(f"Could not read {path}: {error!r}") from error


def nested(masks: Any) -> Masks:
    """In NNI's format, also from flat ``module.tensor`` keys."""
    result: Masks = {}
    for module, key, mask in _entries(masks):
        result.setdefault(module, {})[key] = mask
    return result


def read_masks(model: nn.Module, source: MaskSource) -> dict[str, Tensor]:
    """Checked boolean masks, by the names that ``named_tensors`` gives.

    An ``_input_*`` or ``_output_*`` mask is an error: the model does not apply it.
    """
    masks = load_masks(source) if isinstance(source, str | os.PathLike) else source
    modules = dict(model.named_modules(remove_duplicate=False))
    names = tensor_names(model)
    result: dict[str, Tensor] = {}
    for module, key, given in _entries(masks):
        label, tensor = join(module, key), _target(modules, module, key)
        mask = _as_boolean(label, given).to(tensor.device)
        if mask.shape != tensor.shape:
            raise PrunusError(
                f"The mask for {label} is {tuple(mask.shape)}, and the tensor is "
                f"{tuple(tensor.shape)}. Were the masks made for another model, or is this one "
                "already shrunk?"
            )
        name = names[id(tensor)]
        result[name] = mask & result[name] if name in result else mask
        require_something_left(label, result[name])
    return result


def require_something_left(name: str, mask: Tensor) -> None:
    if mask.dim() > 1 and mask.numel() and not mask.any():
        raise PrunusError(
            f"The mask for {name} would empty the layer. Keep some of it (1 keeps and 0 "
            "removes), or remove its whole block with prunus.drop_blocks."
        )


def take_torch_masks(model: nn.Module) -> dict[str, Tensor]:
    """Multiply the masks of ``torch.nn.utils.prune`` into the weights, and return them."""
    found = []
    for module in model.modules():
        for hook in list(module._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                key = hook._tensor_name
                mask = module.get_buffer(f"{key}_mask") != 0
                prune.remove(module, key)
                found.append((getattr(module, key), mask))
    names = tensor_names(model)
    result: dict[str, Tensor] = {}
    for tensor, mask in found:
        result[names[id(tensor)]] = mask & result.get(names[id(tensor)], mask)
    return result


def tensor_names(model: nn.Module) -> dict[int, str]:
    """By each tensor's ``id``. A tied one has the first of its names."""
    return {id(tensor): name for name, tensor in named_tensors(model).items()}


def _entries(masks: Any) -> Iterator[tuple[str, str, Any]]:
    """Module, tensor and mask. Flat ``module.tensor`` keys are read too."""
    form = "Masks have the form {module name: {'weight': tensor, ...}}"
    if not isinstance(masks, Mapping):
        raise PrunusError(f"{form}, and these are a {type(masks).__name__}.")
    for module, targets in masks.items():
        if isinstance(module, str) and isinstance(targets, Tensor):
            yield (*module.rpartition(".")[::2], targets)
        elif isinstance(module, str) and isinstance(targets, Mapping):
            yield from ((module, str(k), mask) for k, mask in targets.items() if mask is not None)
        elif targets is not None:
            raise PrunusError(f"{form}, but {module!r} holds a {type(targets).__name__}.")


def _target(modules: Mapping[str, nn.Module], module: str, key: str) -> Tensor:
    if module not in modules:
        hint = did_you_mean(module, modules) or " Use the names of named_modules()."
        raise PrunusError(f"There is a mask for {module!r}, which is no module here.{hint}")
    if key.startswith(("_input_", "_output_")):
        raise PrunusError(
            f"{join(module, key)} masks an activation. Mask the weight and bias of the layer that "
            "produces it instead."
        )
    tensors = dict(own_tensors(modules[module]))
    # Under torch.nn.utils.prune, the weight is recomputed from this one at each call.
    found = tensors.get(f"{key}_orig", tensors.get(key))
    if found is None:
        raise PrunusError(
            f"There is a mask for {join(module, key)}, but that module holds only these tensors: "
            f"{', '.join(tensors) or 'none'}."
        )
    return found


def _as_boolean(label: str, given: Any) -> Tensor:
    try:
        mask = torch.as_tensor(given).detach().to_dense()
    except (TypeError, ValueError, RuntimeError) as error:
        raise PrunusError(f"The mask for {label} is no tensor: {error}") from error
    keep = mask != 0
    if mask.dtype != torch.bool and not torch.equal(keep, mask == 1):
        raise PrunusError(f"The mask for {label} holds values other than 0 and 1. Round it first.")
    return keep
