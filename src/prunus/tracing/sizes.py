"""Integers that remember which widths and attributes they were computed from."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from prunus.base.attributes import Attribute
from prunus.tracing.algebra.axes import Axis, Reason, find, frozen
from prunus.tracing.algebra.polynomial import WHOLE, Condition, Polynomial
from prunus.tracing.branches import BranchWatcher, plain


class ShapeEnv:
    """What the model's Python code does with sizes. Variables number its ``symbols``."""

    def __init__(self, locate: Callable[[], str]) -> None:
        self.locate = locate
        self.listening = False
        self.symbols: list[Axis | Attribute] = []
        self.values: dict[Attribute, int] = {}
        self.read: set[int] = set()  # symbols that the code computed with or passed on
        self.conditions: list[Condition] = []
        self.pinned: dict[int, Reason] = {}
        self.scales: dict[Polynomial, None] = {}  # used as numbers, as in size ** -0.5
        self.counted: dict[int, None] = {}  # those that leave no trace of their use, as len(x)
        self._numbers: dict[Axis | Attribute, int] = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        """In this block, what Python does with sizes is prunus's own doing."""
        before, self.listening = self.listening, False
        try:
            yield
        finally:
            self.listening = before

    def variable(self, symbol: Axis | Attribute) -> Polynomial:
        if symbol not in self._numbers:
            self._numbers[symbol] = len(self.symbols)
            self.symbols.append(symbol)
        return Polynomial.variable(self._numbers[symbol])

    def size_of(self, axis: Axis) -> int:
        return axis.size if frozen(axis) else Size(axis.size, self.variable(find(axis)), self)

    def attribute(self, attribute: Attribute, value: int) -> Size:
        self.values[attribute] = value
        return Size(value, self.variable(attribute), self)

    def formula(self, number: int) -> Polynomial:
        if isinstance(number, Size) and number.shape_env is self:
            self.read.update(number.formula.variables)
            return number.formula
        return Polynomial.constant(plain(number))

    def times(self, left: int, right: int) -> int:
        """A product that stays traced inside a rule too, where sizes are plain numbers."""
        formula, value = self.formula(left) * self.formula(right), plain(left) * plain(right)
        return Size(value, formula, self) if formula.variables else value

    def require(self, left: int, relation: str, right: int) -> None:
        self.note(self.formula(left) - self.formula(right), relation)

    def note(self, value: Polynomial, relation: str) -> None:
        if value.variables:
            self.conditions.append(Condition(value, relation, self.locate()))

    def pin(self, number: int, text: str) -> None:
        for variable in self.formula(number).variables:
            if variable not in self.pinned:
                self.pinned[variable] = Reason(text, self.locate())

    def count(self, number: int) -> None:
        self.counted.update(dict.fromkeys(self.formula(number).variables))

    def scale(self, number: int) -> None:
        self.scales[self.formula(number)] = None


def _arithmetic(name: str, combine: Callable[[ShapeEnv, int, int], Polynomial | None]) -> Any:
    """The method ``__name__`` and its reflection, given what they do to formulas."""

    def method(reflected: bool) -> Callable[[Size, Any], Any]:
        compute = getattr(int, f"__r{name}__" if reflected else f"__{name}__")

        def apply(self: Size, other: Any) -> Any:
            result, shape_env = compute(self, other), self.shape_env
            if not shape_env.listening:
                return result
            if isinstance(other, float):
                shape_env.scale(self)
            if result is NotImplemented:
                return result
            formula = combine(shape_env, *((other, self) if reflected else (self, other)))
            if formula and formula.variables:
                result = Size(result, formula, shape_env)
            watcher = self.watcher or getattr(other, "watcher", None)
            return watcher.derived(result) if watcher else result

        return apply

    return method(False), method(True)


def _quotient(shape_env: ShapeEnv, left: int, right: int) -> Polynomial | None:
    if plain(left) % plain(right):
        return _opaque(shape_env, left, right)
    divisor = shape_env.formula(right)
    if len(divisor.terms) > 1:
        shape_env.pin(right, "the code divides by a sum of sizes")
        divisor = Polynomial.constant(plain(right))
    quotient = shape_env.formula(left) * divisor.inverse()
    shape_env.note(quotient, WHOLE)
    return quotient


def _remainder(shape_env: ShapeEnv, left: int, right: int) -> None:
    _quotient(shape_env, left, right)


