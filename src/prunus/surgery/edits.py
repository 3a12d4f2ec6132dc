"""The kinds of edit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from prunus.base import attributes
from prunus.base.attention import MultiheadAttention
from prunus.base.attributes import Attribute
from prunus.base.quantized import QuantizedParts
from prunus.surgery.layers import keep_entries, keep_layers
from prunus.surgery.stub import make_stub


@dataclass(frozen=True)
class Slice:
    """Keep these indices, ascending, along a dimension of a tensor that is ``size`` long."""

    tensor: str
    dim: int
    size: int
    keep: tuple[int, ...] = field(repr=False)


@dataclass(frozen=True)
class SetValue:
    tensor: str
    value: Tensor = field(repr=False)


@dataclass(frozen=True)
class Quantize:
    """Put a quantised parameter in the place of this one, in every module that shares it."""

    tensor: str
    parts: QuantizedParts = field(repr=False)


@dataclass(frozen=True)
class SetAttribute:
    attribute: Attribute
    old: Any
    new: Any


@dataclass(frozen=True)
class Restructure:
    """Change a module's class or children, in one of the ways that ``RESTRUCTURINGS`` names."""

    module: str
    how: str
    options: dict[str, Any] = field(default_factory=dict)


Edit = Slice | SetValue | Quantize | SetAttribute | Restructure

ADD_SETTING = "add_setting"
KEEP_LAYERS = "keep_layers"
STUB = "stub"
CACHE_SHAPE = "_get_static_cache_init_shape"


def _free_heads(module: nn.Module) -> None:
    if type(module) not in (nn.MultiheadAttention, MultiheadAttention):
        raise ValueError("it is no nn.MultiheadAttention")
    module.__class__ = MultiheadAttention


def _unknown_shape() -> None:
    return None


def _size_cache_lazily(module: nn.Module) -> None:
    """Have ``generate()`` size a static cache from the first keys. No config can state them."""
    if not hasattr(module, CACHE_SHAPE):
        raise ValueError("it has no static cache")
    vars(module)[CACHE_SHAPE] = _unknown_shape


def _add_setting(module: nn.Module, path: list[Any], value: int) -> None:
    """Give a config a field that it lacked. Other fields are plain attribute edits."""
    # A checkpoint can ask for this, so it may only put a number where there was nothing.
    holder = attributes.read(module, tuple(path[:-1]))
    is_public = len(path) > 1 and isinstance(path[-1], str) and not path[-1].startswith("_")
    if not is_public or type(value) is not int or callable(getattr(holder, path[-1], None)):
        raise ValueError(f"{path} is no setting")
    if dict(attributes.entries(holder)).get(path[-1]) not in (None, value):
        raise ValueError(f"its {path[-1]} is not {value}")
    attributes.write(module, tuple(path), value)


# Checkpoints name these, so that a file chooses among them and never brings code. Each takes the
# module and JSON options, changes the module in place, and raises ValueError if it does not fit.
RESTRUCTURINGS: dict[str, Callable[..., None]] = {
    ADD_SETTING: _add_setting,
    "free_heads": _free_heads,
    "keep_entries": keep_entries,
    KEEP_LAYERS: keep_layers,
    "size_cache_lazily": _size_cache_lazily,
    STUB: make_stub,
}
