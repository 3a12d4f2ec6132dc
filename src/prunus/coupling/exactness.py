"""Find the atoms for which removing a unit differs from zeroing its parameters."""

from __future__ import annotations

from collections.abc import Collection

from prunus.tracing.algebra.layout import Atoms
from prunus.tracing.tape import Node, Role, Tape, Trait, Value, ancestors

ZeroAtoms = dict[Value, set[int]]  # the atoms whose zeroed units are zero in each value


def find_inexact(tape: Tape, atoms: Atoms, parameters: Collection[str]) -> set[int]:
    """A unit leaves no trace if it only ever meets other units in sums where its term is zero."""
    zeros = {v: set(atoms.of(v.axes)) for name, v in tape.weights.items() if name in parameters}
    inexact: set[int] = set()
    for run in (run for run in tape.runs if not run.training):
        needed = ancestors(run.outputs + run.read_out)
        for node in filter(needed.__contains__, run.nodes):
            given = [zeros.get(value, set()) for value in node.inputs if value is not node.bias]
            inexact.update(atoms.of(node.mixed + node.scaled))
            inexact.update(set(atoms.of(node.summed)).difference(*given))
            if node.name == "div":
                inexact.update(*given[1:])  # 0 / 0
            if any(given):
                zeros.update(dict.fromkeys(node.outputs, _zeros_after(node, zeros, atoms)))
    return inexact


def _zeros_after(node: Node, zeros: ZeroAtoms, atoms: Atoms) -> set[int]:
    given = [zeros.get(value, set()) for value in node.inputs]
    if node.role is Role.MOVEMENT:
        pairs = zip(node.inputs, given, strict=True)
        return set().union(*given).difference(*(atoms.of(v.axes).keys() - z for v, z in pairs))
    if Trait.MULTIPLIES in node.traits:
        result = set().union(*given).intersection(atoms.of(node.outputs[0].axes))
        if node.weight and node.activation:  # a square weight leaves nothing of its input's zeros
            result -= atoms.of(node.summed).keys() - zeros.get(node.weight, set())
        return result & zeros.get(node.bias, set()) if node.bias else result
    if node.role is Role.ATTENTION:
        return given[2]
    if Trait.ADDS in node.traits and len(given) == 2:
        return given[0] & given[1]
    if Trait.KEEPS_ZERO in node.traits:
        return given[0]
    return set()
