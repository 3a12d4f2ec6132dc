"""Keeps the weights of quantised linear layers and embeddings in integers on a GPU.

They are unpacked by plain operators at each call. Inductor fuses those into the product if there is
one row, and int8 inputs meet int8 weights in cuBLAS.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from prunus.compiler import graphs
from prunus.compiler.capture.weights import AdaptedWeight
from prunus.compiler.graphs import Emit, value
from prunus.compiler.kernels import layers
from prunus.compiler.kernels.rounding import in_steps, rounded
from prunus.compiler.passes import quantized
from prunus.compiler.passes.quantized import WeightUse

aten = torch.ops.aten

# torch._int_mm takes more than so many rows, and widths that are multiples of the second number.
FEW_ROWS, ALIGNMENT = 16, 8


def lower(graph: fx.Graph, weights: Mapping[str, AdaptedWeight]) -> None:
    """A weight with a LoRA is left to be added up in floating point."""
    for node in list(graph.nodes):
        use = node.meta.get("quantized")
        if node.target == aten.embedding.default:
            _lower_embedding(node, weights)
        elif use and not use.has_lora and use.scheme.activations != "static":
            layer = layers.bare_layer(node)
            if layer is not None:
                _lower_linear(node, layer, use)
    graph.eliminate_dead_code()


def _lower_embedding(node: fx.Node, weights: Mapping[str, AdaptedWeight]) -> None:
    table, indices, *_ = graphs.arguments(node).values()
    use = WeightUse.of(table, weights)
    if use is None or use.has_lora or use.scheme.inputs != (1,) or graphs.identity(indices):
        return
    with graphs.emitting_before(node) as emit:
        stored = _stored(emit, node, use)
        integers, scales = (emit(aten.embedding.default, part, indices) for part in stored)
        values = _values(emit, use, integers, scales, value(table).shape[1], value(table).device)
        graphs.replace(node, emit(aten._to_copy.default, values, dtype=value(table).dtype))


def _lower_linear(node: fx.Node, layer: layers.FusedLayer, use: WeightUse) -> None:
    x, shape, dtype = layer.x, layer.geometry.weight, layer.geometry.dtype
    rows = value(x).numel() // shape[1]
    is_one_row = graphs.same_sizes(rows, 1)
    is_rounded = use.scheme.activations == "dynamic"
    with graphs.emitting_before(node) as emit:
        integers, scales = _stored(emit, node, use)
        if is_rounded and not is_one_row and not any(size % ALIGNMENT for size in shape):
            needs_rows = not isinstance(rows, int) or rows <= FEW_ROWS
            result = _integer_product(emit, x, integers, scales, needs_rows)
        else:
            weight = _values(emit, use, integers, scales, shape[1], layer.geometry.device)
            x = rounded(emit, x, None, dtype) if is_rounded else x
            if is_one_row:
                products = emit(aten.mul.Tensor, emit(aten.unsqueeze.default, x, -2), weight)
                result = emit(aten.sum.dim_IntList, products, [-1])
            else:
                weight = emit(aten._to_copy.default, weight, dtype=dtype)
                result = emit(aten.matmul.default, x, emit(aten.t.default, weight))
        if layer.bias is not None:
            result = emit(aten.add.Tensor, result, layer.bias)
        result = emit(aten._to_copy.default, result, dtype=dtype)
    graphs.replace(node, result)


def _integer_product(emit: Emit, x: fx.Node, integers: Any, scales: Any, needs_rows: bool) -> Any:
    steps, step = in_steps(emit, x, None)
    steps = emit(aten._to_copy.default, steps, dtype=torch.int8)
    matrix = emit(aten.reshape.default, steps, [-1, value(x).shape[-1]])
    if needs_rows:
        matrix = emit(aten.constant_pad_nd.default, matrix, [0, 0, FEW_ROWS, 0])
    sums = emit(aten._int_mm.default, matrix, emit(aten.t.default, integers))
    if needs_rows:
        sums = emit(aten.slice.Tensor, sums, 0, FEW_ROWS)
    sums = emit(aten.mul.Tensor, sums, emit(aten.t.default, scales))
    leading = [emit(aten.sym_size.int, x, dim) for dim in range(value(x).ndim - 1)]
    return emit(aten.mul.Tensor, emit(aten.reshape.default, sums, [*leading, -1]), step)


def _stored(emit: Emit, node: fx.Node, use: WeightUse) -> tuple[Any, Any]:
    """The integers and the scales, as matrices with a row for each output."""
    integers = quantized.part(node.graph, use, "packed" if use.scheme.bits == 4 else "integers")
    return emit(aten.contiguous.default, integers), quantized.part(node.graph, use, "scales")


def _values(
    emit: Emit, use: WeightUse, integers: Any, scales: Any, columns: int, device: torch.device
) -> Any:
    """The rows in float32."""
    numbers = emit(aten._to_copy.default, integers, dtype=torch.int32)
    numbers.meta.pop("identity", None)  # or it would become a derived weight
    if use.scheme.group_size is None:
        return emit(aten.mul.Tensor, numbers, scales)
    pairs = emit(aten.unflatten.int, numbers, -1, [-1, 1, use.scheme.group_size // 2])
    shifts = emit(aten.arange.start_step, 0, 8, 4, dtype=torch.int32, device=device)
    halves = emit(aten.bitwise_right_shift.Tensor, pairs, emit(aten.unsqueeze.default, shifts, 1))
    numbers = emit(aten.sub.Tensor, emit(aten.bitwise_and.Scalar, halves, 15), 8)
    scales = emit(aten.unflatten.int, scales, -1, [-1, 1, 1])
    values = emit(aten.flatten.using_ints, emit(aten.mul.Tensor, numbers, scales), -3)
    return emit(aten.slice.Tensor, values, -1, 0, columns)
