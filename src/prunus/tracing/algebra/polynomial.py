"""Polynomials over numbered variables, and conditions on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

Monomial = tuple[tuple[int, int], ...]  # (variable, power), by variable; powers may be negative
Number = int | Fraction


class Polynomial:
    __slots__ = ("terms",)

    def __init__(self, terms: Iterable[tuple[Monomial, Number]] = ()) -> None:
        total: dict[Monomial, Number] = {}
        for monomial, factor in terms:
            total[monomial] = total.get(monomial, 0) + factor
        self.terms = {m: int(f) if f.denominator == 1 else f for m, f in total.items() if f}

    @staticmethod
    def constant(value: Number) -> Polynomial:
        return Polynomial([((), value)])

    @staticmethod
    def variable(number: int) -> Polynomial:
        return Polynomial([(((number, 1),), 1)])

    @staticmethod
    def sum(parts: Iterable[Polynomial]) -> Polynomial:
        return Polynomial(term for part in parts for term in part.terms.items())

    @staticmethod
    def product(parts: Iterable[Polynomial]) -> Polynomial:
        return math.prod(parts, start=Polynomial.constant(1))

    @property
    def variables(self) -> list[int]:
        return sorted({variable for monomial in self.terms for variable, _ in monomial})

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial.sum([self, other])

    def __neg__(self) -> Polynomial:
        return Polynomial((monomial, -factor) for monomial, factor in self.terms.items())

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        return Polynomial(
            (_times(m, n), f * g) for m, f in self.terms.items() for n, g in other.terms.items()
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        terms = (
            " ".join([str(factor), *(f"x{v}^{power}" for v, power in monomial)])
            for monomial, factor in self.terms.items()
        )
        return " + ".join(terms) or "0"

    def inverse(self) -> Polynomial:
        """Only a single term has one."""
        ((monomial, factor),) = self.terms.items()
        return Polynomial([(tuple((v, -power) for v, power in monomial), 1 / Fraction(factor))])

    def substitute(self, meaning: Callable[[int, int], Polynomial]) -> Polynomial:
        """Put ``meaning(variable, power)`` in the place of each variable."""
        terms = []
        for monomial, factor in self.terms.items():
            term = Polynomial.constant(factor)
            for variable, power in monomial:
                base = meaning(variable, power)
                for _ in range(abs(power)):
                    term *= base if power > 0 else base.inverse()
            terms.append(term)
        return Polynomial.sum(terms)

    def given(self, values: Mapping[int, int]) -> Polynomial:
        """The polynomial in the variables that ``values`` leaves open."""
        return Polynomial(
            (
                tuple((v, power) for v, power in monomial if v not in values),
                factor
                * math.prod(_power(values[v], power) for v, power in monomial if v in values),
            )
            for monomial, factor in self.terms.items()
        )

    def __call__(self, values: Mapping[int, Any]) -> Any:
        """The value. Whole coefficients and positive powers also work on arrays."""
        return sum(
            factor * math.prod(_power(values[v], power) for v, power in monomial)
            for monomial, factor in self.terms.items()
        )

    def denominator(self) -> Polynomial:
        """The smallest term whose product with this one has no fraction and no negative power."""
        powers: dict[int, int] = {}
        for monomial in self.terms:
            for variable, power in monomial:
                if power < 0:
                    powers[variable] = max(powers.get(variable, 0), -power)
        scale = math.lcm(*(factor.denominator for factor in self.terms.values()))
        return Polynomial([(tuple(sorted(powers.items())), scale)])

    def to_json(self) -> list[Any]:
        return [[monomial, f.numerator, f.denominator] for monomial, f in self.terms.items()]

    @staticmethod
    def from_json(terms: list[Any]) -> Polynomial:
        if any(abs(power) > 16 for monomial, _, _ in terms for _, power in monomial):
            raise ValueError("a size is raised to a power above 16")
        return Polynomial(
            (tuple((int(v), int(power)) for v, power in monomial), Fraction(top, bottom))
            for monomial, top, bottom in terms
        )


COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}
WHOLE = "whole"


ONE = Polynomial.constant(1)


@dataclass(frozen=True, slots=True)
class Condition:
    """``value / divisor`` compares with zero as ``relation`` says, or is a whole number."""

    value: Polynomial
    relation: str
    place: str = field(default="", compare=False)
    divisor: Polynomial = ONE

    @property
    def variables(self) -> list[int]:
        return sorted({*self.value.variables, *self.divisor.variables})

    def map(self, change: Callable[[Polynomial], Polynomial]) -> Condition:
        changed = replace(self, value=change(self.value), divisor=change(self.divisor))
        return changed.without_fractions()

    def without_fractions(self) -> Condition:
        """Multiplying through is safe, since all variables are positive."""
        value, divisor = self.value, self.divisor
        if (below := value.denominator() * divisor.denominator()) != ONE:
            value, divisor = value * below, divisor * below
        return Condition(
            value, self.relation, self.place, divisor if self.relation == WHOLE else ONE
        )

    def holds(self, counts: Mapping[int, Any]) -> Any:
        if self.relation == WHOLE:
            return self.value(counts) % self.divisor(counts) == 0
        return COMPARISONS[self.relation](self.value(counts), 0)

    def is_rigid(self) -> bool:
        """Whether lowering any variable breaks the equation, whatever else is lowered."""
        signs = {factor > 0 for monomial, factor in self.value.terms.items() if monomial}
        return self.relation == "==" and len(signs) == 1

    def can_fail(self) -> bool:
        if self.relation == WHOLE and len(self.divisor.terms) == 1:
            return (
                bool(self.variables) and (self.value * self.divisor.inverse()).denominator() != ONE
            )
        return bool(self.variables) and self.value != self.divisor


def _times(a: Monomial, b: Monomial) -> Monomial:
    if not a or not b:
        return a or b
    powers = dict(a)
    for variable, power in b:
        powers[variable] = powers.get(variable, 0) + power
    return tuple(sorted(item for item in powers.items() if item[1]))


def _power(base: Any, power: int) -> Any:
    return base**power if power > 0 else Fraction(1, base**-power)


def settle(
    conditions: Iterable[Condition], sizes: Mapping[int, int], fixed: Iterable[int]
) -> tuple[list[Condition], dict[int, tuple[Condition, int | None]]]:
    """Follow the consequences of ``fixed`` variables keeping their sizes.

    Returns the conditions that are still open, and each variable that turned out to be held, with
    the equation that holds it and a fixed variable in that equation, if it has one.
    """
    known = {variable: sizes[variable] for variable in fixed}
    distinct = list(dict.fromkeys(conditions))
    uses: dict[int, list[Condition]] = {}
    for condition in distinct:
        for variable in condition.variables:
            uses.setdefault(variable, []).append(condition)

    def reduced(condition: Condition) -> Condition:
        rest = condition.map(lambda formula: formula.given(known))
        return (
            replace(rest, value=_without_common_factor(rest.value))
            if rest.relation == "=="
            else rest
        )

    held: dict[int, tuple[Condition, int | None]] = {}
    pending = [condition for condition in distinct if condition.relation == "=="]
    for condition in pending:
        if (rest := reduced(condition)).is_rigid():
            cause = next((v for v in condition.variables if v in known), None)
            for variable in rest.variables:
                known[variable], held[variable] = sizes[variable], (condition, cause)
                pending += uses[variable]
    return [c for c in dict.fromkeys(map(reduced, distinct)) if c.can_fail()], held


def _without_common_factor(value: Polynomial) -> Polynomial:
    powers = [dict(monomial) for monomial in value.terms]
    lowest = ((v, -min(each.get(v, 0) for each in powers)) for v in value.variables)
    return value * Polynomial([(tuple(item for item in lowest if item[1]), 1)])
