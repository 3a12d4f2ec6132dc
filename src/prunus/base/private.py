"""Every private torch API outside the compiler. tests/base/test_private.py pins each."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._ops import OpOverload
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as Norm
from torch.nn.modules.conv import _ConvNd as Convolution
from torch.nn.modules.conv import _ConvTransposeNd as TransposedConvolution
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from prunus.base.errors import PrunusError

__all__ = ["BatchNorm", "Convolution", "Norm", "OpOverload", "TransposedConvolution"]


def _find(owner: Any, path: str) -> Any:
    try:
        return reduce(getattr, path.split("."), owner)
    except AttributeError as error:
        raise PrunusError(
            f"This needs torch's private {path}, which torch {torch.__version__} does not have. "
            "Upgrade prunus, or use torch 2.14."
        ) from error


class DispatchMode(TorchDispatchMode):
    """Override ``dispatch`` to see each operator."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)

    def dispatch(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports Dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self.dispatch(func, args, kwargs or {})


def below_autograd() -> AbstractContextManager[None]:
    """In this block, composite operators such as ``linear`` reach a dispatch mode whole."""
    guard: AbstractContextManager[None] = _find(torch, "_C._AutoDispatchBelowAutograd")()
    return guard


@cache
def schema(func: OpOverload) -> Any:
    return _find(func, "_schema")


def overload_name(func: OpOverload) -> str:
    return str(_find(func, "_overloadname"))


def as_overload(operator: Any) -> OpOverload | None:
    """The operator behind ``torch.ops.NAMESPACE.NAME`` or a ``custom_op``, if it is one."""
    if isinstance(operator, _find(torch, "_library.custom_ops.CustomOpDef")):
        operator = _find(operator, "_opoverload")
    if isinstance(operator, _find(torch, "_ops.OpOverloadPacket")):
        operator = getattr(operator, operator.overloads()[0])
    return operator if isinstance(operator, OpOverload) else None


def storage_id(tensor: Tensor) -> int:
    """Unlike ``data_ptr``, this tells meta tensors apart and does not count as a write."""
    if tensor.layout != torch.strided:
        return id(tensor)
    return int(tensor.untyped_storage()._cdata)


def memory_of(storage: UntypedStorage) -> memoryview:
    """The bytes of a storage on the CPU. Going through numpy would fix its size for good."""
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))


def swap_memory(storage: UntypedStorage, other: UntypedStorage) -> None:
    """Every tensor on either storage then reads the other's memory."""
    _find(storage, "_swap_data_ptr_")(other)


def can_share_data(tensor: Tensor, other: Tensor) -> bool:
    """Whether ``tensor.data = other`` is allowed."""
    return bool(_find(torch, "_has_compatible_shallow_copy_type")(tensor, other))


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version(tensor: Tensor) -> int:
    """Autograd's count of writes. It is only read to be set back, so that must be possible."""
    _find(torch._C, "_autograd._unsafe_set_version_counter")
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, count: int) -> None:
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def multiply_each(tensors: list[Tensor], factors: Sequence[Tensor]) -> None:
    """In place, in a few launches."""
    _find(torch, "_foreach_mul_")(tensors, factors)


def registered_tensors(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own parameters and buffers, with those that are None or occur twice."""
    return {**module._parameters, **module._buffers}


def foreign_store(module: nn.Module) -> str | None:
    """The class that a library has put in the place of the module's dict of parameters."""
    return None if isinstance(module._parameters, dict) else type(module._parameters).__name__


def rebuild_buckets(wrapper: DistributedDataParallel) -> None:
    """DDP's gradient buckets have the old sizes. It builds new ones when it is unpickled."""
    register_hook = _find(torch._C, "_distributed_c10d._register_comm_hook")
    hooks = _find(wrapper, "_comm_hooks")
    _find(wrapper, "_remove_autograd_hooks")()
    # The whole of its fields, since __getstate__ refuses any process group but the default.
    wrapper.__setstate__(dict(vars(wrapper)))
    wrapper._static_graph_delay_allreduce_enqueued = False
    for hook, state in hooks:
        register_hook(wrapper.reducer, state, hook)
