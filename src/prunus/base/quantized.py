"""A quantised weight as plain tensors, which is all that checkpoints and the compiler know of it.

A weight is a matrix with a column for each combination of its ``inputs`` dimensions and a row for
each combination of the others. Its value is ``integers() * scales()``, with one scale for each run
of ``group_size`` columns. Weights are symmetric, so their zero point is always 0.

A balanced weight also has a factor for each column. Activations are multiplied by it before they
are rounded, so it is part of the weight's value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prunus.base.dims import Dims

Activations = Literal["float", "dynamic", "static"]

MAX_GROUP_SIZE = 4096


@dataclass(frozen=True)
class Scheme:
    """How a weight is rounded, and the activation that it multiplies."""

    bits: int
    inputs: tuple[int, ...]  # the dimensions that are summed over, ascending
    group_size: int | None = None  # at 4 bits. At 8 bits a row is one group.
    activations: Activations = "float"
    is_balanced: bool = False  # only for a matrix with dynamic activations

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the largest integer."""
        if self.bits == 4:
            return -8, 7
        # Without VNNI, two products with 8-bit activations are added in 16 bits, which must hold.
        return (-127, 127) if self.activations == "float" else (-63, 63)

    def matrix(self, weight: Tensor) -> Tensor:
        return Dims((), self.inputs).as_matrix(weight)

    def unfolded(self, matrix: Tensor, shape: Sequence[int]) -> Tensor:
        """The inverse of ``matrix``."""
        return Dims((), self.inputs).from_matrix(matrix, shape)

    def grouped(self, matrix: Tensor) -> Tensor:
        """As (rows, groups, columns of a group). Zeros fill up the last group."""
        size = self.group_size or matrix.shape[1]
        if missing := -matrix.shape[1] % size:
            matrix = F.pad(matrix, (0, missing))
        return matrix.reshape(len(matrix), matrix.shape[1] // size, size)

    def rows(self, shape: Sequence[int]) -> list[int]:
        return [size for dim, size in enumerate(shape) if dim not in self.inputs]

    def layout(self, shape: Sequence[int]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each stored tensor, under the names that torchao gives them."""
        if self.group_size:
            groups = -(-math.prod(shape[dim] for dim in self.inputs) // self.group_size)
            return {
                "qdata": ((*self.rows(shape), groups * self.group_size // 2), torch.uint8),
                "scale": ((*self.rows(shape), groups), torch.bfloat16),
            }
        by_row = tuple(1 if dim in self.inputs else size for dim, size in enumerate(shape))
        found = {"qdata": (tuple(shape), torch.int8), "scale": (by_row, torch.float32)}
        if self.activations == "static":
            found["act_quant_scale"] = ((), torch.float32)
            found["act_quant_zero_point"] = ((), torch.int8)
        if self.is_balanced:
            found["act_pre_scale"] = ((shape[self.inputs[0]],), torch.bfloat16)
        return found

    def nbytes(self, shape: Sequence[int]) -> int:
        return sum(math.prod(size) * dtype.itemsize for size, dtype in self.layout(shape).values())

    @staticmethod
    def from_json(data: dict[str, Any], shape: Sequence[int]) -> Scheme:
        """Raises ``ValueError``, ``TypeError`` or ``LookupError`` unless it fits this shape."""
        bits, size, activations = data["bits"], data["group_size"], data["activations"]
        inputs = tuple(dim for dim in range(len(shape)) if dim in data["inputs"])
        if bits == 4:
            fits = is_group_size(size) and activations == "float"
        else:
            fits = bits == 8 and size is None and activations in get_args(Activations)
        is_balanced = data.get("is_balanced", False)
        if is_balanced:
            fits = fits and activations == "dynamic" and (len(shape), len(inputs)) == (2, 1)
        if not fits or not inputs or list(inputs) != list(data["inputs"]):
            raise ValueError(f"{data} is no way to quantise a weight of the shape {shape}")
        return Scheme(int(bits), inputs, size, activations, bool(is_balanced))


def is_group_size(size: object) -> bool:
    return type(size) is int and 2 <= size <= MAX_GROUP_SIZE and size % 2 == 0


@dataclass(frozen=True, eq=False)
class QuantizedParts:
    """The tensors that a quantised weight stores. They are its own, and no copies.

    At 8 bits, ``qdata`` has the weight's shape and ``scale`` broadcasts to it. At 4 bits, a group's
    bytes hold its first half in their low four bits and its second half in their high four, each
    number plus 8. That is the layout of GGUF's Q4_0, and as there a scale may be negative.
    """

    scheme: Scheme
    shape: tuple[int, ...]
    dtype: torch.dtype  # of the weight that it stands for
    qdata: Tensor
    scale: Tensor
    act_quant_scale: Tensor | None = None  # these two only for static activations
    act_quant_zero_point: Tensor | None = None
    act_pre_scale: Tensor | None = None  # a balanced weight's factors, which are powers of two

    @staticmethod
    def of(
        like: Tensor,
        scheme: Scheme,
        integers: Tensor,
        scales: Tensor,
        factors: Tensor | None = None,
    ) -> QuantizedParts:
        """Pack what ``integers`` and ``scales`` give back, for a weight like this one."""
        layout = scheme.layout(like.shape)
        if scheme.bits == 4:
            low, high = (scheme.grouped(integers) + 8).to(torch.uint8).chunk(2, -1)
            qdata = (low | high << 4).reshape(layout["qdata"][0])
        else:
            qdata = scheme.unfolded(integers.to(torch.int8), like.shape).contiguous()
        scale = scales.reshape(layout["scale"][0]).to(layout["scale"][1])
        if factors is not None:
            factors = factors.to(scale.device, layout["act_pre_scale"][1])
        shape = tuple(like.shape)
        return QuantizedParts(scheme, shape, like.dtype, qdata, scale, act_pre_scale=factors)

    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> QuantizedParts:
        changed: dict[str, Any] = {name: change(each) for name, each in self.tensors().items()}
        return replace(self, **changed)

    def integers(self) -> Tensor:
        """As (rows, columns), in int8."""
        if self.scheme.group_size is None:
            return self.scheme.matrix(self.qdata)
        pairs = self.qdata.reshape(-1, self.scale.shape[-1], self.scheme.group_size // 2)
        numbers = torch.cat([pairs & 15, pairs >> 4], -1).flatten(1).to(torch.int8) - 8
        return numbers[:, : math.prod(self.shape[dim] for dim in self.scheme.inputs)]

    def scales(self) -> Tensor:
        """As (rows, groups), in float32."""
        return self.scale.reshape(-1, self.scale.shape[-1] if self.scheme.bits == 4 else 1).float()

    def matrix(self) -> Tensor:
        """The weight's value as (rows, columns), in float32."""
        integers = self.integers()
        values = self.scheme.grouped(integers).float().mul_(self.scales()[..., None])
        values = values.flatten(1)[:, : integers.shape[1]]
        return values if self.act_pre_scale is None else values.mul_(self.act_pre_scale)

    def dequantize(self) -> Tensor:
        return self.scheme.unfolded(self.matrix(), self.shape).to(self.dtype).contiguous()

    def rounded_input(self, x: Tensor) -> Tensor:
        """The values that stand for the activation ``x`` in a product with this weight."""
        if self.scheme.activations == "float":
            return x
        grid = self.act_quant_scale, self.act_quant_zero_point
        return round_activation(x, *grid, factors=self.act_pre_scale)


def round_activation(
    x: Tensor,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    """Round to int8 and back: statically, or else symmetrically with a scale for each last row."""
    if factors is not None:
        return round_activation(x.float() * factors, scale, zero_point).div_(factors).to(x.dtype)
    values = x.float()
    if scale is None or zero_point is None:
        peaks = values.abs().amax(-1, keepdim=True)
        scale, zero_point = (
            (peaks / 127.5).clamp(min=torch.finfo(torch.float32).eps),
            values.new_zeros(()),
        )
    shift = zero_point.float()
    integers = (values * (1 / scale)).round_().add_(shift).clamp_(-128, 127)
    return integers.sub_(shift).mul_(scale).to(x.dtype)


class Quantized:
    """A base class of the tensors that ``prunus.quantize`` puts into a model."""

    def parts(self) -> QuantizedParts:
        raise NotImplementedError


def quantized_parts(tensor: Tensor) -> QuantizedParts | None:
    """A weight's integers, scales, group size and activation scheme. None unless it is quantised.

    Linear layers with "dynamic" activations round each row of their input as ``round_activation``
    does. Convolutions with "static" ones round all of it with the stored scale and zero point.
    Every other operator sees the weight as ``dequantize()`` gives it.
    """
    return tensor.parts() if isinstance(tensor, Quantized) else None


def is_quantized(model: nn.Module) -> bool:
    return any(map(quantized_parts, model.parameters()))


def stored_bytes(tensor: Tensor) -> int:
    parts = quantized_parts(tensor)
    return parts.scheme.nbytes(parts.shape) if parts else tensor.numel() * tensor.element_size()
