"""Whether two results are the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prunus.base.nested import map_leaves
from prunus.base.private import OpOverload, schema
from prunus.base.running import Watcher

HALF = (torch.float16, torch.bfloat16)


def difference(
    got: Sequence[Tensor], want: Sequence[Tensor], order: float = math.inf, least: float = 1e-30
) -> float:
    """The largest error of any tensor, as a share of that tensor's largest wanted value.

    With ``order=2``, both are norms. A wanted value counts as ``least`` if it is smaller. The
    result is infinite if shapes or integers differ, or a NaN or an infinity does.
    """
    if [tensor.shape for tensor in got] != [tensor.shape for tensor in want]:
        return math.inf
    return max(
        (_difference(*pair, order, least) for pair in zip(got, want, strict=True)), default=0.0
    )


def _difference(got: Tensor, want: Tensor, order: float, least: float) -> float:
    if want.is_meta or not want.numel():
        return 0.0
    got, want = got.to_dense(), want.to_dense()
    if torch.equal(got, want):
        return 0.0
    is_inexact = want.is_floating_point() or want.is_complex()
    if not is_inexact or not _same_where_not_finite(got, want):
        return math.inf
    got, want = (upcast(tensor).nan_to_num(0, 0, 0) for tensor in (got, want))
    error, size = (torch.linalg.vector_norm(each, order) for each in (got - want, want))
    return float(error / size.clamp(min=least))


def _same_where_not_finite(got: Tensor, want: Tensor) -> bool:
    odd = ~(got.isfinite() & want.isfinite())
    return bool(((got == want) | (got.isnan() & want.isnan()))[odd].all())


def rounding(tensors: Sequence[Tensor], least: float) -> float:
    """The difference that one rounding in these tensors' precision makes, or ``least``."""
    steps = [torch.finfo(tensor.dtype).eps for tensor in tensors if tensor.is_floating_point()]
    return max([least, *steps])


def is_same(got: Sequence[Tensor], want: Sequence[Tensor]) -> bool:
    """As far as sums in another order allow."""
    return difference(got, want) <= 4 * rounding(want, least=1e-5)


def upcast(tensor: Tensor) -> Tensor:
    """In float32 or better, without a gradient."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


class InFloat32(Watcher):
    """Runs a half-precision model in float32, so that its rounding hides no real difference."""

    def __init__(self) -> None:
        super().__init__()
        self._half: torch.dtype | None = None

    def operate(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.namespace != "aten":  # custom kernels may take nothing but half precision
            args, kwargs = map_leaves((args, kwargs), Tensor, self._narrow)
        elif not schema(func).is_mutable and func is not torch.ops.aten.view.dtype:
            args, kwargs = map_leaves((args, kwargs), (Tensor, torch.dtype), self._widen)
        return func(*args, **kwargs)

    def _widen(self, item: Tensor | torch.dtype) -> Tensor | torch.dtype:
        if isinstance(item, torch.dtype):
            return torch.float32 if item in HALF else item
        if item.dtype not in HALF:
            return item
        self._half = item.dtype
        return item.float()

    def _narrow(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._half) if self._half and tensor.dtype == torch.float32 else tensor
