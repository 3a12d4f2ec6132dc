"""The four kinds of edit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from prunus.attention import MultiheadAttention
from prunus.attributes import Attribute
from prunus.blocks.layers import keep_entries, keep_layers
from prunus.blocks.stub import make_stub


@dataclass(frozen=True)
class Slice:
    """Keep these indices, ascending, along one dimension of a tensor that is ``size`` long there."""

    tensor: str
    dim: int
    size: int
    keep: tuple[int, ...] = field(repr=False)


@dataclass(frozen=True)
class SetValue:
    tensor: str
    value: Tensor = field(repr=False)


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


Edit = Slice | SetValue | SetAttribute | Restructure


def _free_heads(module: nn.Module) -> None:
    if type(module) not in (nn.MultiheadAttention, MultiheadAttention):
        raise ValueError("it is no nn.MultiheadAttention")
    module.__class__ = MultiheadAttention


# Checkpoints name these, so that a file chooses among them and never brings code. Each takes the
# module and JSON options, changes the module in place, and raises ValueError if it does not fit.
RESTRUCTURINGS: dict[str, Callable[..., None]] = {
    "free_heads": _free_heads,
    "keep_entries": keep_entries,
    "keep_layers": keep_layers,
    "stub": make_stub,
}