def _opaque(shape_env: ShapeEnv, *numbers: int) -> Polynomial | None:
    for number in numbers:
        shape_env.pin(number, "the code rounds a size or takes it apart")
    return None


def _scaled(shape_env: ShapeEnv, *numbers: int) -> None:
    for number in numbers:
        shape_env.scale(number)


def _power(shape_env: ShapeEnv, base: int, exponent: int) -> Polynomial | None:
    if not isinstance(exponent, Size) and 0 <= plain(exponent) <= 4:
        return Polynomial.product([shape_env.formula(base)] * exponent)
    return _opaque(shape_env, base, exponent)


def _comparison(name: str, if_true: str, if_false: str) -> Callable[[Size, Any], Any]:
    compare = getattr(int, f"__{name}__")

    def apply(self: Size, other: Any) -> Any:
        result = compare(self, other)
        if self.shape_env.listening and isinstance(other, float):
            self.shape_env.pin(self, "the code compares this size with a float")
        if self.shape_env.listening and result is not NotImplemented:
            relation = if_true if result else if_false
            # A test against 1 guards a shortcut for the trivial case, which pruning may reach.
            if relation == "==" or isinstance(other, Size) or plain(other) > 1:
                left, right = (other, self) if relation[0] == "<" else (self, other)
                self.shape_env.require(left, relation.replace("<", ">"), right)
        if name not in ("eq", "ne"):
            for length, limit in (self, other), (other, self):
                if watcher := getattr(length, "watcher", None):
                    return watcher.compared(result, length, limit)
        return result

    return apply


class Size(int):
    """Acts as a plain integer, and is nothing more once its ``shape_env`` stops listening."""

    formula: Polynomial
    watcher: BranchWatcher | None = None  # if a length went into it
    shape_env: ShapeEnv

    def __new__(cls, value: int, formula: Polynomial, shape_env: ShapeEnv) -> Size:
        size = super().__new__(cls, value)
        size.formula, size.shape_env = formula, shape_env
        return size

    __add__, __radd__ = _arithmetic("add", lambda env, a, b: env.formula(a) + env.formula(b))
    __sub__, __rsub__ = _arithmetic("sub", lambda env, a, b: env.formula(a) - env.formula(b))
    __mul__, __rmul__ = _arithmetic("mul", lambda env, a, b: env.formula(a) * env.formula(b))
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv", _quotient)
    __mod__, __rmod__ = _arithmetic("mod", _remainder)
    __truediv__, __rtruediv__ = _arithmetic("truediv", _scaled)
    __pow__, __rpow__ = _arithmetic("pow", _power)
    __divmod__, __rdivmod__ = _arithmetic("divmod", _opaque)
    __and__, __rand__ = _arithmetic("and", _opaque)
    __rshift__, __rrshift__ = _arithmetic("rshift", _opaque)
    __lshift__, __rlshift__ = _arithmetic("lshift", _opaque)
    __or__, __ror__ = _arithmetic("or", _opaque)
    __xor__, __rxor__ = _arithmetic("xor", _opaque)

    __eq__, __ne__ = _comparison("eq", "==", "!="), _comparison("ne", "!=", "==")
    __lt__, __ge__ = _comparison("lt", "<", ">="), _comparison("ge", ">=", "<")
    __gt__, __le__ = _comparison("gt", ">", "<="), _comparison("le", "<=", ">")

    def __neg__(self) -> int:
        return cast(int, 0 - self)

    def __float__(self) -> float:
        if self.shape_env.listening:
            self.shape_env.scale(self)
        return float(plain(self))

    def __int__(self) -> int:
        if self.shape_env.listening:
            self.shape_env.pin(self, "the code turns this size into a literal with int()")
        return plain(self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        numbers = [each for each in inputs if isinstance(each, Size)]
        if self.shape_env.listening:
            _scaled(self.shape_env, *numbers)
        inputs = tuple(plain(each) if isinstance(each, Size) else each for each in inputs)
        return getattr(ufunc, method)(*inputs, **kwargs)

    def __hash__(self) -> int:
        # einops caches on sizes, which would hand back another call's formulas. It skips its
        # cache for sizes that cannot be hashed. Other caches compare keys, which ties them.
        if self.shape_env.listening and sys._getframe(1).f_globals.get("__package__") == "einops":
            raise TypeError("a traced size is not hashable")
        return int.__hash__(self)

    def __deepcopy__(self, memo: Any) -> Size:
        return self

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (plain(self),)
