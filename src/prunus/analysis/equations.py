"""Solve what the model's Python does with sizes: bind attributes, and find literals and ties."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, replace

from prunus.algebra.axes import Reason
from prunus.algebra.layout import Atoms
from prunus.algebra.polynomial import WHOLE, Condition, Polynomial, settle
from prunus.attributes import Attribute
from prunus.tracing.sizes import Ledger


@dataclass
class Equations:
    """Everything here is in terms of atoms alone."""

    bound: dict[Attribute, Polynomial]
    conditions: list[Condition]
    pinned: dict[int, Reason]
    scales: set[int]


def solve(ledger: Ledger, atoms: Atoms) -> Equations:
    pinned: dict[int, Reason] = {}
    # While unknown, an attribute is a negative variable, apart from the atoms.
    meanings = [
        Polynomial.variable(-1 - number) if isinstance(symbol, Attribute) else atoms.width(symbol)
        for number, symbol in enumerate(ledger.symbols)
    ]
    values = {
        -1 - number: ledger.values[symbol]
        for number, symbol in enumerate(ledger.symbols)
        if isinstance(symbol, Attribute)
    }
    known: dict[int, Polynomial] = {}

    def usable(formula: Polynomial, power: int) -> Polynomial:
        if power > 0 or len(formula.terms) == 1:
            return formula
        pinned.update(
            dict.fromkeys(formula.variables, Reason("the code divides by a sum of sizes"))
        )
        return Polynomial.constant(formula(atoms.sizes))

    def resolve(formula: Polynomial) -> Polynomial:
        if not any(variable in known for variable in formula.variables):
            return formula
        return formula.substitute(lambda v, n: usable(known.get(v) or Polynomial.variable(v), n))

    distinct: dict[tuple[Polynomial, str], Condition] = {}
    for condition in ledger.conditions:
        distinct.setdefault((condition.value, condition.relation), condition)
    conditions = [
        replace(c, value=c.value.substitute(lambda v, power: usable(meanings[v], power)))
        for c in distinct.values()
    ]
    equations = [
        c.value for c in conditions if c.relation == "==" and min(c.value.variables, default=0) < 0
    ]
    uses: dict[int, list[Polynomial]] = defaultdict(list)
    for equation in equations:
        for variable in equation.variables:
            uses[variable].append(equation)

    pending, guesses = deque(equations), iter(values)
    while len(known) < len(values):
        if pending:
            found = _isolate(resolve(pending.popleft()))
        else:  # nothing determines the rest, so one more keeps its value
            variable = next(v for v in guesses if v not in known)
            found = variable, Polynomial.constant(values[variable])
        if found:
            known[found[0]] = found[1]
            pending += uses[found[0]]

    conditions = [replace(c, value=resolve(c.value)) for c in conditions]
    bound: dict[Attribute, Polynomial] = {}
    for variable, formula in known.items():
        attribute = ledger.symbols[-1 - variable]
        if isinstance(attribute, Attribute) and formula.variables:
            bound[attribute] = formula
            conditions += [Condition(formula, WHOLE, str(attribute))]
            if min(formula.terms.values()) < 0:
                conditions += [Condition(formula, ">", str(attribute))]
    for number, reason in ledger.pinned.items():
        for atom in resolve(meanings[number]).variables:
            pinned.setdefault(atom, reason)
    scales = {atom for number in ledger.scales for atom in resolve(meanings[number]).variables}
    return Equations(bound, [c for c in conditions if c.value.variables], pinned, scales)


def _isolate(equation: Polynomial) -> tuple[int, Polynomial] | None:
    """Solve for the one attribute in an equation, if it is linear in that."""
    unknown = [variable for variable in equation.variables if variable < 0]
    if len(unknown) != 1:
        return None
    variable, equation = unknown[0], equation * equation.denominator()
    terms = [(dict(monomial), factor) for monomial, factor in equation.terms.items()]
    holding = [(powers, factor) for powers, factor in terms if variable in powers]
    if len(holding) != 1 or holding[0][0][variable] != 1:
        return None
    powers, factor = holding[0]
    coefficient = Polynomial([(tuple(item for item in powers.items() if item[0] >= 0), factor)])
    return variable, (
        coefficient * Polynomial.variable(variable) - equation
    ) * coefficient.inverse()


def spread(conditions: list[Condition], atoms: Atoms, held: dict[int, Reason]) -> list[Condition]:
    """Add to ``held`` the atoms that equations hold, and return the conditions still open."""
    still_open, found = settle(conditions, atoms.sizes, held)
    for atom, (condition, cause) in found.items():
        if cause is None or held[cause].routine:
            text = "the code fixes this size, by a literal or by a number that cannot change"
            held[atom] = Reason(text, condition.place)
        elif held[cause].text.startswith(_TIED):
            held[atom] = held[cause]
        else:
            text = f"{_TIED} ({condition.place}) to a width that is frozen: {held[cause].text}"
            held[atom] = replace(held[cause], text=text)
    return still_open


_TIED = "the code ties it"
