"""Quantised layers on a CPU without our kernels: oneDNN's, and those that torchao runs on.

How good these are depends on the processor and on torch's build. So each is checked on the layer's
shape, and must beat the weight's floating-point value in a race.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from prunus.base.quantized import Scheme
from prunus.compiler import private
from prunus.compiler.graphs import Emit
from prunus.compiler.kernels import checking, tuning
from prunus.compiler.kernels.backends import Kernel, Plain, channels_last, finish
from prunus.compiler.kernels.integer_backends import (
    SHIFT,
    OneDnnQuantized,
    QuantizedOperands,
    factors,
)
from prunus.compiler.kernels.layers import FusedLayer, Geometry
from prunus.compiler.kernels.rounding import in_steps, rounded

aten = torch.ops.aten

# torch's weight-only products take these groups, and have no code for what these multiples leave.
GROUP_SIZES = None, 32, 64, 128, 256
OUTPUTS, INPUTS = 16, 32

MakeKernel = Callable[[QuantizedOperands], Kernel]


def choose(layer: FusedLayer, scheme: Scheme) -> MakeKernel | None:
    """None if floating point is as fast."""
    every = PlainlyRounded, WeightOnly
    kinds = [kind for kind in every if kind.supports(scheme, layer.geometry)]
    if not kinds:
        return None

    def rivals(sample: FusedLayer) -> tuple[list[Kernel | None], FusedLayer]:
        parts = tuning.rounded_weight(sample, scheme)
        plain = replace(sample, x=parts.rounded_input(sample.x), weight=parts.dequantize())
        wanted, floats = tuning.result(Plain(), plain), _Expanded(plain.weight)
        sample = replace(sample, weight=torch.ones(parts.shape[0]))
        made = (kind(sample.x.shape, QuantizedOperands.of(parts), scheme) for kind in kinds)
        checked = (each if _gives(each, sample, wanted) else None for each in made)
        return [floats, *checked], sample

    winner = tuning.fastest(layer, (scheme, [kind.__name__ for kind in kinds]), rivals)
    shape = tuple(layer.example_shape())
    return partial(kinds[winner - 1], shape, scheme=scheme) if winner else None


def _gives(kernel: Kernel, layer: FusedLayer, wanted: Tensor) -> bool:
    try:
        return checking.is_near(tuning.result(kernel, layer), wanted)
    except RuntimeError:  # not built for this processor
        return False


@dataclass(frozen=True)
class _Expanded(Plain):
    weight: Tensor

    def pack(self, emit: Emit, layer: FusedLayer) -> Any:
        return super().pack(emit, replace(layer, weight=self.weight))


@dataclass(frozen=True)
class PlainlyRounded(OneDnnQuantized):
    """oneDNN, with torch's operators around it."""

    scheme: Scheme

    def packed_for(self) -> None:
        """No shape, so that the graphs for all sizes share one copy."""

    def round_rows(self, emit: Emit, layer: FusedLayer) -> tuple[Any, Any]:
        numbers, steps = in_steps(emit, layer.x, None)
        return _unsigned(emit, numbers), steps

    def round_images(self, emit: Emit, layer: FusedLayer) -> tuple[Any, Any]:
        numbers, step = in_steps(emit, layer.x, self.operands.grid)
        peaks = emit(aten.amax.default, numbers, [1, 2, 3])
        numbers = emit(aten.add.Tensor, numbers, emit(aten.select.int, self.operands.grid, 0, 1))
        steps = emit(aten.clamp.Tensor, peaks, step, step)  # which keeps a NaN
        return channels_last(emit, _unsigned(emit, numbers)), steps

    def add_lora(self, emit: Emit, layer: FusedLayer, result: Any) -> Any:
        return emit(add_lora, result, layer.x, *self.operands.lora(emit, layer))


@dataclass(frozen=True)
class WeightOnly:
    """Floats times 8 or 4 bits, which are unpacked in registers."""

    shape: tuple[int, ...]
    operands: QuantizedOperands
    scheme: Scheme

    @staticmethod
    def supports(scheme: Scheme, geometry: Geometry) -> bool:
        if not geometry.is_linear or scheme.group_size not in GROUP_SIZES:
            return False
        outputs, inputs = geometry.weight
        fits = outputs % OUTPUTS == 0 and inputs % (scheme.group_size or INPUTS) == 0
        return fits and private.weight_only_products(scheme.bits) is not None

    def pack(self, emit: Emit, layer: FusedLayer) -> Any:
        pack, _ = self._operators()
        if self.scheme.bits == 8:
            return emit(pack, self.operands.integers)
        numbers = emit(aten._to_copy.default, self.operands.integers, dtype=torch.int32)
        return emit(pack, emit(aten.contiguous.default, emit(aten.add.Tensor, numbers, 8)), 1)

    def apply(self, emit: Emit, layer: FusedLayer, packed: Any) -> Any:
        geometry = layer.geometry
        outputs, inputs = geometry.weight
        # Small scales would vanish in float16.
        dtype = torch.float32 if geometry.dtype == torch.float16 else geometry.dtype
        x = layer.x
        if self.scheme.activations == "dynamic":
            x = rounded(emit, x, None, dtype)
        x = emit(aten.reshape.default, emit(aten.to.dtype, x, dtype), [-1, inputs])
        _, apply = self._operators()
        settings = self._scales(emit, layer, dtype)
        result = emit(apply, emit(aten.contiguous.default, x), packed, *settings)
        leading = [emit(aten.sym_size.int, layer.x, dim) for dim in range(len(self.shape) - 1)]
        result = emit(aten.reshape.default, result, [*leading, outputs])
        if layer.bias is not None:
            result = emit(aten.add.Tensor, result, layer.bias)
        result = emit(add_lora, result, layer.x, *self.operands.lora(emit, layer))
        return finish(emit, layer, emit(aten.to.dtype, result, geometry.dtype))

    def _scales(self, emit: Emit, layer: FusedLayer, dtype: torch.dtype) -> tuple[Any, ...]:
        scales = emit(aten.t.default, self.operands.scales)
        scales = emit(aten.to.dtype, emit(aten.mul.Tensor, scales, factors(emit, layer)), dtype)
        if self.scheme.bits == 8:
            return (emit(aten.contiguous.default, emit(aten.flatten.using_ints, scales)),)
        with_zeros = emit(
            aten.constant_pad_nd.default, emit(aten.unsqueeze.default, scales, -1), [0, 1]
        )
        return self.scheme.group_size, emit(aten.contiguous.default, with_zeros)

    def _operators(self) -> tuple[Any, Any]:
        found = private.weight_only_products(self.scheme.bits)
        assert found is not None
        return found


def _unsigned(emit: Emit, numbers: Any) -> Any:
    return emit(aten._to_copy.default, emit(aten.add.Tensor, numbers, SHIFT), dtype=torch.uint8)


# One operator, so that no graph depends on the rank.
@torch.library.custom_op("prunus::add_lora", mutates_args=())
def _add_lora(result: Tensor, x: Tensor, down: Tensor, up: Tensor) -> Tensor:
    result = result.clone(memory_format=torch.contiguous_format)
    return result.add_(x.float() @ down @ up) if down.numel() else result


_add_lora.register_fake(lambda result, *_: result.new_empty(result.shape))
add_lora = torch.ops.prunus.add_lora.default
