"""Finds operators that models spell out in several steps: norms, rotary positions, GELU.

A pattern is ``(operator, *operands)``. A text captures whatever stands there, under that name.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from prunus.compiler import graphs
from prunus.compiler.graphs import identity, value

aten = torch.ops.aten

_ADD, _MUL, _POW = aten.add.Tensor, aten.mul.Tensor, aten.pow.Tensor_Scalar

_MEAN_SQUARE = _ADD, (aten.mean.dim, (_POW, "x", 2), "dims", True), "eps"
_RMS_NORMS = (
    (_MUL, "x", (aten.rsqrt.default, _MEAN_SQUARE)),
    (_MUL, "x", (_POW, _MEAN_SQUARE, -0.5)),
)
_FIRST_HALF = aten.slice.Tensor, "x", "dim", 0, "half"
_SECOND_HALF = aten.slice.Tensor, "x", "dim", "half", "end"
_SWAPPED = aten.cat.default, [(aten.neg.default, _SECOND_HALF), _FIRST_HALF], "cat_dim"
_ROTATION = _ADD, (_MUL, "x", "cos"), (_MUL, _SWAPPED, "sin")
_CUBIC = _ADD, "x", (_MUL, (_POW, "x", 3), 0.044715)
_TANH = aten.tanh.default, (_MUL, _CUBIC, math.sqrt(2 / math.pi))
_GELU = _MUL, (_MUL, "x", 0.5), (_ADD, _TANH, 1)
_REPEATED_HEADS = (
    aten.reshape.default,
    (aten.expand.default, (aten.unsqueeze.default, "x", 2), "expanded"),
    "shape",
)


def match(pattern: Any, item: Any, found: dict[str, Any]) -> dict[str, Any] | None:
    """The captures so far and the new ones, or None. Sums and products match in either order."""
    if isinstance(pattern, str):
        return found | {pattern: item} if found.get(pattern, item) == item else None
    if isinstance(pattern, list):
        return _match_all(pattern, item, found)
    if not isinstance(pattern, tuple):
        return found if isinstance(item, int | float) and math.isclose(item, pattern) else None
    target, *operands = pattern
    if not isinstance(item, fx.Node) or item.target != target or item.kwargs:
        return None
    captures = _match_all(operands, item.args, found)
    if captures is None and target in (_ADD, _MUL):
        return _match_all(operands, item.args[::-1], found)
    return captures


def _match_all(patterns: list[Any], items: Any, found: Any) -> dict[str, Any] | None:
    if not isinstance(items, list | tuple) or len(items) != len(patterns):
        return None
    for pattern, item in zip(patterns, items, strict=True):
        found = match(pattern, item, found)
        if found is None:
            return None
    return found  # type: ignore[no-any-return]


def join_gelu(node: fx.Node) -> None:
    """GPT-2's and T5's activation becomes the one operator that a layer can take over."""
    found = match(_GELU, node, {})
    if found and graphs.is_tensor(found["x"]) and value(found["x"]).is_floating_point():
        with graphs.emitting_before(node) as emit:
            graphs.replace(node, emit(aten.gelu.default, found["x"], approximate="tanh"))


@dataclass
class Norm:
    """Normalises the last dimension of ``x``. ``result`` is the last node that it covers."""

    x: fx.Node
    result: fx.Node
    eps: float
    centered: bool
    weight: fx.Node | None = None
    bias: fx.Node | None = None


def find_norm(node: Any) -> Norm | None:
    if node.target == aten.layer_norm.default:
        x, shape, weight, bias, eps, _ = graphs.arguments(node).values()
        return Norm(x, node, eps, True, weight, bias) if len(shape) == 1 else None
    if node.target == aten.rms_norm.default:
        x, shape, weight, eps = graphs.arguments(node).values()
        return Norm(x, node, eps, False, weight) if len(shape) == 1 and eps is not None else None
    found = match(_RMS_NORMS[0], node, {}) or match(_RMS_NORMS[1], node, {})
    if not found or not isinstance(found["eps"], float) or not graphs.is_tensor(found["x"]):
        return None
    if list(found["dims"] or ()) not in ([-1], [value(found["x"]).ndim - 1]):
        return None
    return _with_casts_and_weight(Norm(found["x"], node, found["eps"], False))


def _with_casts_and_weight(norm: Norm) -> Norm:
    """A model in half precision widens the input, and narrows before or after the weight."""
    x: Any = norm.x
    narrow = x.args[0] if _is_cast(x) and graphs.is_tensor(x.args[0]) else x
    sources = {value(narrow).dtype: narrow, value(x).dtype: x}
    best, node, weight = norm, norm.result, None
    while len(node.users) == 1:
        (user,) = node.users
        if weight is None and user.target == _MUL and len(user.all_input_nodes) == 2:
            (weight,) = (other for other in user.all_input_nodes if other is not node)
            if not identity(weight) or not graphs.same_sizes(
                value(weight).shape, value(x).shape[-1:]
            ):
                break
        elif not _is_cast(user):
            break
        if value(user).dtype not in sources:
            break
        node = user
        best = Norm(sources[value(node).dtype], node, norm.eps, False, weight)
    return best


def _is_cast(node: fx.Node) -> bool:
    return node.target == aten._to_copy.default and node.kwargs.keys() == {"dtype"}


def find_rotation(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node] | None:
    """The heads, cosines and sines of a rotary position embedding that ends at this node."""
    found = match(_ROTATION, node, {})
    if not found or not all(graphs.is_tensor(found[name]) for name in ("x", "cos", "sin")):
        return None
    x, cos, sin = (value(found[name]) for name in ("x", "cos", "sin"))
    if not x.ndim == cos.ndim == sin.ndim == 4 or not x.dtype == cos.dtype == sin.dtype:
        return None
    numbers = found["half"], found["end"], x.shape[3], cos.shape[3], sin.shape[3]
    if not all(isinstance(number, int) for number in numbers):
        return None
    is_last = found["dim"] in (3, -1) and found["cat_dim"] in (3, -1)
    is_halved = 2 * found["half"] == x.shape[3] == cos.shape[3] == sin.shape[3] <= found["end"]
    if is_last and is_halved and graphs.same_sizes(x.shape, value(node).shape):
        return found["x"], found["cos"], found["sin"]
    return None


def without_repeated_heads(node: fx.Node) -> fx.Node:
    """The keys or values from before each head was copied for the queries that share it."""
    found = match(_REPEATED_HEADS, node, {})
    if not found or value(found["x"]).ndim != 4 or value(node).ndim != 4:
        return node
    source: fx.Node = found["x"]
    before, expanded, after = (
        value(source).shape,
        value(node.all_input_nodes[0]).shape,
        value(node).shape,
    )
    is_copied = graphs.same_sizes([*expanded[:2], *expanded[3:]], before)
    keeps_rest = graphs.same_sizes([after[0], *after[2:]], [before[0], *before[2:]])
    return source if is_copied and keeps_rest else node
