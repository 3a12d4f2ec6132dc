"""The edits that keep a list of layers consistent: its length, its settings and its cache slots.

Settings are recognised by their names and values. Whatever that gets wrong and the model computes
with, the check after the drop finds.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from prunus.base import attributes
from prunus.base.attributes import RECORD, Attribute, Path
from prunus.base.state import join
from prunus.cuts.blocks.stubbing import Refusal, parents
from prunus.surgery import Edit, Restructure, SetAttribute
from prunus.surgery.layers import layer_keys
from prunus.surgery.stub import Stub

_COUNT = re.compile(r"layer|depth|blocks")
_INDEX = re.compile(r"_?(layer|block)_?(idx|id|index|number)")
_PLAIN_WORDS = {"n", "num", "nb", "hidden", "layer", "layers", "depth", "depths", "blocks"}
_TYPES = ("layer_types", "layers_block_type")  # a cache builds its slots from these


class Stacks:
    """The lists that hold a model's repeated layers, and the settings that describe each."""

    def __init__(self, model: nn.Module, layers: Collection[str]) -> None:
        self.model = model
        names = dict.fromkeys(layer.rpartition(".")[0] for layer in layers)
        self.keys = {name: layer_keys(model.get_submodule(name)) for name in names}
        self.sizes = {name: len(keys) for name, keys in self.keys.items()}
        self._counts: dict[str, list[Attribute]] = defaultdict(list)
        self._entries: dict[str, list[Attribute]] = defaultdict(list)
        holders = [Attribute(name, ()) for name, _ in model.named_modules()]
        holders += [at for at, value in attributes.walk(model) if _has_fields(value)]
        owners = _owners(model)
        for at in holders:
            holder = _read(model, at)
            around = owners.get(id(holder), [at.module])
            if stacks := [s for s in names if any(o in (s, *parents(s)) for o in around)]:
                self._assign(at, holder, stacks)

    def _assign(self, at: Attribute, holder: Any, stacks: list[str]) -> None:
        fields = {k: v for k, v in attributes.entries(holder) if _COUNT.search(str(k).lower())}
        claimed: dict[str, str] = {}
        # num_decoder_layers picks its stack first, and leaves the other one to num_layers.
        for key in sorted(fields, key=lambda key: not _qualifiers(key)):
            value, field = fields[key], Attribute(at.module, (*at.path, key))
            named = [stack for stack in stacks if _qualifiers(key) <= _words(stack)]
            if type(value) is int:
                fitting = [stack for stack in named if self.sizes[stack] == value]
                if not _qualifiers(key) and any(_qualifiers(k) for k in claimed.values()):
                    free = [stack for stack in fitting if not _qualifiers(claimed.get(stack, ""))]
                    fitting = free or fitting[:1]
                if len(fitting) == 1:
                    claimed.setdefault(fitting[0], str(key))
                    self._counts[fitting[0]].append(field)
            elif isinstance(value, list | tuple) and list(value) == [self.sizes[s] for s in named]:
                for stage, stack in enumerate(named):
                    self._counts[stack].append(Attribute(field.module, (*field.path, stage)))
        for stack, count in claimed.items():
            for path in _per_layer(holder, self.sizes[stack]):
                words = _words(str(path[-1]))
                rivals = (_qualifiers(other) for other in claimed.values() if other != count)
                if _qualifiers(count) & words or not (
                    any(rival & words for rival in rivals)
                    or (len(claimed) > 1 and _qualifiers(count))
                ):
                    self._entries[stack].append(Attribute(at.module, (*at.path, *path)))

    def types(self, stack: str) -> list[Any]:
        """What kind of cache slot each layer has."""
        lists = (at for at in self._entries[stack] if at.label in _TYPES)
        return next((list(_read(self.model, at)) for at in lists), [None] * self.sizes[stack])

    def settings(self, stack: str, keep: list[int]) -> Iterator[Edit]:
        size = self.sizes[stack]
        for at in self._counts[stack]:
            yield SetAttribute(at, size, len(keep))
        for at in self._entries[stack]:
            options = {"path": list(at.path), "size": size, "keep": keep}
            yield Restructure(at.module, "keep_entries", options)


