"""Take layers out of a list of layers, and their entries out of per-layer settings."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from prunus.base import attributes
from prunus.base.attributes import RECORD, Attribute


def layer_keys(module: nn.Module) -> list[str]:
    """The keys of a container of layers, and none for any other module."""
    is_container = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    return list(module._modules) if is_container else []


def keep_layers(module: nn.Module, size: Any = None, keep: Any = None) -> None:
    _require_indices(size, keep)
    keys, layers = layer_keys(module), list(module._modules.values())
    if len(keys) != size:
        raise ValueError(f"it has no list of {size} layers there")
    # Layers that are known by their position close ranks. Others keep their names.
    numbered = keys == list(map(str, range(size))) and not isinstance(module, nn.ModuleDict)
    module._modules.clear()
    for new, old in enumerate(keep):
        module._modules[keys[new if numbered else old]] = layers[old]


def keep_entries(module: nn.Module, path: Any = None, size: Any = None, keep: Any = None) -> None:
    """Shorten a list with an entry for each layer, or a dict whose keys are layers' numbers."""
    _require_indices(size, keep)
    if not isinstance(path, list) or not path or any(type(k) not in (str, int) for k in path):
        raise ValueError(f"{path} is not the path of an attribute")
    old = attributes.read(module, tuple(path))
    if isinstance(old, dict) and all(type(key) is int for key in old):
        new: Any = {number: old[key] for number, key in enumerate(keep) if key in old}
    elif type(old) in (list, tuple) and len(old) == size:
        new = type(old)(old[index] for index in keep)
    else:
        raise ValueError(f"{path[-1]} does not have an entry for each of {size} layers")
    attributes.write(module, tuple(path), new)
    record = vars(module).get(RECORD, {})
    edits, dense = _renumbered(record.get("attributes", {}), tuple(path), keep, old)
    entries = {tuple(path): dense, **record.get("entries", {})}
    vars(module)[RECORD] = {**record, "attributes": edits, "entries": entries}


def _renumbered(
    edits: dict[Any, Any], path: tuple[Any, ...], keep: list[int], entries: Any
) -> tuple[dict[Any, Any], Any]:
    """Earlier edits under the entries' new numbers, and the entries as they were before those."""
    found = {}
    for key, (old, new) in edits.items():
        if key[: len(path)] != path:
            found[key] = old, new
            continue
        number, *rest = inside = key[len(path) :]
        entries = attributes.write(copy.deepcopy(entries), inside, old)
        if number in keep:
            found[*path, keep.index(number), *rest] = old, new
    return found, entries


def original_entries(model: nn.Module) -> Iterator[tuple[Attribute, Any]]:
    """The per-layer settings as they were before any layer went."""
    for name, module in model.named_modules():
        for path, old in vars(module).get(RECORD, {}).get("entries", {}).items():
            yield Attribute(name, path), old


def _require_indices(size: Any, keep: Any) -> None:
    if not isinstance(keep, list) or not keep or any(type(n) is not int for n in (size, *keep)):
        raise ValueError("the layers to keep are not a list of indices")
    if any(a >= b for a, b in itertools.pairwise([-1, *keep, size])):
        raise ValueError("the layers to keep do not ascend within their list")
