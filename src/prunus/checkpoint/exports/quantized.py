"""Quantised weights in ONNX: integers, and the operators that turn them into their values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.extras import require
from prunus.base.quantized import QuantizedParts, quantized_parts
from prunus.base.state import Snapshot

# A runtime rounds activations in its own way, and a rounding step apart is no fault.
QUANTIZED_TOLERANCE = 0.1


@contextmanager
def as_floats(model: nn.Module) -> Iterator[dict[str, QuantizedParts]]:
    """For the block, the model has plain weights. Yields the quantised ones by all their names."""
    snapshot, weights = Snapshot(model), {}
    floats: dict[int, nn.Parameter] = {}
    try:
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            if parts := quantized_parts(parameter):
                if id(parameter) not in floats:
                    floats[id(parameter)] = nn.Parameter(parts.dequantize(), requires_grad=False)
                owner, _, key = name.rpartition(".")
                setattr(model.get_submodule(owner), key, floats[id(parameter)])
                weights[name] = parts
        yield weights
    finally:
        snapshot.restore()


def store_integers(graph: Any, weights: Mapping[str, QuantizedParts]) -> None:
    """Each weight becomes a DequantizeLinear. Static activations get a pair before their layer."""
    for name in sorted(weights.keys() & graph.initializers.keys()):
        stored, parts = graph.initializers.pop(name), weights[name]
        builder = _OnnxBuilder(graph, name, parts)
        for node, index in list(stored.uses()):
            if node.op_type == "Conv" and parts.scheme.activations == "static":
                node.replace_input_with(0, builder.rounded(node.inputs[0]))
            node.replace_input_with(index, builder.weight())
        if len(parts.shape) == 2:
            builder.finish_matrix()
    graph.sort()


class _OnnxBuilder:
    """Adds the nodes of one weight."""

    def __init__(self, graph: Any, name: str, parts: QuantizedParts) -> None:
        self.ir, self.graph, self.name, self.parts = require("onnxscript").ir, graph, name, parts
        self._weight: Any = None
        self._count = 0

    def weight(self) -> Any:
        if self._weight is None:
            self._weight = self._dequantized()
        return self._weight

    def finish_matrix(self) -> None:
        """A runtime has integer kernels only for a product that reads DequantizeLinear itself."""
        matrix, summed = self.weight(), self.parts.scheme.inputs[0]
        readers = [node for node, _ in matrix.uses()]
        # A tied weight is stored once, as it is.
        if readers and all(_swaps_two(node) for node in readers):
            matrix, summed = self._matrix(is_transposed=summed == 1), 1 - summed
            for node in readers:
                node.outputs[0].replace_all_uses_with(matrix)
        if self.parts.act_pre_scale is not None:
            self._apply_factors(matrix, summed, self.parts.act_pre_scale.to(self.parts.dtype))

    def _apply_factors(self, matrix: Any, summed: int, factors: Tensor) -> None:
        """To the input of a product, and for any other reader to the weight."""
        for node, index in list(matrix.uses()):
            if index == 1 and _summed_axis(node) == summed:
                place, shaped = 0, factors
            else:
                place, shaped = index, factors.unsqueeze(1 - summed)
            product = self._node("Mul", [node.inputs[place], self._constant(shaped)])
            node.replace_input_with(place, product)

    def rounded(self, value: Any) -> Any:
        """Unsigned, which x86 has its fast kernels for. The values are the same."""
        scale, zero = self.parts.act_quant_scale, self.parts.act_quant_zero_point
        assert scale is not None and zero is not None
        unsigned = (zero.int() + 128).to(torch.uint8)
        grid = [self._constant(scale.to(self.parts.dtype)), self._constant(unsigned)]
        integers = self._node("QuantizeLinear", [value, *grid])
        return self._node("DequantizeLinear", [integers, *grid])

    def _dequantized(self) -> Any:
        parts, scheme = self.parts, self.parts.scheme
        rows = [dim for dim in range(len(parts.shape)) if dim not in scheme.inputs]
        if len(parts.shape) == 2:
            return self._matrix(is_transposed=scheme.inputs == (0,))
        if scheme.bits == 8 and len(rows) == 1:
            scales = self._constant(parts.scale.flatten().to(parts.dtype))
            return self._node(
                "DequantizeLinear", [self._constant(parts.qdata), scales], axis=rows[0]
            )
        order = [*rows, *scheme.inputs]
        shape = self._constant(torch.tensor([parts.shape[dim] for dim in order]))
        unfolded = self._node("Reshape", [self._matrix(is_transposed=False), shape])
        return self._node(
            "Transpose", [unfolded], perm=sorted(range(len(order)), key=order.__getitem__)
        )

    def _matrix(self, is_transposed: bool) -> Any:
        """As (rows, columns), or the other way round."""
        integers, scales = self.parts.integers(), self.parts.scales().to(self.parts.dtype)
        if is_transposed:
            integers, scales = integers.T, scales.T
        size = self.parts.scheme.group_size
        if size is None:
            inputs = [self._constant(integers), self._constant(scales.flatten())]
            return self._node("DequantizeLinear", inputs, axis=int(is_transposed))
        inputs = [self._constant(integers, self.ir.DataType.INT4), self._constant(scales)]
        return self._node("DequantizeLinear", inputs, axis=int(not is_transposed), block_size=size)

    def _constant(self, tensor: Tensor, dtype: Any = None) -> Any:
        array = tensor.detach().cpu().contiguous().numpy()
        data = self.ir.tensor(array if dtype is None else array.astype(dtype.numpy()))
        kind = self.ir.TensorType(data.dtype)
        value = self.ir.Value(name=self._new_name(), shape=data.shape, type=kind, const_value=data)
        self.graph.register_initializer(value)
        return value

    def _node(self, operator: str, inputs: list[Any], **attributes: Any) -> Any:
        node = self.ir.node(operator, inputs, attributes, name=self._new_name())
        node.outputs[0].name = self._new_name()
        self.graph.append(node)
        return node.outputs[0]

    def _new_name(self) -> str:
        self._count += 1
        return f"{self.name}/{self._count}"


def _summed_axis(node: Any) -> int | None:
    """Of a matrix that this node multiplies the rows of its first input by."""
    if node.op_type == "Gemm" and not node.attributes.get_int("transA", 0):
        return int(node.attributes.get_int("transB", 0))
    return 0 if node.op_type == "MatMul" else None


def _swaps_two(node: Any) -> bool:
    order = node.attributes.get("perm")
    return node.op_type == "Transpose" and (order is None or list(order.value) == [1, 0])
