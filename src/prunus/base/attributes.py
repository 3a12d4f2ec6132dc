"""The integers that a model keeps on its modules and configs, which may be widths."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

# Past these limits an integer is not followed, and so counts as a literal.
MAX_DEPTH = 5
MAX_ITEMS = 512

RECORD = "_prunus_edits"
_MODULE_FIELDS = {*vars(nn.Module()), RECORD}

Path = tuple[str | int, ...]


class Attribute(NamedTuple):
    module: str
    path: Path  # through attributes, dict keys and list indices

    @property
    def label(self) -> str:
        """The last key that is a word."""
        return next(key for key in reversed(self.path) if isinstance(key, str))

    def __str__(self) -> str:
        return ".".join(str(key) for key in (self.module, *self.path) if key != "")


def walk(model: nn.Module) -> Iterator[tuple[Attribute, Any]]:
    """Every integer, container and settings object on the modules. Shared ones come once."""
    seen: set[int] = set()

    def visit(module: str, holder: Any, path: Path) -> Iterator[tuple[Attribute, Any]]:
        for key, value in entries(holder):
            if is_integer(value):
                yield Attribute(module, (*path, key)), value
            elif id(value) not in seen and len(path) < MAX_DEPTH and _holds_settings(key, value):
                if not isinstance(value, tuple):  # equal tuples are often one object
                    seen.add(id(value))
                yield Attribute(module, (*path, key)), value
                yield from visit(module, value, (*path, key))

    for name, module in model.named_modules():
        yield from visit(name, module, ())


def is_integer(value: Any) -> bool:
    return type(value) is int or isinstance(value, np.integer)


def entries(holder: Any) -> list[tuple[str | int, Any]]:
    if isinstance(holder, nn.Module):
        return [item for item in vars(holder).items() if item[0] not in _MODULE_FIELDS]
    if isinstance(holder, list | tuple):
        return list(enumerate(holder))
    fields = holder if isinstance(holder, dict) else vars(holder)
    return [(key, value) for key, value in fields.items() if type(key) in (str, int)]


def read(holder: Any, path: Path) -> Any:
    """Raises ``LookupError`` unless the whole path leads through settings."""
    for key in path:
        if not isinstance(holder, nn.Module | list | tuple | dict) and not _is_object(holder):
            raise KeyError(key)
        holder = dict(entries(holder))[key]
    return holder


def write(holder: Any, path: Path, value: Any) -> Any:
    """Set a value past any validation or freezing. Returns the holder, or a new tuple for it."""
    key: Any = path[0]
    if len(path) > 1:
        value = write(_item(holder, key), path[1:], value)
    if isinstance(holder, tuple):
        items = [*holder[:key], value, *holder[key + 1 :]]
        return getattr(holder, "_make", type(holder))(items)
    if isinstance(holder, list):
        holder[key] = value
    elif isinstance(holder, dict):
        (dict.__setitem__ if key in holder else type(holder).__setitem__)(holder, key, value)
        if key in getattr(holder, "__dict__", ()):  # some configs mirror their items
            vars(holder)[key] = value
    else:
        vars(holder)[key] = value
    return holder


def _item(holder: Any, key: Any) -> Any:
    return holder[key] if isinstance(holder, list | tuple | dict) else vars(holder)[key]


def _is_object(value: Any) -> bool:
    return isinstance(getattr(value, "__dict__", None), dict) and not isinstance(
        value, nn.Module | Tensor
    )


def _holds_settings(key: str | int, value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return len(value) <= MAX_ITEMS
    return _is_object(value) and (
        dataclasses.is_dataclass(value)
        or isinstance(value, SimpleNamespace | argparse.Namespace)
        or any(
            word in f"{key} {type(value).__name__}".lower() for word in ("config", "cfg", "args")
        )
    )
