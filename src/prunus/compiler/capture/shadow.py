"""A copy of a model's Python objects to trace, so that tracing never touches the model itself."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from prunus.compiler.capture import adapters, structure
from prunus.compiler.capture.structure import SCALARS, SLOTS, Transparent
from prunus.compiler.capture.trees import distinct_tensors, sequence_like
from prunus.compiler.errors import Uncapturable


class Shadow:
    """Holds the given tensors in place of the weights, and bare layers in place of folded LoRAs."""

    def __init__(self, model: nn.Module, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._copies: dict[int, nn.Module] = {}
        self._containers: list[tuple[str, Any, dict[Any, Any]]] = []
        self.model = self._module(model, "")

    def writes(self) -> list[tuple[str, list[Tensor], list[Tensor]]]:
        """For each attribute that the trace has assigned: its name, old and new tensors."""
        found = []
        for path, container, before in self._containers:
            after = dict(structure.items_of(container))
            if before.keys() - after.keys():
                raise Uncapturable(f"each call removes something from {path[1:] or 'the model'!r}")
            for key, new in after.items():
                old, name = before.get(key), f"{path}.{key}"[1:]
                # A first value only fills a cache, unless it makes a list longer.
                is_first = old is None and (key in before or isinstance(container, dict))
                is_plain = isinstance(old, SCALARS) and isinstance(new, SCALARS)
                if is_plain and not is_first and old is not new and old != new:
                    raise Uncapturable(f"each call changes {name!r}")
                if old is not new:
                    found.append((name, distinct_tensors(old), distinct_tensors(new)))
        return found

    def _module(self, module: nn.Module, path: str) -> nn.Module:
        if isinstance(module, Transparent):
            module = module.original()
        if id(module) in self._copies:
            return self._copies[id(module)]
        if adapters.can_fold(module):
            module = module.get_submodule("base_layer")
        shadow = self._copies[id(module)] = _bare_copy(module)
        state = vars(shadow)
        for name, value in structure.attributes(module):
            if name:
                holder = next((state[slot] for slot in SLOTS if name in state[slot]), state)
                holder[name] = self._value(value, f"{path}.{name}", 0)
        if adapters.is_layer(module):
            adapted = _bare_copy(shadow)
            for name in structure.layer_slots(module):
                vars(adapted)["_parameters"][name] = self._weights[f"{path}:{name}"]
            state["forward"] = adapted.forward
            del self._copies[id(module)]
        elif path and adapters.takes_scale(module):
            state["forward"] = functools.partial(_refuse_scale, module, shadow.forward)
        for container in state, state["_parameters"], state["_buffers"]:
            self._remember(path, container)
        return shadow

    def _value(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, SCALARS):
            return value
        if isinstance(value, Tensor):
            return self._weights[path]
        if isinstance(value, nn.Module):
            return self._module(value, path)
        if isinstance(value, types.MethodType) and id(value.__self__) in self._copies:
            return types.MethodType(value.__func__, self._copies[id(value.__self__)])
        parts = structure.parts_of(value, depth)
        if parts is None:
            return value
        inner, depth = parts
        items = structure.items_of(inner)
        new = {key: self._value(item, f"{path}[{key}]", depth) for key, item in items}
        changed = {key: new[key] for key, item in items if new[key] is not item}
        if isinstance(value, tuple):
            return sequence_like(value, list(new.values())) if changed else value
        try:
            result = copy.copy(value)
        except TypeError:  # a lock, a file or the like, which holds no weights
            return value
        container, _ = structure.parts_of(result, 0) or parts
        if result is not value and container is not inner:
            for key, item in changed.items():
                container[key] = item
            self._remember(path, container)
        return result

    def _remember(self, path: str, container: Any) -> None:
        self._containers.append((path, container, dict(structure.items_of(container))))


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
