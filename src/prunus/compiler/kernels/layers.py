"""Finds each convolution and linear layer, with the operators after it that it can take over."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from prunus.compiler import graphs, private
from prunus.compiler.graphs import Emit, identity, value

aten = torch.ops.aten

# In the order of Activation in cpp/output.cpp.
ACTIVATIONS: dict[str, tuple[Any, dict[str, Any]]] = {
    "relu": (aten.relu.default, {}),
    "relu6": (aten.hardtanh.default, {"min_val": 0, "max_val": 6}),
    "hardswish": (aten.hardswish.default, {}),
    "silu": (aten.silu.default, {}),
    "gelu": (aten.gelu.default, {"approximate": "none"}),
    "gelu_tanh": (aten.gelu.default, {"approximate": "tanh"}),
    "hardsigmoid": (aten.hardsigmoid.default, {}),
    "sigmoid": (aten.sigmoid.default, {}),
}
CONVOLUTIONS = aten.conv1d.default, aten.conv2d.default, aten.conv3d.default
PRODUCTS = aten.linear.default, aten.mm.default, aten.matmul.default, aten.addmm.default
_SCALES = aten.mul.Tensor, aten.div.Tensor
_SHIFTS = aten.add.Tensor, aten.sub.Tensor


@dataclass(frozen=True)
class Geometry:
    """All that decides how fast a kernel runs a layer. A linear layer has no strides."""

    weight: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1

    @property
    def is_linear(self) -> bool:
        return len(self.weight) == 2

    @property
    def window(self) -> tuple[list[int], list[int], list[int]]:
        return [*self.stride], [*self.padding], [*self.dilation]


@dataclass
class FusedLayer:
    """``activation(x * weight + bias + residual)``, whose operands are nodes or real tensors."""

    geometry: Geometry
    x: Any
    weight: Any
    bias: Any = None
    residual: Any = None
    activation: str = "none"
    nodes: list[fx.Node] = field(default_factory=list)

    def example_shape(self) -> list[int]:
        return [private.example_size(size) or 1 for size in value(self.x).shape]


def match(node: fx.Node) -> FusedLayer | None:
    """The layer that starts at this node, if its weights do not depend on the inputs."""
    layer = bare_layer(node)
    return None if layer is None else fuse(layer)


def fuse(layer: FusedLayer) -> FusedLayer:
    """Let the layer take over the operators after it."""
    while _extend(layer, _fold):
        pass
    _extend(layer, _take_residual)
    _extend(layer, _take_activation)
    return layer


def _extend(layer: FusedLayer, take: Callable[[FusedLayer, fx.Node], bool]) -> bool:
    """Add the operator that alone reads the layer's result, if ``take`` accepts it."""
    users = list(layer.nodes[-1].users)
    # What an earlier pass put in, such as the rounding of an input, has no traced value.
    if len(users) != 1 or not graphs.is_tensor(users[0]) or not take(layer, users[0]):
        return False
    layer.nodes.append(users[0])
    return True


def bare_layer(node: fx.Node) -> FusedLayer | None:
    if node.target not in (*CONVOLUTIONS, *PRODUCTS):
        return None
    given = graphs.arguments(node)
    transposed = "weight" not in given
    if node.target == aten.addmm.default:
        bias, x, weight, *factors = given.values()
        if factors != [1, 1]:
            return None
    else:
        x, weight, *_ = given.values()
        bias = given.get("bias")
    if identity(x) or not identity(weight) or not value(weight).is_floating_point():
        return None
    kind = value(weight).dtype, value(weight).device
    shape = tuple(value(weight).shape)
    shape = shape[::-1] if transposed else shape
    if bias is not None and not (identity(bias) and _fits(bias, shape[0])):
        return None
    if node.target in CONVOLUTIONS:
        if value(x).ndim != len(shape):
            return None
        rank = len(shape) - 2
        window = [(*given[name],) * rank for name in ("stride", "padding", "dilation")]
        stride, padding, dilation = (sizes[:rank] for sizes in window)
        geometry = Geometry(shape, *kind, stride, padding, dilation, given["groups"])
    elif len(shape) == 2:
        geometry = Geometry(shape, *kind)
    else:
        return None
    if transposed:
        with graphs.emitting_before(node) as emit:
            weight = emit(aten.t.default, weight)
    return FusedLayer(geometry, x, weight, bias, nodes=[node]) if math.prod(shape) else None


