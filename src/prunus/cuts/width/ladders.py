"""The counts that a budget can choose from, and what each choice costs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from prunus.coupling.counts import Array
from prunus.coupling.structure import Counts
from prunus.tracing.algebra.polynomial import Polynomial

# Groups that move together: for each atom its count on each rung. Rung 0 is the full size.
Ladder = dict[int, Array]
Rungs = Sequence[int]  # a rung for each ladder

# The counts that the model allows nearest to these shares of some atoms.
Chooser = Callable[[Mapping[int, float]], Counts]


def build_ladders(
    full: Counts,
    sets: Iterable[list[int]],
    floors: Mapping[int, int],
    choose: Chooser,
    rungs: int,
) -> list[Ladder]:
    """Each rung is allowed by the model, and narrower than the one above it."""
    tried = [full] + [
        choose({atom: max(share / rungs, floor / full[atom]) for atom, floor in floors.items()})
        for share in range(rungs - 1, -1, -1)
    ]
    ladders = []
    for atoms in sets:
        found = {tuple(counts[atom] for atom in atoms) for counts in tried}
        least = [floors[atom] for atom in atoms]
        allowed = [row for row in found if np.greater_equal(row, least).all()]
        if len(allowed) > 1:
            allowed.sort(key=lambda row: (math.prod(row), row), reverse=True)
            ladders.append(dict(zip(atoms, np.array(allowed).T, strict=True)))
    return ladders


def height(ladder: Ladder) -> int:
    return len(next(iter(ladder.values())))


def counts_at(full: Counts, ladders: Sequence[Ladder], rungs: Rungs) -> dict[int, int]:
    pairs = zip(ladders, rungs, strict=True)
    return {**full, **{a: int(c[rung]) for ladder, rung in pairs for a, c in ladder.items()}}


Term = tuple[float, dict[int, Array]]  # a constant, times a number for the rung of some ladders


class Cost:
    """A sum of products, as parameters, MACs and latencies all are."""

    def __init__(self, terms: Iterable[Term]) -> None:
        self.terms = list(terms)
        self.uses: dict[int, list[Term]] = defaultdict(list)
        for term in self.terms:
            for index in term[1]:
                self.uses[index].append(term)

    def __call__(self, rungs: Rungs) -> float:
        return float(sum(_product(term, rungs) for term in self.terms))

    def along(self, index: int, rungs: Rungs) -> Array:
        """The change of the cost for each rung of one ladder, with the others where they are."""
        total = sum(_product(term, rungs, index) * term[1][index] for term in self.uses[index])
        return total - total[rungs[index]] if isinstance(total, np.ndarray) else np.zeros(1)

    def neighbours(self, index: int) -> set[int]:
        return {index, *(other for _, factors in self.uses[index] for other in factors)}


def _product(term: Term, rungs: Rungs, without: int = -1) -> float:
    factors = (values[rungs[index]] for index, values in term[1].items() if index != without)
    return term[0] * math.prod(factors)


class Terms:
    """Turns polynomials in the counts into terms of a cost."""

    def __init__(self, sizes: Counts, ladders: Sequence[Ladder]) -> None:
        self.sizes, self.ladders = sizes, ladders
        self.owner = {atom: index for index, ladder in enumerate(ladders) for atom in ladder}

    def __call__(self, polynomial: Polynomial, scale: float = 1) -> list[Term]:
        terms = []
        for monomial, factor in polynomial.terms.items():
            constant, factors = scale * factor, dict[int, Array]()
            for atom, power in monomial:
                if (index := self.owner.get(atom)) is None:
                    constant *= float(self.sizes[atom]) ** power
                else:
                    factors[index] = factors.get(index, 1) * self.ladders[index][atom] ** (
                        1.0 * power
                    )
            terms.append((constant, factors))
        return terms
