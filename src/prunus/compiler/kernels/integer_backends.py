"""The ways to run a quantised layer on a CPU. Its ``weight`` is only a factor for each output."""

from __future__ import annotations

from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch

from prunus.base.quantized import QuantizedParts, Scheme
from prunus.compiler import private
from prunus.compiler.graphs import Emit
from prunus.compiler.kernels import native
from prunus.compiler.kernels.backends import (
    as_float_vector,
    convolution_settings,
    finish,
    has_native,
    input_pixels,
    pixels,
)
from prunus.compiler.kernels.layers import FusedLayer, Geometry

aten = torch.ops.aten

BLOCK = 32  # how many 4-bit weights share a scale in cpp/formats.cpp
DOT = 4  # how many 8-bit weights one lane multiplies at a time in cpp/dots.cpp
SHIFT = 128  # activations are moved up by this, as the instructions want them unsigned
_PLAIN_FLOATS: tuple[Any, ...] = 1.0, 0, torch.float32, "none", [], ""


def can_run_in_integers(scheme: Scheme, geometry: Geometry) -> bool:
    """What every kernel for a CPU asks of a layer."""
    if geometry.device.type != "cpu" or geometry.dtype not in native.DTYPES:
        return False
    if geometry.is_linear:
        return scheme.activations != "static" and (scheme.group_size or BLOCK) % BLOCK == 0
    return len(geometry.weight) == 4 and geometry.groups == 1 and scheme.activations == "static"


@dataclass(frozen=True)
class QuantizedOperands:
    """The parts of a quantised weight, as nodes or real tensors. See `AdaptedWeight.part`."""

    integers: Any
    scales: Any
    grid: Any = None
    down: Any = None
    up: Any = None

    @staticmethod
    def of(parts: QuantizedParts) -> QuantizedOperands:
        """With no LoRA."""
        outputs, inputs, *_ = parts.shape
        scales = parts.scales()
        grid = [float(parts.act_quant_scale or 0), float(parts.act_quant_zero_point or 0)]
        no_lora = scales.new_empty(inputs, 0), scales.new_empty(0, outputs)
        return QuantizedOperands(parts.integers(), scales, scales.new_tensor(grid), *no_lora)

    def lora(self, emit: Emit, layer: FusedLayer) -> tuple[Any, Any]:
        return self.down, emit(aten.mul.Tensor, self.up, factors(emit, layer))


@dataclass(frozen=True)
class NativeQuantized:
    """Our kernels for 8 and 4 bits."""

    scheme: Scheme
    operands: QuantizedOperands

    @staticmethod
    def supports(geometry: Geometry) -> bool:
        return geometry.is_linear or has_native(geometry)

    def pack(self, emit: Emit, layer: FusedLayer) -> Any:
        integers = self.operands.integers
        if not layer.geometry.is_linear:
            integers = self._in_runs(emit, integers, layer.geometry)
        operands = integers, self.operands.scales, factors(emit, layer)
        return emit(native.pack_quantized, *operands, self.scheme.group_size or 0)

    def apply(self, emit: Emit, layer: FusedLayer, packed: Any) -> Any:
        bias = as_float_vector(emit, layer.bias)
        if layer.geometry.is_linear:
            operands = layer.x, packed, bias, layer.residual, *self.operands.lora(emit, layer)
            settings = native.ACTIVATIONS.index(layer.activation), layer.geometry.weight[0]
            rounds_input = self.scheme.activations == "dynamic"
            return emit(
                native.linear_quantized, *operands, *settings, self.scheme.bits, rounds_input
            )
        residual = None if layer.residual is None else pixels(emit, layer.residual)
        rounded = emit(native.round_images, input_pixels(emit, layer), self.operands.grid)
        x = emit(getitem, rounded, 0), emit(getitem, rounded, 1), self.operands.grid
        only_floats = None, True, convolution_settings(layer, "direct")
        results = emit(native.convolve_quantized, *x, packed, bias, residual, *only_floats)
        return emit(aten.permute.default, emit(getitem, results, 0), [0, 3, 1, 2])

    @staticmethod
    def _in_runs(emit: Emit, integers: Any, geometry: Geometry) -> Any:
        """Each filter in the order of `windows_of` in cpp/quantized.cpp, with its zeros."""
        outputs, channels, _, width = geometry.weight
        run = channels * width if geometry.dilation[1] == 1 else channels
        filters = pixels(emit, emit(aten.reshape.default, integers, list(geometry.weight)))
        runs = emit(aten.reshape.default, filters, [outputs, -1, run])
        padded = emit(aten.constant_pad_nd.default, runs, [0, -run % DOT])
        return emit(aten.flatten.using_ints, padded, 1)


