"""Decide which atoms are groups, and describe them."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from prunus.coupling.structure import Frozen, Group, Member
from prunus.tracing.algebra.axes import Reason, find
from prunus.tracing.algebra.layout import Atoms, reasons_in
from prunus.tracing.algebra.polynomial import WHOLE, Condition
from prunus.tracing.tape import Node, Role, Tape


def find_producers(tape: Tape, atoms: Atoms) -> dict[int, list[Node]]:
    """The layers whose weights define each atom's units, in the order of their first run."""
    producers: dict[int, list[Node]] = defaultdict(list)
    for node in tape.nodes:
        for atom in atoms.of(node.made):
            producers[atom].append(node)
    return dict(producers)


def layer_name(node: Node) -> str:
    weight = node.weight.weight if node.weight else None
    return (weight or "").removesuffix(".weight") or node.scope.name or node.name


def find_non_groups(
    tape: Tape, atoms: Atoms, producers: Collection[int], parameters: Collection[str]
) -> dict[int, Reason]:
    """A group lies in parameters, comes out of a layer and is used up somewhere."""
    learned = atoms.of(a for name, v in tape.weights.items() if name in parameters for a in v.axes)
    consumed = atoms.of(
        axis
        for node in tape.nodes
        if node.role is not Role.MOVEMENT
        for axis in node.summed + node.mixed
    )
    reasons: dict[int, Reason] = {}
    for weight in tape.weights.values():
        for box in (box for axis in weight.axes for box in atoms.layout(axis)):
            for atom in (atom for atom, count in Counter(box.atoms).items() if count > 1):
                reasons[atom] = Reason("a weight holds it multiplied by itself")
    for atom in atoms.sizes:
        if atom not in producers or atom not in learned:
            reasons[atom] = Reason("no layer produces it", routine=True)
        elif atom not in consumed:
            reasons[atom] = Reason("no later layer uses it, so it may be read outside the model")
    return reasons


def describe_groups(
    tape: Tape,
    atoms: Atoms,
    producers: Mapping[int, list[Node]],
    kinds: Mapping[int, str],
    outer: Mapping[int, tuple[int, ...]],
    conditions: Sequence[Condition],
    inexact: Collection[int],
) -> tuple[Group, ...]:
    """One group for each atom in ``kinds``."""
    members: dict[int, list[Member]] = defaultdict(list)
    for name, weight in tape.weights.items():
        for dim, axis in enumerate(weight.axes):
            for atom in atoms.of([axis]):
                members[atom].append(
                    Member(name, dim, atoms.layout(axis), (*outer.get(atom, ()), atom))
                )
    names = _name_groups(atoms, producers, kinds)
    multiples, ties = _multiples(conditions), _ties(conditions, kinds)
    return tuple(
        Group(
            name=name,
            kind=kinds[atom],
            size=math.prod(atoms.sizes[each] for each in members[atom][0].atoms),
            sections=math.prod(atoms.sizes[each] for each in outer.get(atom, ())),
            multiple=multiples.get(atom, 1),
            tied_to=tuple(names[other] for other in ties.get(atom, ())),
            exact=atom not in inexact,
            members=tuple(members[atom]),
        )
        for atom, name in names.items()
    )


def _name_groups(
    atoms: Atoms, producers: Mapping[int, list[Node]], kinds: Mapping[int, str]
) -> dict[int, str]:
    """After the first layer that produces it, with the kind and a number if that is ambiguous."""
    names: dict[int, str] = {}
    taken: Counter[str] = Counter()
    for atom in (atom for atom in producers if atom in kinds):
        node = producers[atom][0]
        name = layer_name(node)
        if sum(other in kinds for other in atoms.of(node.outputs[0].axes)) > 1:
            name += f":{kinds[atom]}"
        taken[name] += 1
        names[atom] = name if taken[name] == 1 else f"{name}#{taken[name]}"
    return names


def _multiples(conditions: Sequence[Condition]) -> dict[int, int]:
    steps: dict[int, int] = {}
    for condition in conditions:
        if condition.relation == WHOLE and not condition.divisor.variables:
            (monomial, factor), *others = (
                condition.value * condition.divisor.inverse()
            ).terms.items()
            if not others and [power for _, power in monomial] == [1]:
                atom = monomial[0][0]
                steps[atom] = math.lcm(steps.get(atom, 1), factor.denominator)
    return steps


def _ties(conditions: Sequence[Condition], kinds: Mapping[int, str]) -> dict[int, dict[int, None]]:
    ties: dict[int, dict[int, None]] = defaultdict(dict)
    for condition in (condition for condition in conditions if condition.relation == "=="):
        everyone = condition.variables
        # In width = heads x head size, the heads can follow the width with the size left alone.
        needed = [atom for atom in everyone if kinds[atom] != "head_dim"]
        for atom in everyone:
            others = needed if len(needed) > 1 else everyone
            if atom not in others:
                others = [other for other in others if kinds[other] not in ("heads", "kv_heads")]
            ties[atom].update(dict.fromkeys(other for other in others if other != atom))
    return ties


def list_frozen(
    tape: Tape, atoms: Atoms, held: Mapping[int, Reason], parameters: Collection[str]
) -> tuple[Frozen, ...]:
    """Each parameter's frozen dimensions, once for each reason that is worth telling."""
    found: list[Frozen] = []
    made = {find(axis) for node in tape.nodes for axis in node.made}
    for name in (name for name in parameters if name in tape.weights):
        for dim, axis in enumerate(tape.weights[name].axes):
            reasons = reasons_in(axis) + [held[atom] for atom in atoms.of([axis]) if atom in held]
            is_lost = find(axis) in made and atoms.of([axis]).keys() <= held.keys()
            told = dict.fromkeys(reason for reason in reasons if not reason.routine)
            told = told or dict.fromkeys(reasons[: is_lost and axis.size > 1])
            found += [
                Frozen(name, dim, str(reason), "" if reason.routine else reason.operator)
                for reason in told
            ]
    return tuple(found)
