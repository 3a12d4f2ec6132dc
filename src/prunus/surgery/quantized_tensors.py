"""The tensors that hold quantised weights in a model. Importing this imports torchao.

torchao's own types serve ``F.linear`` and little else, and none holds 4 bits in 4 bits on every
device. These extend them, so that any operator works: one with no better way sees the weight's
floating-point value.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.quantization import Int8Tensor, MappingType, PerRow, PerTensor
from torchao.quantization.quantize_.workflows import QuantizeTensorToInt8Kwargs
from torchao.utils import TorchAOBaseTensor

from prunus.base.errors import PrunusError
from prunus.base.nested import map_leaves
from prunus.base.private import OpOverload
from prunus.base.quantized import Activations, Quantized, QuantizedParts, Scheme, quantized_parts
from prunus.base.rounding import round_weight
from prunus.base.running import written

aten = torch.ops.aten

READ_ONLY = (
    "A quantised weight cannot be edited or trained in place. Change the floating-point model, "
    "then quantise it, or use load_state_dict."
)
_CASTS = (aten.to, aten.type_as, aten.contiguous)
_ROW_PRODUCTS = (F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)


class _Operators(Quantized):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__setitem__ and isinstance(args[0], Quantized):
            raise PrunusError(READ_ONLY)  # it would write into a temporary value
        if func in _ROW_PRODUCTS and args and type(args[0]) is Tensor and args[0].dim() > 2:
            args = (args[0].contiguous(), *args[1:])  # or it becomes a batched product
        return TorchAOBaseTensor.__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0]
        if func is aten.copy_.default and isinstance(first, Quantized):
            return _assign(first, args[1])
        if any(isinstance(tensor, Quantized) for tensor in written(func, args, kwargs)):
            raise PrunusError(READ_ONLY)
        if func.is_view and isinstance(first, Quantized):
            # Autograd demands that a view be of the same kind as its base.
            with torch.inference_mode(args[0].is_inference()):
                return _operate(func, args, kwargs)
        return _operate(func, args, kwargs)

    def dequantize(self, output_dtype: torch.dtype | None = None) -> Tensor:
        parts = self.parts()
        return replace(parts, dtype=output_dtype or parts.dtype).dequantize()

    def __repr__(self) -> str:
        parts = self.parts()
        return f"{type(self).__name__}({parts.shape}, {parts.dtype}, {parts.scheme})"


class Int8Weight(_Operators, Int8Tensor):  # type: ignore[misc]
    optional_tensor_attribute_names = [*Int8Tensor.optional_tensor_attribute_names, "inputs"]  # noqa: RUF012

    def __new__(cls, *args: Any, inputs: tuple[int, ...], **kwargs: Any) -> Any:
        return super().__new__(cls, *args, **kwargs)

    def __init__(self, *args: Any, inputs: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.inputs = inputs

    def parts(self) -> QuantizedParts:
        activations: Activations = "float"
        if self.act_quant_kwargs is not None:
            activations = "dynamic" if self.act_quant_scale is None else "static"
        scheme = Scheme(8, self.inputs, None, activations, self.act_pre_scale is not None)
        grid = self.act_quant_scale, self.act_quant_zero_point
        stored = self.qdata, self.scale, *grid, self.act_pre_scale
        return QuantizedParts(scheme, tuple(self.qdata.shape), self.dtype, *stored)


class Int4Weight(_Operators, TorchAOBaseTensor):  # type: ignore[misc]
    tensor_data_names = ["qdata", "scale"]  # noqa: RUF012
    tensor_attribute_names = ["shape", "dtype", "inputs", "group_size"]  # noqa: RUF012

    def __new__(cls, qdata: Tensor, scale: Tensor, shape: Any, dtype: torch.dtype, *_: Any) -> Any:
        # The way that torchao documents for its subclasses.
        return cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=qdata.device)

    def __init__(self, qdata: Tensor, scale: Tensor, *attributes: Any) -> None:
        super().__init__()
        self.qdata, self.scale = qdata, scale
        _, _, self.inputs, self.group_size = attributes

    def parts(self) -> QuantizedParts:
        scheme = Scheme(4, self.inputs, self.group_size)
        return QuantizedParts(scheme, tuple(self.shape), self.dtype, self.qdata, self.scale)


torch.serialization.add_safe_globals([Int8Weight, Int4Weight])


def as_tensor(parts: QuantizedParts) -> Tensor:
    scheme = parts.scheme
    if scheme.bits == 8:
        return Int8Weight(**_torchao_fields(parts), inputs=scheme.inputs)
    attributes = (parts.shape, parts.dtype, scheme.inputs, scheme.group_size)
    return Int4Weight(parts.qdata, parts.scale, *attributes)


def as_torchao(parts: QuantizedParts) -> Any:
    """An 8-bit weight as torchao's plain ``Int8Tensor``, over the same memory."""
    return Int8Tensor(**_torchao_fields(parts))


