"""The ways to run a layer. Each packs the weight ahead of time, and then applies it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from prunus.compiler import private
from prunus.compiler.graphs import Emit
from prunus.compiler.kernels import native
from prunus.compiler.kernels.layers import ACTIVATIONS, FusedLayer, Geometry

aten = torch.ops.aten

PLANES = 4  # an input of so few channels is taken to be an image, which comes plane by plane

# Its relu, relu6 and hardsigmoid are left out, because they turn NaN into a number.
_ONEDNN_ACTIVATIONS: dict[str, tuple[str, list[float], str]] = {
    "none": ("none", [], ""),
    "hardswish": ("hardswish", [], ""),
    "silu": ("swish", [], ""),
    "gelu": ("gelu", [], "none"),
    "gelu_tanh": ("gelu", [], "tanh"),
    "sigmoid": ("sigmoid", [], ""),
}


class Kernel(Protocol):
    def pack(self, emit: Emit, layer: FusedLayer) -> Any: ...

    def apply(self, emit: Emit, layer: FusedLayer, packed: Any) -> Any: ...


@dataclass(frozen=True)
class Native:
    """An algorithm of our own, from cpp/."""

    algorithm: str

    def pack(self, emit: Emit, layer: FusedLayer) -> Any:
        if layer.geometry.is_linear:
            return emit(native.pack_linear, layer.weight)
        return emit(native.pack, layer.weight, native.ALGORITHMS.index(self.algorithm))

    def apply(self, emit: Emit, layer: FusedLayer, packed: Any) -> Any:
        geometry = layer.geometry
        activation = native.ACTIVATIONS.index(layer.activation)
        bias = as_float_vector(emit, layer.bias)
        if geometry.is_linear:
            operands = layer.x, packed, bias, layer.residual
            return emit(native.linear, *operands, activation, geometry.weight[0])
        x = input_pixels(emit, layer)
        residual = None if layer.residual is None else pixels(emit, layer.residual)
        settings = convolution_settings(layer, self.algorithm)
        result = emit(native.convolve, x, packed, bias, residual, settings)
        return emit(aten.permute.default, result, [0, 3, 1, 2])


@dataclass(frozen=True)
class OneDnn:
    """oneDNN, with the weight laid out for inputs like ``shape``."""

    shape: tuple[int, ...]

    def pack(self, emit: Emit, layer: FusedLayer) -> Any:
        weight = emit(aten.contiguous.default, layer.weight)
        pack, _ = self._operators(layer.geometry)
        if layer.geometry.is_linear:
            return emit(pack, weight, math.prod(self.shape[:-1]))
        return emit(pack, weight, *self._window(layer.geometry), list(self.shape))

    def apply(self, emit: Emit, layer: FusedLayer, packed: Any) -> Any:
        geometry = layer.geometry
        _, apply = self._operators(geometry)
        fuses = layer.residual is None and layer.activation in _ONEDNN_ACTIVATIONS
        fused = _ONEDNN_ACTIVATIONS[layer.activation if fuses else "none"]
        if geometry.is_linear:
            result = emit(apply, layer.x, packed, layer.bias, *fused)
        else:
            operands = channels_last(emit, layer.x), packed, layer.bias, *self._window(geometry)
            result = emit(apply, *operands, *fused)
        return result if fuses else finish(emit, layer, result)

    @staticmethod
    def _operators(geometry: Geometry) -> tuple[Any, Any]:
        return private.onednn_linear() if geometry.is_linear else private.onednn_convolution()

    @staticmethod
    def _window(geometry: Geometry) -> tuple[Any, ...]:
        return [*geometry.padding], [*geometry.stride], [*geometry.dilation], geometry.groups


@dataclass(frozen=True)
class Plain:
    """torch's own operators, channels-last for images, on any device and in any dtype."""

    def pack(self, emit: Emit, layer: FusedLayer) -> Any:
        if len(layer.geometry.weight) == 4:
            return channels_last(emit, layer.weight)
        return layer.weight

    def apply(self, emit: Emit, layer: FusedLayer, packed: Any) -> Any:
        geometry = layer.geometry
        if geometry.is_linear:
            return finish(emit, layer, emit(aten.linear.default, layer.x, packed, layer.bias))
        x = channels_last(emit, layer.x) if len(geometry.weight) == 4 else layer.x
        settings = *geometry.window, False, [0] * len(geometry.stride), geometry.groups
        return finish(emit, layer, emit(aten.convolution.default, x, packed, layer.bias, *settings))


def candidates(geometry: Geometry, shape: list[int], *, use_native: bool) -> list[Kernel]:
    """The kernels that can run a layer. Of equally fast ones, the earlier is preferred."""
    on_x86 = geometry.device.type == "cpu" and native.is_x86()
    if not on_x86 or len(geometry.weight) not in (2, 4):
        return [Plain()]
    found: list[Kernel] = []
    if use_native and has_native(geometry):
        found += map(Native, _algorithms(geometry))
    if private.onednn_supports(geometry.dtype) and len(shape) > 1:
        found.append(OneDnn(tuple(shape)))
    if geometry.is_linear and geometry.dtype == torch.float32 and not use_native:
        return [Plain()]  # MKL, which oneDNN does not beat in float32
    return found or [Plain()]


def as_float_vector(emit: Emit, vector: Any) -> Any:
    """A bias or a norm's weight as native kernels read it."""
    if vector is None:
        return None
    return emit(aten.contiguous.default, emit(aten.to.dtype, vector, torch.float32))


def has_native(geometry: Geometry) -> bool:
    if geometry.is_linear:
        return geometry.dtype in native.DTYPES and native.CORE.available()
    return geometry.dtype == torch.float32 and native.IMAGES.available()


def _algorithms(geometry: Geometry) -> list[str]:
    outputs, inputs, *window = geometry.weight
    if geometry.groups > 1:
        return ["depthwise"] if inputs == 1 and outputs == geometry.groups else []
    if window == [3, 3] and geometry.stride == geometry.dilation == (1, 1):
        return ["direct", "winograd2", "winograd4"]
    return ["direct"]


def convolution_settings(layer: FusedLayer, algorithm: str) -> list[int]:
    geometry = layer.geometry
    channels, _, *window = geometry.weight
    codes = native.ALGORITHMS.index(algorithm), native.ACTIVATIONS.index(layer.activation)
    return [*codes, channels, *window, *geometry.stride, *geometry.padding, *geometry.dilation]


def input_pixels(emit: Emit, layer: FusedLayer) -> Any:
    has_planes = layer.geometry.weight[1] * layer.geometry.groups <= PLANES
    return emit(native.interleave, layer.x) if has_planes else pixels(emit, layer.x)


def pixels(emit: Emit, image: Any) -> Any:
    return emit(aten.permute.default, image, [0, 2, 3, 1])


def channels_last(emit: Emit, tensor: Any) -> Any:
    return emit(aten.contiguous.default, tensor, memory_format=torch.channels_last)


def finish(emit: Emit, layer: FusedLayer, result: Any) -> Any:
    if layer.residual is not None:
        result = emit(aten.add.Tensor, result, layer.residual)
    if layer.activation == "none":
        return result
    target, settings = ACTIVATIONS[layer.activation]
    return emit(target, result, **settings)
