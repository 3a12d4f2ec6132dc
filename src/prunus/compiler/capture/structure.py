"""One walk over a model, which tells its weights apart from everything that a graph depends on."""

from __future__ import annotations

import enum
import functools
import hashlib
import logging
import math
import types
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import astuple
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunus.base.quantized import quantized_parts
from prunus.compiler import private
from prunus.compiler.capture import adapters
from prunus.compiler.capture.weights import AdaptedWeight, LowRankUpdate, is_plain

MAX_DEPTH = 32
"""Levels of containers and objects below a module that are followed."""
SHALLOW_DEPTH = 3
MAX_DEEP_VALUES = 20_000
"""How many values below SHALLOW_DEPTH are followed. An attribute may lead to a whole data set."""

SCALARS = bool, int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype, torch.device
SLOTS = "_parameters", "_buffers", "_modules"
HOOKS = "_forward_hooks", "_forward_pre_hooks"
_INTERNAL = frozenset(vars(nn.Module())) - {"training"}
_OPAQUE = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    functools.partial,
    logging.Logger,
)
# These hooks only compute tensors (weight norm, masks, hidden states), so a graph can hold them.
_PURE_HOOKS = "torch.nn.utils.", "transformers."


class Transparent:
    """Marks the compiler's own objects, which a walk looks through or leaves out."""

    def original(self) -> Any:
        """What stood here before, or None if nothing did."""
        raise NotImplementedError


class ObjectFields:
    """The attributes of an object that has ``__slots__``, to read and assign as a list's items."""

    def __init__(self, owner: Any) -> None:
        classes = [vars(kind) for kind in type(owner).__mro__ if "__slots__" in vars(kind)]
        members = [member for names in classes for member in names.values()]
        self._owner = owner
        self._slots = [each for each in members if isinstance(each, types.MemberDescriptorType)]

    def __len__(self) -> int:
        return len(self._slots)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self._owner, slot.__name__, None) for slot in self._slots)

    def __setitem__(self, index: int, value: Any) -> None:
        self._slots[index].__set__(self._owner, value)