def _fits(bias: fx.Node, channels: int) -> bool:
    return "val" not in bias.meta or tuple(value(bias).shape) == (channels,)


def _other_operand(layer: FusedLayer, user: fx.Node) -> Any:
    """What a binary operator combines with the layer's result, where their order allows it."""
    result = layer.nodes[-1]
    if len(user.args) != 2 or user.kwargs.get("alpha", 1) != 1 or user.args[0] is user.args[1]:
        return None
    if user.args[0] is result:
        return user.args[1]
    return user.args[0] if user.target in (aten.mul.Tensor, aten.add.Tensor) else None


def _fold(layer: FusedLayer, user: fx.Node) -> bool:
    """Move a scale or shift of each channel, or of all, into the weight and the bias."""
    geometry = layer.geometry
    if user.target == aten._to_copy.default:
        # The end of a half-precision batch norm, which was computed in float32.
        return user.kwargs == {"dtype": geometry.dtype}
    operand = _other_operand(layer, user) if user.target in _SCALES + _SHIFTS else None
    if not _is_per_channel(layer, operand) or value(user).dtype != geometry.dtype:
        return False
    with graphs.emitting_before(user) as emit:
        if isinstance(operand, fx.Node):
            operand = emit(aten.reshape.default, operand, [-1])
        if user.target in _SHIFTS and layer.bias is None:
            settings = {"dtype": geometry.dtype, "device": geometry.device}
            layer.bias = emit(aten.zeros.default, [geometry.weight[0]], **settings)
        if layer.bias is not None:
            layer.bias = _combine(emit, user, layer.bias, operand, geometry)
        if user.target in _SCALES:
            if isinstance(operand, fx.Node):
                operand = emit(aten.reshape.default, operand, [-1] + [1] * len(geometry.weight[1:]))
            layer.weight = _combine(emit, user, layer.weight, operand, geometry)
    return True


def _combine(emit: Emit, user: fx.Node, left: fx.Node, right: Any, geometry: Geometry) -> Any:
    return emit(aten.to.dtype, emit(user.target, left, right), geometry.dtype)


def _is_per_channel(layer: FusedLayer, operand: Any) -> bool:
    if isinstance(operand, int | float):
        return math.isfinite(operand)
    if not identity(operand) or value(operand).device != layer.geometry.device:
        return False
    sizes, geometry = value(operand).shape[::-1], layer.geometry
    channel = len(geometry.weight) - 2
    return len(sizes) <= value(layer.nodes[-1]).ndim and all(
        size == 1 or (dim == channel and size == geometry.weight[0])
        for dim, size in enumerate(sizes)
    )


def _take_residual(layer: FusedLayer, user: fx.Node) -> bool:
    other: Any = _other_operand(layer, user) if user.target == aten.add.Tensor else None
    if not graphs.is_tensor(other):
        return False
    ours, theirs = value(layer.nodes[-1]), value(other)
    is_alike = (ours.dtype, ours.device) == (theirs.dtype, theirs.device)
    if not is_alike or not graphs.same_sizes(ours.shape, theirs.shape):
        return False
    layer.residual = other
    return True


def _take_activation(layer: FusedLayer, user: fx.Node) -> bool:
    layer.activation = activation_of(user)
    return layer.activation != "none"


def activation_of(node: fx.Node) -> str:
    for name, (target, settings) in ACTIVATIONS.items():
        if node.target == target and settings.items() <= graphs.arguments(node).items():
            return name
    return "relu6" if node.target == aten.relu6.default else "none"