def index_paths(model: nn.Module, stack: str) -> list[Attribute]:
    """Where, relative to a layer, its modules keep the layer's number."""
    layers = list(model.get_submodule(stack)._modules.values())
    found: dict[Attribute, list[int]] = defaultdict(list)
    for layer in layers:
        for name, module in layer.named_modules() if layer else ():
            for key, value in attributes.entries(module):
                if type(value) is int and _INDEX.fullmatch(str(key)):
                    found[Attribute(name, (key,))].append(value)
    return [
        at
        for at, numbers in found.items()
        if len(set(numbers)) == len(numbers) and set(numbers) <= set(range(len(layers)))
    ]


def renumber(
    model: nn.Module, stack: str, paths: list[Attribute], types: list[Any]
) -> Iterator[Edit]:
    """Give the remaining modules the first cache slots of their type.

    A cache answers how long the sequence is from its first slot, so that one must never be empty.
    """
    layers = model.get_submodule(stack)._modules
    for at in paths:
        free: dict[str, list[int]] = defaultdict(list)
        for position, (key, layer) in enumerate(layers.items()):
            module = _reach(layer, at.module)
            old = None if module is None else vars(module).get(str(at.path[0]))
            if old is not None or isinstance(module, Stub):
                free[repr(types[position])].append(position)
            if type(old) is int and (new := free[repr(types[position])].pop(0)) != old:
                yield SetAttribute(Attribute(join(stack, key, at.module), at.path), old, new)
        if hasattr(model, "generate") and any(0 in slots for slots in free.values()):
            raise Refusal(
                f"no other {at.module or 'layer'} of its type would be left in {stack} to take the "
                "first slot of the cache, from which generate() reads the sequence's length"
            )


def orphans(model: nn.Module, leaving: Collection[str]) -> list[tuple[SetAttribute, Attribute]]:
    """Earlier edits to shared settings that are recorded on a module which is about to go.

    Each comes as the edit that undoes it there, with the place that is to record it instead.
    """

    def goes(name: str) -> bool:
        return any(each in leaving for each in (name, *parents(name)))

    found = []
    modules = dict(model.named_modules())
    for name in filter(goes, modules):
        for path, (old, new) in vars(modules[name]).get(RECORD, {}).get("attributes", {}).items():
            holder = attributes.read(modules[name], path[:1])
            heirs = (
                Attribute(other, (key, *path[1:]))
                for other, module in modules.items()
                for key, value in attributes.entries(module)
                if value is holder and not goes(other)
            )
            if len(path) > 1 and not isinstance(holder, tuple) and (heir := next(heirs, None)):
                found.append((SetAttribute(Attribute(name, path), new, old), heir))
    return found


def _reach(module: nn.Module | None, name: str) -> nn.Module | None:
    """The submodule, or the stub that has replaced it or one around it."""
    for key in filter(None, name.split(".")):
        if module is None or isinstance(module, Stub):
            break
        module = module._modules.get(key)
    return module


def _read(model: nn.Module, at: Attribute) -> Any:
    return attributes.read(model.get_submodule(at.module), at.path)


def _has_fields(value: Any) -> bool:
    return not isinstance(value, int | list | tuple)


def _owners(model: nn.Module) -> dict[int, list[str]]:
    """The modules that hold each settings object directly, as a tower holds its own config."""
    found: dict[int, list[str]] = defaultdict(list)
    for name, module in model.named_modules():
        for _, value in attributes.entries(module):
            if _has_fields(value):
                found[id(value)].append(name)
    return found


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))


def _qualifiers(key: str | int) -> set[str]:
    return _words(str(key)) - _PLAIN_WORDS


def _per_layer(holder: Any, size: int) -> Iterator[Path]:
    for key, value in attributes.entries(holder):
        if type(value) in (list, tuple) and len(value) == size and "layer" in str(key).lower():
            # Ascending numbers name layers, rather than say something about each.
            if size < 3 or list(value) != list(range(size)):
                yield (key,)
        elif hasattr(value, "__dataclass_fields__"):
            for inner, table in attributes.entries(value):
                is_table = isinstance(table, dict) and all(type(k) is int for k in table)
                if is_table and "per_layer" in str(inner):
                    yield key, inner