class ByIdentity:
    """Stands in a signature for a value that is not followed, such as a function."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ByIdentity):
            return False
        if isinstance(self.value, types.MethodType):  # each lookup makes a new one
            return bool(self.value == other.value)
        return self.value is other.value


class ModelWalk:
    """The same graph serves while ``signature`` and the ``floats`` that it holds stay equal.

    LoRAs that can be folded leave no trace in either. Everything is named by its path.
    """

    def __init__(self, model: nn.Module) -> None:
        self.signature: list[Any] = []
        self.kinds: list[tuple[type, bool]] = []
        self.weights: dict[str, AdaptedWeight] = {}
        self.floats: dict[str, float] = {}
        self.module_paths: dict[int, str] = {}
        self.followed: dict[int, bool] = {}
        """For the id of each container and object: whether the walk went inside."""
        self.dicts: list[dict[Any, Any]] = [*private.global_hooks()]
        self.collections: list[Any] = []
        self.objects: list[Any] = []
        self.obstacle: str | None = None
        self.has_unfolded_adapters = False
        self._paths: dict[int, str] = {}
        self._deep_values = 0
        if any(private.global_hooks()):
            self.obstacle = "a global forward hook is registered"
        self._module(model, "")

    def _module(self, module: nn.Module, path: str) -> None:
        if isinstance(module, Transparent):
            self.dicts += [vars(module)[name] for name in HOOKS]
            self._hooks(module, path, pure=())
            module = module.original()
        self.module_paths.setdefault(id(module), path)
        if isinstance(module, torch.jit.ScriptModule):
            self.obstacle = f"{_place(path)} is TorchScript"
            return
        if id(module) in self._paths:
            self.signature.append(self._paths[id(module)])
            return
        updates: dict[str, tuple[LowRankUpdate, ...]] = {}
        if adapters.can_fold(module):
            updates = adapters.updates_of(module)
            self._watch_wrapper(module)
            module = module.get_submodule("base_layer")
        self.has_unfolded_adapters |= adapters.is_tuner(module)
        self._paths[id(module)] = path
        self.kinds.append((type(module), module.training))
        self.signature.append(type(module))
        self._watch(module)
        self._hooks(module, path)
        for name, value in attributes(module):
            self.signature.append(name)
            self._value(value, f"{path}.{name}", 0)
        if adapters.is_layer(module):
            # A LoRA changes what its layer computes, but not what others read from `.weight`.
            for name in layer_slots(module):
                weight = AdaptedWeight(getattr(module, name), updates.get(name, ()))
                self.weights[f"{path}:{name}"] = weight
                is_fused = weight.tensor.ndim > 2 or weight.tensor.is_cuda
                if weight.updates and is_fused and quantized_parts(weight.tensor):
                    self.signature.append(f"a LoRA, which the integers of {path} cannot take")
            del self._paths[id(module)]

    def _watch(self, module: nn.Module) -> None:
        state = vars(module)
        self.objects.append(module)
        self.dicts += [state, *(state[name] for name in SLOTS + HOOKS)]

    def _watch_wrapper(self, wrapper: Any) -> None:
        for part in wrapper.modules():
            if part is not wrapper.base_layer and (part._modules or part._parameters):
                self._watch(part)
        self.dicts += [wrapper.scaling, wrapper.lora_variant]
        self.collections += [wrapper.merged_adapters, wrapper.active_adapters]

    def _hooks(self, module: nn.Module, path: str, pure: tuple[str, ...] = _PURE_HOOKS) -> None:
        where = _place(path)
        diffusers_hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", None)
        if "_hf_hook" in vars(module) or diffusers_hooks:
            self.obstacle = f"{where} has an offloading or caching hook"
        for name in HOOKS:
            for key, hook in vars(module)[name].items():
                self.signature.append(key)
                if not str(getattr(hook, "__module__", "")).startswith(pure):
                    self.obstacle = f"{where} has a forward hook, which a graph would not call"

    def _value(self, value: Any, path: str, depth: int) -> None:
        if type(value) is float and math.isfinite(value):
            self.floats[path] = value
            self.signature.append(float)
        elif isinstance(value, SCALARS):
            self.signature.append((type(value), value))
        elif isinstance(value, Tensor):
            self._tensor(value, path)
        elif isinstance(value, nn.Module):
            self._module(value, path)
        elif id(value) in self._paths:
            self.signature.append(self._paths[id(value)])
        elif self._follows(value, depth):
            self._container(value, path, depth)
        elif isinstance(value, set):
            self.collections.append(value)
            self.signature.append(frozenset(value))
        elif isinstance(value, np.ndarray):  # nothing tells of a write, but `refresh` finds it
            self.signature.append((value.shape, hashlib.sha256(value.tobytes()).digest()))
        elif not isinstance(value, weakref.ref):
            self.signature.append(ByIdentity(value))

    def _follows(self, value: Any, depth: int) -> bool:
        if id(value) not in self.followed:
            parts = parts_of(value)
            fits = parts is not None and depth < MAX_DEPTH
            if fits and depth >= SHALLOW_DEPTH:
                fits = self._deep_values + len(parts) <= MAX_DEEP_VALUES
                self._deep_values += len(parts) if fits else 0
            self.followed[id(value)] = fits
        return self.followed[id(value)]

    def _container(self, value: Any, path: str, depth: int) -> None:
        parts = parts_of(value)
        if isinstance(parts, dict):
            self.dicts.append(parts)
        elif not isinstance(parts, tuple):
            self.collections.append(parts)
        if parts is not value:
            self.objects.append(value)
        if not isinstance(parts, tuple):
            self._paths[id(value)] = path
        self.signature.append((type(value), len(parts)))
        for key, item in items_of(parts):
            self.signature.append(key if isinstance(key, SCALARS) else ByIdentity(key))
            self._value(item, f"{path}[{key!r}]", depth + 1)

    def _tensor(self, tensor: Tensor, path: str) -> None:
        self.weights[path] = AdaptedWeight(tensor)
        parts = quantized_parts(tensor)
        if parts is not None:
            self.dicts.append(vars(tensor))  # where loading may put other tensors
            self.signature.append((*astuple(parts.scheme), tensor.dtype, tensor.shape))
            tensor = parts.qdata
        if not is_plain(tensor):
            self.obstacle = f"{path[1:]!r} is not a plain dense tensor"
            return
        self.signature.append((tensor.shape, tensor.dtype, tensor.device))
        if tensor.is_meta or tensor.is_quantized:
            self.obstacle = f"{path[1:]!r} is quantized or on the meta device"
        elif tensor.is_cpu and tensor.is_shared():
            self.obstacle = f"{path[1:]!r} is in shared memory, where writes cannot be seen"


def _place(path: str) -> str:
    return repr(path[1:]) if path else "the model"


def attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The tensors, children and settings of a module, in an order that assignment leaves alone."""
    state = vars(module)
    found = {name: value for slot in SLOTS for name, value in state[slot].items()}
    for name in state.keys() - _INTERNAL:
        value = state[name]
        if isinstance(value, Transparent):
            value = value.original()
            if value is None:
                continue
        if not adapters.is_bookkeeping(module, name):
            found[name] = value
    # Containers call their children in order.
    yield "", " ".join(state["_modules"])
    yield from sorted(found.items())


def layer_slots(layer: nn.Module) -> list[str]:
    return [name for name in ("weight", "bias") if layer._parameters.get(name) is not None]


def parts_of(value: Any) -> Any:
    """The mapping or sequence to follow inside a value, or None if it has neither."""
    if isinstance(value, dict | list | tuple | deque):
        return value
    if isinstance(value, _OPAQUE):
        return None
    if type(getattr(value, "__dict__", None)) is dict:
        return vars(value)
    return ObjectFields(value) or None


def items_of(parts: Any) -> list[tuple[Any, Any]]:
    return list(parts.items() if isinstance(parts, dict) else enumerate(parts))
