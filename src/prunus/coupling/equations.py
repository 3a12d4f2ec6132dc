"""Solve what the model's Python does with sizes: bind attributes, and find literals and ties."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, replace

from prunus.base.attributes import Attribute
from prunus.tracing.algebra.axes import Reason
from prunus.tracing.algebra.layout import Atoms
from prunus.tracing.algebra.polynomial import WHOLE, Condition, Polynomial, settle
from prunus.tracing.sizes import ShapeEnv

_TIED = "the code ties it"

Uses = dict[int, list[Polynomial]]


@dataclass
class Equations:
    """Everything here is in terms of the atoms that lie in weights."""

    bound: dict[Attribute, Polynomial]
    followers: dict[int, Polynomial]  # the other atoms, such as those of torch.zeros(x.shape)
    conditions: list[Condition]
    pinned: dict[int, Reason]
    scales: set[int]
    counted: set[int]


def solve(shape_env: ShapeEnv, atoms: Atoms, in_weights: Collection[int]) -> Equations:
    widths = [atoms.width(s) if not isinstance(s, Attribute) else s for s in shape_env.symbols]
    # Attributes and followers are the unknowns, and are numbered below zero.
    unknowns: list[Attribute | int] = [
        *shape_env.values,
        *(a for a in atoms.sizes if a not in in_weights),
    ]
    numbers = {unknown: -1 - index for index, unknown in enumerate(unknowns)}
    sizes = [
        *shape_env.values.values(),
        *(n for a, n in atoms.sizes.items() if a not in in_weights),
    ]
    solver = _Solver(dict(zip(numbers.values(), sizes, strict=True)))
    meanings = [
        Polynomial.variable(numbers[width])
        if isinstance(width, Attribute)
        else width.substitute(lambda atom, _: Polynomial.variable(numbers.get(atom, atom)))
        for width in widths
    ]
    conditions = [
        condition.without_fractions().map(
            lambda f: f.substitute(lambda symbol, _: meanings[symbol])
        )
        for condition in dict.fromkeys(shape_env.conditions)
    ]
    solver.bind([condition.value for condition in conditions if condition.relation == "=="])

    solved = Equations({}, {}, [c.map(solver.resolve) for c in conditions], {}, set(), set())
    for unknown, number in numbers.items():
        formula = solver.known[number]
        if not isinstance(unknown, Attribute):
            solved.followers[unknown] = formula
        elif formula.variables:
            solved.bound[unknown] = formula
        if formula.variables:
            relations = [WHOLE] + [">"] * (min(formula.terms.values()) < 0)
            solved.conditions += [Condition(formula, each, str(unknown)) for each in relations]
    for symbol, reason in shape_env.pinned.items():
        for atom in solver.resolve(meanings[symbol]).variables:
            solved.pinned.setdefault(atom, reason)
    ties = _by_variable([each.value for each in solved.conditions if each.relation == "=="])
    for scale in shape_env.scales:
        for symbol in scale.variables:
            solved.scales.update(solver.resolve(meanings[symbol]).variables)
        fraction = scale * scale.denominator(), scale.denominator()
        above, below = (solver.resolve(f.substitute(lambda s, _: meanings[s])) for f in fraction)
        solved.scales.update(_equal_to(above, below, ties))
    for symbol in shape_env.counted:
        solved.counted.update(solver.resolve(meanings[symbol]).variables)
    return solved


def _by_variable(equations: list[Polynomial]) -> Uses:
    uses: Uses = defaultdict(list)
    for equation in equations:
        for variable in equation.variables:
            uses[variable].append(equation)
    return uses


def _equal_to(above: Polynomial, below: Polynomial, ties: Uses) -> list[int]:
    """The atoms that the code ties to this fraction, as the head size to ``width // heads``."""
    return [
        atom
        for variable in above.variables
        for tie in ties[variable]
        for atom in tie.variables
        if above - below * Polynomial.variable(atom) in (tie, -tie)
    ]


class _Solver:
    def __init__(self, values: dict[int, int]) -> None:
        self.values = values
        self.known: dict[int, Polynomial] = {}

    def resolve(self, formula: Polynomial) -> Polynomial:
        if not any(variable in self.known for variable in formula.variables):
            return formula
        return formula.substitute(lambda v, _: self.known.get(v) or Polynomial.variable(v))

    def bind(self, equations: list[Polynomial]) -> None:
        uses = _by_variable(equations)
        pending, order = deque(equations), iter(self.values)
        while len(self.known) < len(self.values):
            if pending:
                found = _isolate(self.resolve(pending.popleft()))
            else:  # nothing determines the rest, so one more keeps its value
                variable = next(v for v in order if v not in self.known)
                found = variable, Polynomial.constant(self.values[variable])
            if found:
                self.known[found[0]] = found[1]
                pending += uses[found[0]]


def _isolate(equation: Polynomial) -> tuple[int, Polynomial] | None:
    """Solve for the one unknown in an equation, if it is linear in that."""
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
