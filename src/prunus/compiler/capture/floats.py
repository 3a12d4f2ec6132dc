"""Traces a Python float as an input of the graph, so that another value compiles nothing."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "true_divide", "multiply"}


def _arithmetic(operation: Callable[[Any, Any], Any], sign: str, *, reflected: bool = False) -> Any:
    def apply(self: FloatInput, other: Any) -> Any:
        left, right = (other, self) if reflected else (self, other)
        if isinstance(other, Tensor):
            return _with_tensor(operation, left, right)
        if not _is_finite_number(other):
            return operation(_plain(left), _plain(right))
        if operation is operator.truediv and right == 0:
            raise ZeroDivisionError("float division by zero")
        return FloatInput(
            operation(_example(left), _example(right)),
            operation(_traced(left), _traced(right)),
            f"({_text(left)} {sign} {_text(right)})",
            self._guards,
        )

    return apply


def _comparison(operation: Callable[[Any, Any], Any], sign: str) -> Any:
    def compare(self: FloatInput, other: Any) -> Any:
        if other is None:
            return NotImplemented
        if not _is_finite_number(other):
            return operation(float(self), _plain(other))
        holds = operation(self._example, _example(other))
        condition = f"{self._text} {sign} {_text(other)}"
        self._guards.append(condition if holds else f"not {condition}")
        return holds

    return compare


def _on_value(operation: Callable[..., Any]) -> Any:
    return lambda *operands: operation(*map(_plain, operands))


class FloatInput:
    """Passes for a float while a model is traced.

    Arithmetic goes into the graph, and a comparison adds a guard. Any other use reads the value,
    and adds the guard that it stays the same. A subclass of float could be read unnoticed.
    """

    def __init__(self, example: float, tensor: Tensor, text: str, guards: list[str]) -> None:
        self._example = example
        self._tensor = tensor
        self._text = text
        self._guards = guards

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    def __float__(self) -> float:
        self._guards.append(f"{self._text} == {self._example!r}")
        return self._example

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1

    def __deepcopy__(self, _: Any) -> FloatInput:
        return self

    def __getattr__(self, name: str) -> Any:
        getattr(float, name)  # a name that floats lack needs no guard
        return getattr(float(self), name)

    __add__ = _arithmetic(operator.add, "+")
    __sub__ = _arithmetic(operator.sub, "-")
    __mul__ = _arithmetic(operator.mul, "*")
    __truediv__ = _arithmetic(operator.truediv, "/")
    __radd__ = _arithmetic(operator.add, "+", reflected=True)
    __rsub__ = _arithmetic(operator.sub, "-", reflected=True)
    __rmul__ = _arithmetic(operator.mul, "*", reflected=True)
    __rtruediv__ = _arithmetic(operator.truediv, "/", reflected=True)
    __eq__ = _comparison(operator.eq, "==")
    __ne__ = _comparison(operator.ne, "!=")
    __lt__ = _comparison(operator.lt, "<")
    __le__ = _comparison(operator.le, "<=")
    __gt__ = _comparison(operator.gt, ">")
    __ge__ = _comparison(operator.ge, ">=")
    __abs__ = _on_value(abs)
    __format__ = _on_value(format)
    __hash__ = _on_value(hash)
    __int__ = _on_value(int)
    __pow__ = _on_value(pow)
    __repr__ = _on_value(repr)
    __round__ = _on_value(round)
    __rpow__ = _on_value(lambda exponent, base: base**exponent)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.strip("_")
        is_arithmetic = name in _ARITHMETIC or name.removeprefix("i") in _ARITHMETIC
        has_tensor = any(isinstance(operand, Tensor) for operand in args)
        if is_arithmetic and has_tensor and len(args) == 2 and not kwargs:
            return _with_tensor(function, *args)
        return function(*map_aggregate(args, _plain), **map_aggregate(kwargs or {}, _plain))


class FloatsToTensors(TorchFunctionMode):
    """Keeps a float an input where the model makes a tensor of it."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and kwargs.keys() <= {"dtype", "device"}:
            shape, content = _filling(function, args)
            if type(content) is FloatInput:
                dtype = kwargs.get("dtype") or torch.get_default_dtype()
                filled = content._tensor.to(dtype).to(kwargs.get("device") or "cpu")
                return filled.expand(shape).clone()
        return function(*args, **kwargs)


def expression_of(number: FloatInput) -> str:
    return number._text


def _filling(function: Any, args: Any) -> tuple[Any, Any]:
    """The shape and the one value of the tensor that this call makes, if it is such a call."""
    if function is torch.full and len(args) == 2:
        return args[0], args[1]
    if function not in (torch.tensor, torch.as_tensor) or len(args) != 1:
        return None, None
    if type(args[0]) in (list, tuple) and len(args[0]) == 1:
        return [1], args[0][0]
    return [], args[0]


def _with_tensor(operation: Callable[[Any, Any], Tensor], left: Any, right: Any) -> Tensor:
    """The result has the dtype that it would have with a Python float."""
    tensor = left if isinstance(left, Tensor) else right
    is_fractional = tensor.is_floating_point() or tensor.is_complex()
    dtype = tensor.dtype if is_fractional else torch.get_default_dtype()
    precise = torch.promote_types(dtype, torch.float32)
    operands = [each if each is tensor else _traced(each).to(precise) for each in (left, right)]
    return operation(*operands).to(dtype)


def _is_finite_number(value: Any) -> bool:
    return type(value) is FloatInput or (type(value) in (int, float) and math.isfinite(value))


def _plain(value: Any) -> Any:
    return float(value) if type(value) is FloatInput else value


def _example(value: Any) -> Any:
    return value._example if type(value) is FloatInput else value


def _traced(value: Any) -> Any:
    return value._tensor if type(value) is FloatInput else value


def _text(value: Any) -> str:
    return value._text if type(value) is FloatInput else repr(value)
