"""Half precision on a processor without it, where torch's products are 10 to 35 times slower."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from prunus.base.comparing import HALF
from prunus.base.nested import leaves, map_leaves
from prunus.base.private import OpOverload, schema
from prunus.base.running import Watcher
from prunus.base.stream.paging import HEAVY
from prunus.base.stream.state import current_stream

_PRODUCTS = HEAVY | {"convolution_backward", "_scaled_dot_product_flash_attention_for_cpu_backward"}


class Widening(Watcher):
    """Multiplies in float32 there, and rounds the result as the product itself would."""

    def operate(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_product(func) and (operands := leaves(args, Tensor)) and _is_slow(operands[0]):
            dtype = operands[0].dtype
            result = func(
                *map_leaves(args, Tensor, _widened), **map_leaves(kwargs, Tensor, _widened)
            )
            return map_leaves(result, Tensor, lambda each: each.to(dtype))
        return func(*args, **kwargs)


def widening(tensors: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """For work that has no watcher, and pays for one only if any of these tensors needs it."""
    return Widening() if any(map(_is_slow, tensors)) else nullcontext()


@cache
def _is_product(func: OpOverload) -> bool:
    return schema(func).name.removeprefix("aten::") in _PRODUCTS and not schema(func).is_mutable


def _is_slow(tensor: Tensor) -> bool:
    stream = current_stream()
    is_here = tensor.is_cpu and (stream is None or stream.device.type == "cpu")
    return is_here and tensor.dtype in lacking_dtypes()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor


@cache
def lacking_dtypes() -> list[torch.dtype]:
    has = torch.cpu.get_capabilities()
    features = {torch.bfloat16: "avx512_bf16", torch.float16: "avx512_fp16"}
    return [dtype for dtype, name in features.items() if not has.get(name, True)]
