"""Watch torch functions as Python calls them, where sizes are still formulas."""

from __future__ import annotations

import math
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from prunus.tracing.algebra.axes import Reason, find
from prunus.tracing.recorder import Recorder
from prunus.tracing.rules.strided import traced_strides
from prunus.tracing.size_arguments import SizeArguments
from prunus.tracing.sizes import Size
from prunus.tracing.tape import Role

_SHAPE, _DATA, _SET_DATA = Tensor.shape.__get__, Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_COUNTS = (Tensor.numel, Tensor.nelement, torch.numel)
_EXITS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr)
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)


def _opened(function: Any) -> Any:
    """A copy of a Python torch function that runs its own body under a function mode."""
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__)


# Long enough to compute sizes of their own, which must be followed.
_OPENED = {F.multi_head_attention_forward: _opened(F.multi_head_attention_forward)}


class CallWatcher(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.shape_env = recorder, recorder.tape.shape_env

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.shape_env.listening:
            return func(*args, **kwargs)
        if func in _OPENED:
            with self:
                return _OPENED[func](*args, **kwargs)
        if func == _SHAPE or func is Tensor.size:
            return self._shape(func, args, kwargs)
        if func in _COUNTS:
            return math.prod(self._shape(_SHAPE, args, {}))
        if func is Tensor.stride:
            return self._stride(args, kwargs)
        if func is Tensor.__len__ and args[0].dim():
            self.shape_env.count(self._shape(Tensor.size, (args[0], 0), {}))
        self.recorder.run.left_torch |= func is Tensor.item
        if func == _DATA:
            func = Tensor.detach
        elif func in _EXITS or func == _SET_DATA:
            reason = Reason("the code takes its values out of torch", self.shape_env.locate())
            self.recorder.run.left_torch = True
            for tensor in args[: 2 if func == _SET_DATA else 1]:
                self.recorder.escape(tensor, reason)
        return self._call(func, args, kwargs)

    def _shape(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        axes = self.recorder.axes_of(args[0])
        if axes is None:
            return result
        if isinstance(result, int):
            axes = (axes[args[1] if len(args) > 1 else kwargs["dim"]],)
        for axis in axes:
            find(axis).was_read = True
        sizes = [self.shape_env.size_of(axis) for axis in axes]
        return sizes[0] if isinstance(result, int) else torch.Size(sizes)

    def _stride(self, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor = args[0]
        dim = args[1] if args[1:] else kwargs.get("dim")
        strides = tensor.stride()
        if self.recorder.axes_of(tensor) is not None:
            strides = traced_strides(self.recorder.value(tensor), self.shape_env) or strides
        return strides if dim is None else strides[dim]

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, shape_env = self.recorder, self.shape_env
        size_arguments = recorder.size_arguments = SizeArguments(args, kwargs)
        if func in _INDEXING and isinstance(args[1], Tensor) and args[1].dim() == 0:
            size_arguments.index = recorder.value(args[1])
        start = len(recorder.run.nodes)
        shape_env.listening = False
        try:
            result = func(*args, **kwargs)
        finally:
            shape_env.listening, recorder.size_arguments = True, SizeArguments()
        if isinstance(result, Tensor) and size_arguments.unused():
            self._follow_whole_shape(result, size_arguments)
        if unused := size_arguments.unused():
            roles = {node.role for node in recorder.run.nodes[start:]}
            as_number = Role.POINTWISE in roles and roles <= {Role.POINTWISE, Role.MOVEMENT}
            for size in unused:
                if as_number or func in (torch.tensor, torch.as_tensor, torch.scalar_tensor):
                    shape_env.scale(size)
                else:
                    name = getattr(func, "__name__", "a function")
                    shape_env.pin(size, f"the code passes this size to {name}")
        return result

    def _follow_whole_shape(self, result: Tensor, given: SizeArguments) -> None:
        """A function may be told its result's whole shape, and use only a part of it."""
        axes = self.recorder.axes_of(result) or ()
        if len(axes) < 2:
            return
        for axis, size in zip(axes, given.sizes([axis.size for axis in axes]), strict=True):
            if isinstance(size, Size):
                self.shape_env.require(self.shape_env.size_of(axis), "==", size)