def _torchao_fields(parts: QuantizedParts) -> dict[str, Any]:
    inputs = parts.scheme.inputs
    activations = {
        "dynamic": QuantizeTensorToInt8Kwargs(PerRow()),
        "static": QuantizeTensorToInt8Kwargs(PerTensor(), MappingType.ASYMMETRIC),
    }
    return {
        **parts.tensors(),
        "block_size": [size if dim in inputs else 1 for dim, size in enumerate(parts.shape)],
        "dtype": parts.dtype,
        "act_quant_kwargs": activations.get(parts.scheme.activations),
    }


def _operate(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    handler = _HANDLERS.get(func)
    result = handler(func, *args, **kwargs) if handler else None
    if result is not None:
        return result
    if func.overloadpacket in _CASTS:
        return func.decompose(*args, **kwargs)
    args, kwargs = map_leaves((args, kwargs), Quantized, _value)
    return func(*args, **kwargs)


def _value(tensor: Any) -> Any:
    parts = quantized_parts(tensor)
    return parts.dequantize() if parts else tensor


def _assign(weight: Any, source: Tensor) -> Any:
    """As ``load_state_dict`` does. Other values than those of the same kind are rounded."""
    own, new = weight.parts(), quantized_parts(source)
    if new is None or (new.scheme.bits, new.shape) != (own.scheme.bits, own.shape):
        values = _value(source).to(weight.device).expand(own.shape)
        if not values.isfinite().all():
            raise PrunusError("NaN or infinite values cannot go into a quantised weight.")
        warnings.warn(
            "New values for quantised weights were rounded without data, and activations keep "
            "their ranges. prunus.quantize on the floating-point model does better.",
            stacklevel=1,
        )
        rounded = round_weight(values, own.scheme, own.act_pre_scale)
        new = replace(own, qdata=rounded.qdata, scale=rounded.scale)
    if new.scheme == own.scheme:
        for name, tensor in own.tensors().items():
            tensor.copy_(new.tensors()[name])
    elif not isinstance(weight, torch.nn.Parameter):
        raise PrunusError(  # it would change this alias, and not the model's weight
            "These weights are quantised in different ways. Use load_state_dict to copy one."
        )
    else:
        copied = new.map(lambda tensor: tensor.to(weight.device, copy=True))
        vars(weight).update(vars(as_tensor(copied)))
    return weight


# Each handler returns None where it has nothing better than the floating-point value.


def _alias(func: OpOverload, weight: Any) -> Tensor:
    return as_tensor(weight.parts().map(Tensor.detach))


def _copy(func: OpOverload, weight: Any, **options: Any) -> Tensor | None:
    dtype, device = options.get("dtype") or weight.dtype, options.get("device")
    if not dtype.is_floating_point:
        return None
    parts = weight.parts().map(lambda tensor: tensor.to(device=device, copy=True))
    return as_tensor(replace(parts, dtype=dtype))


def _transpose(func: OpOverload, weight: Any, *dims: Any) -> Tensor | None:
    parts = weight.parts()
    if len(parts.shape) != 2 or func(torch.empty(1, 2, device="meta"), *dims).shape != (2, 1):
        return None
    return as_tensor(_transposed(parts))


def _transposed(parts: QuantizedParts) -> QuantizedParts:
    scheme = replace(parts.scheme, inputs=(1 - parts.scheme.inputs[0],))
    if scheme.bits == 8:
        parts = replace(parts, qdata=parts.qdata.t(), scale=parts.scale.t())
    return replace(parts, scheme=scheme, shape=parts.shape[::-1])


def _pick(func: OpOverload, weight: Any, *rest: Any, **options: Any) -> Tensor | None:
    """Some rows of an embedding, or some experts of a stack, without the value of the others."""
    parts = quantized_parts(weight)
    if parts is None or 0 in parts.scheme.inputs:
        return None
    numbers = torch.arange(len(weight), device=weight.device)
    if func is aten.embedding.default:
        index = func(numbers[:, None], rest[0])[..., 0]
    elif _picks_rows(func, rest):
        index = func(numbers, *rest, **options)
    else:
        return None
    flat, inner = index.flatten(), parts.shape[1:]
    picked = replace(parts, qdata=parts.qdata[flat], scale=parts.scale[flat])
    return replace(picked, shape=(len(flat), *inner)).dequantize().view(*index.shape, *inner)


def _picks_rows(func: OpOverload, arguments: Any) -> bool:
    if func is aten.index.Tensor:
        return len(arguments[0]) == 1 and arguments[0][0].dtype != torch.bool
    return bool(arguments[:1] == (0,))


def _product(func: OpOverload, *args: Any, **options: Any) -> Tensor | None:
    """Rows of an activation times the weight, in any of the ways to write that."""
    if func is aten.addmm.default:
        bias, x, weight = args
    else:
        x, weight, bias = (*args, None)[:3]
    parts = quantized_parts(weight)
    if parts is None or options or len(parts.shape) != 2 or isinstance(x, Quantized):
        return None
    if x.layout != torch.strided:
        return None
    parts = parts if func is aten.linear.default else _transposed(parts)
    if parts.scheme.inputs != (1,) or x.dtype != parts.dtype or x.shape[-1:] != parts.shape[1:]:
        return None
    if parts.scheme.activations == "dynamic" and x.numel() and _has_integer_product(x.device):
        # In float32, since the sums before the weight's scale overflow float16.
        operands = (x.float(), as_torchao(parts))
        y: Tensor = Int8Tensor.__torch_function__(F.linear, (Int8Tensor,), operands).to(x.dtype)
    else:
        y = F.linear(parts.rounded_input(x), parts.matrix().to(x.dtype))
    return y if bias is None else y.add_(_value(bias))


@cache
def _has_integer_product(device: torch.device) -> bool:
    """On other CPUs, torch's is a plain loop that is far slower than floating point."""
    if device.type == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_vnni"))
    return device.type == "cuda"


def _convolve(func: OpOverload, x: Tensor, weight: Any, *rest: Any, **options: Any) -> Any:
    parts = quantized_parts(weight)
    if parts is None or parts.scheme.activations != "static":
        return None
    return func(parts.rounded_input(x), parts.dequantize(), *rest, **options)


def _for(handler: Callable[..., Any], *operators: Any) -> dict[Any, Callable[..., Any]]:
    return dict.fromkeys(operators, handler)


# Below autograd and in inference mode, composite operators such as ``linear`` arrive whole.
_HANDLERS = {
    **_for(_alias, aten.detach.default, aten.alias.default),
    **_for(_copy, aten.clone.default, aten._to_copy.default),
    **_for(_transpose, aten.t.default, aten.transpose.int, aten.permute.default),
    **_for(_transpose, aten.numpy_T.default, aten.mT.default),
    **_for(_pick, aten.embedding.default, aten.select.int, aten.slice.Tensor),
    **_for(_pick, aten.index.Tensor, aten.index_select.default),
    **_for(_product, aten.linear.default, aten.matmul.default, aten.mm.default, aten.addmm.default),
    **_for(_convolve, aten.convolution.default, aten.conv1d.default, aten.conv1d.padding),
    **_for(_convolve, aten.conv2d.default, aten.conv2d.padding),
    **_for(_convolve, aten.conv3d.default, aten.conv3d.padding),
}