@dataclass(frozen=True)
class OneDnnQuantized:
    """oneDNN's products of 8-bit weights with inputs like ``shape``, which we round for it."""

    shape: tuple[int, ...]
    operands: QuantizedOperands

    @staticmethod
    def supports(scheme: Scheme, geometry: Geometry) -> bool:
        is_rounded = scheme.activations != "float" and geometry.dtype == torch.float32
        return is_rounded and private.onednn_has_integers()

    def pack(self, emit: Emit, layer: FusedLayer) -> Any:
        geometry, shape = layer.geometry, self.packed_for()
        integers = emit(aten.reshape.default, self.operands.integers, list(geometry.weight))
        integers = emit(aten.contiguous.default, integers)
        pack, _ = private.onednn_integers(is_linear=geometry.is_linear)
        if geometry.is_linear:
            return emit(pack, integers, shape)
        window = *geometry.window, geometry.groups
        return emit(pack, integers, self._scales(emit), 1.0, SHIFT, *window, shape)

    def apply(self, emit: Emit, layer: FusedLayer, packed: Any) -> Any:
        scales = emit(aten.mul.Tensor, self._scales(emit), factors(emit, layer))
        weight = packed, scales, emit(aten.zeros_like.default, scales, dtype=torch.int64)
        multiply = self._linear if layer.geometry.is_linear else self._convolution
        return finish(emit, layer, multiply(emit, layer, weight))

    def packed_for(self) -> list[int] | None:
        return list(self.shape)

    def round_rows(self, emit: Emit, layer: FusedLayer) -> tuple[Any, Any]:
        """The input as unsigned integers, and each row's step."""
        rounded = emit(native.round_rows, layer.x)
        return emit(getitem, rounded, 0), emit(getitem, rounded, 1)

    def round_images(self, emit: Emit, layer: FusedLayer) -> tuple[Any, Any]:
        """An image's step is the layer's, or NaN if one of its values was."""
        rounded = emit(native.round_images, input_pixels(emit, layer), self.operands.grid)
        x = emit(aten.permute.default, emit(getitem, rounded, 0), [0, 3, 1, 2])
        return x, emit(getitem, rounded, 1)

    def add_lora(self, emit: Emit, layer: FusedLayer, result: Any) -> Any:
        return emit(native.add_low_rank, result, layer.x, *self.operands.lora(emit, layer))

    def _linear(self, emit: Emit, layer: FusedLayer, weight: tuple[Any, ...]) -> Any:
        _, apply = private.onednn_integers(is_linear=True)
        x, steps = self.round_rows(emit, layer)
        sums = emit(apply, x, 1.0, SHIFT, *weight, None, *_PLAIN_FLOATS)
        result = emit(aten.mul.Tensor, sums, steps)
        if layer.bias is not None:
            result = emit(aten.add.Tensor, result, layer.bias)
        return self.add_lora(emit, layer, result)

    def _convolution(self, emit: Emit, layer: FusedLayer, weight: tuple[Any, ...]) -> Any:
        _, apply = private.onednn_integers(is_linear=False)
        scale, zero = (emit(aten.select.int, self.operands.grid, 0, place) for place in range(2))
        zero = emit(aten.to.dtype, emit(aten.add.Tensor, zero, SHIFT), torch.int32)
        x, steps = self.round_images(emit, layer)
        operands = x, scale, zero, *weight, as_float_vector(emit, layer.bias)
        window = *layer.geometry.window, layer.geometry.groups
        result = emit(apply, *operands, *window, *_PLAIN_FLOATS)
        ones = emit(aten.div.Tensor, steps, scale)
        return emit(aten.mul.Tensor, result, emit(aten.reshape.default, ones, [-1, 1, 1, 1]))

    def _scales(self, emit: Emit) -> Any:
        return emit(aten.reshape.default, self.operands.scales, [-1])


def factors(emit: Emit, layer: FusedLayer) -> Any:
    return as_float_vector(emit, emit(aten.reshape.default, layer.weight, [-1]))
