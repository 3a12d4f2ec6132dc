"""A copy of a model's Python objects to trace, so that tracing never touches the model itself."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Size, SymInt, Tensor, nn

from prunus.compiler.capture import adapters, structure
from prunus.compiler.capture.structure import SCALARS, SLOTS, ModelWalk, Transparent
from prunus.compiler.capture.trees import distinct_tensors, sequence_of
from prunus.compiler.errors import Uncapturable


@dataclass(frozen=True)
class Assignment:
    """An attribute that a call has assigned, with the tensors that it held and holds."""

    name: str
    old: list[Tensor]
    new: list[Tensor]
    is_first: bool


class ModelCopy:
    """Has bare layers in place of folded LoRAs.

    ``values`` has, by path, what stands in for each weight and for some floats.
    """

    def __init__(self, model: nn.Module, walk: ModelWalk, values: Mapping[str, Any]) -> None:
        self._followed = walk.followed
        self._values = values
        self._copies: dict[int, Any] = {}
        self._containers: list[tuple[str, Any, dict[Any, Any]]] = []
        self.modules: dict[str, nn.Module] = {}
        self._module(model, "")

    def assignments(self) -> list[Assignment]:
        found = []
        for path, container, before in self._containers:
            after = dict(structure.items_of(container))
            if before.keys() - after.keys():
                raise Uncapturable(f"each call removes something from {path[1:] or 'the model'!r}")
            for key, new in after.items():
                old = before.get(key)
                if old is new:
                    continue
                name = f"{path}.{key}"[1:]
                # A first value only fills a cache, unless it makes a list longer.
                is_first = old is None and (key in before or isinstance(container, dict))
                if not is_first and _differ(old, new):
                    raise Uncapturable(f"each call changes {name!r}")
                found.append(Assignment(name, _tensors_of(old), _tensors_of(new), is_first))
        return found

    def settle(self) -> None:
        """From here on, assignments count against what the copy holds now."""
        earlier, self._containers = self._containers, []
        for path, container, before in earlier:
            self._remember(path, container)
            for key, new in structure.items_of(container):
                if new is not before.get(key) and isinstance(new, list | dict):
                    self._remember(f"{path}.{key}", new)

    def _module(self, module: nn.Module, path: str) -> nn.Module:
        if isinstance(module, Transparent):
            module = module.original()
        if id(module) in self._copies:
            return self._copies[id(module)]  # type: ignore[no-any-return]
        if adapters.can_fold(module):
            module = module.get_submodule("base_layer")
        result = _bare_copy(module)
        self._copies[id(module)] = self.modules[path] = result
        state = vars(result)
        for name, value in structure.attributes(module):
            if name:
                holder = next((state[slot] for slot in SLOTS if name in state[slot]), state)
                holder[name] = self._value(value, f"{path}.{name}")
        if adapters.is_layer(module):
            adapted = _bare_copy(result)
            for name in structure.layer_slots(module):
                vars(adapted)["_parameters"][name] = self._values[f"{path}:{name}"]
            state["forward"] = adapted.forward
            del self._copies[id(module)]
        elif path and adapters.takes_scale(module):
            state["forward"] = functools.partial(_refuse_scale, module, result.forward)
        for container in state, state["_parameters"], state["_buffers"]:
            self._remember(path, container)
        return result

    def _value(self, value: Any, path: str) -> Any:
        if isinstance(value, SCALARS):
            return self._values.get(path, value)
        if isinstance(value, Tensor):
            return self._values[path]
        if isinstance(value, nn.Module):
            return self._module(value, path)
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, types.MethodType) and id(value.__self__) in self._copies:
            return types.MethodType(value.__func__, self._copies[id(value.__self__)])
        if not self._followed.get(id(value)):
            return value
        if isinstance(value, tuple):
            return self._tuple(value, path)
        return self._container(value, path)

    def _tuple(self, value: tuple[Any, ...], path: str) -> Any:
        items = [self._value(item, f"{path}[{index}]") for index, item in enumerate(value)]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return sequence_of(type(value), items)

    def _container(self, value: Any, path: str) -> Any:
        try:
            result = copy.copy(value)
        except Exception:  # a lock, a file or the like, which holds no weights
            result = value
        self._copies[id(value)] = result
        parts = structure.parts_of(result)
        is_separate = result is not value and parts is not structure.parts_of(value)
        for key, item in structure.items_of(structure.parts_of(value)):
            new = self._value(item, f"{path}[{key!r}]")
            if is_separate and new is not item:
                parts[key] = new
        if is_separate:
            self._remember(path, parts)
        return result

    def _remember(self, path: str, container: Any) -> None:
        self._containers.append((path, container, dict(structure.items_of(container))))


def _differ(old: Any, new: Any) -> bool:
    """As far as they are plain values, or sequences of them."""
    if isinstance(new, Size):  # the shape that a cache was filled for
        return False
    if isinstance(old, np.ndarray | np.generic) and isinstance(new, np.ndarray | np.generic):
        return old.tobytes() != new.tobytes()
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) != len(new) or any(map(_differ, old, new))
    if isinstance(old, SymInt) or isinstance(new, SymInt):
        return str(old) != str(new)  # as text, which adds no guard
    return isinstance(old, SCALARS) and isinstance(new, SCALARS) and bool(old != new)


def _tensors_of(value: Any) -> list[Tensor]:
    return [] if isinstance(value, SCALARS) else distinct_tensors(value)


def _bare_copy(module: nn.Module) -> nn.Module:
    result = object.__new__(type(module))
    state = {key: item for key, item in vars(module).items() if not isinstance(item, Transparent)}
    vars(result).update(state | {slot: state[slot].copy() for slot in SLOTS + structure.HOOKS})
    return result


def _refuse_scale(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = adapters.scale_argument(module, kwargs)
    if name and kwargs[name]["scale"] != 1:
        kind = type(module).__name__
        raise Uncapturable(f"it passes a LoRA scale to the {kind} inside it (compile that instead)")
    return forward(*args, **kwargs)
