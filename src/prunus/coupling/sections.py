"""Find the atoms whose units can be chosen anew for each unit of an outer atom."""

from __future__ import annotations

from collections import Counter

from prunus.tracing.algebra.axes import Axis
from prunus.tracing.algebra.layout import Atoms
from prunus.tracing.tape import Tape


def find_sections(tape: Tape, atoms: Atoms) -> dict[int, tuple[int, ...]]:
    """For each such atom, its outer atoms: those that every tensor holds along with it."""
    outer: dict[int, list[int]] = {}
    for weight in tape.weights.values():
        for box in (box for axis in weight.axes for box in atoms.layout(axis)):
            for index, atom in enumerate(box.atoms):
                before = box.atoms[:index]
                outer[atom] = [other for other in outer.get(atom, before) if other in before]
    outer = {atom: others for atom, others in outer.items() if others}
    for node in tape.nodes:
        for value in node.outputs:
            for atom in atoms.of(value.axes):
                if outer.get(atom):
                    outer[atom] = [
                        a for a in outer[atom] if _always_with(atom, a, value.axes, atoms)
                    ]
        if together := atoms.of(node.summed + node.mixed):
            for value in node.inputs:
                for atom in atoms.of(value.axes):
                    if outer.get(atom) and atom not in together:
                        outer[atom] = [other for other in outer[atom] if other not in together]
    return {atom: tuple(others) for atom, others in outer.items() if others}


def _always_with(atom: int, other: int, axes: tuple[Axis, ...], atoms: Atoms) -> bool:
    layouts = [atoms.layout(axis) for axis in axes]
    spans = Counter(all(other in box.atoms for box in layout) for layout in layouts)
    return all(
        other in box.atoms or spans[True] == 1
        for layout in layouts
        for box in layout
        if atom in box.atoms
    )
