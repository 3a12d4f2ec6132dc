"""Put the queries together: from a tape to a model's structure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn

from prunus.base.state import join, named_tensors
from prunus.coupling import equations, groups
from prunus.coupling.exactness import find_inexact
from prunus.coupling.kinds import find_additions, find_kinds
from prunus.coupling.proof import disprove
from prunus.coupling.readers import mentions
from prunus.coupling.scale import find_rescales
from prunus.coupling.sections import find_sections
from prunus.coupling.stated import bind_torch_layers, check_guesses, guess_bindings
from prunus.coupling.structure import Binding, Frozen, Structure
from prunus.coupling.unreached import freeze_aliases, freeze_rebuilt, freeze_unreached
from prunus.tracing.algebra.axes import Axis, Reason, find
from prunus.tracing.algebra.layout import Atoms
from prunus.tracing.algebra.polynomial import Polynomial
from prunus.tracing.tape import Node, Tape


@dataclass(frozen=True)
class Findings:
    """The structure, and the tape that it came from. ``atoms`` translates between the two."""

    structure: Structure
    frozen: tuple[Frozen, ...]
    unreached: tuple[str, ...]
    proven: bool
    tape: Tape
    atoms: Atoms
    producers: Mapping[int, list[Node]]
    scales: Collection[int] = ()  # atoms whose count the code uses as a number
    sums: Collection[int] = ()  # hidden atoms that are a sum of branches


# Widths whose cut has broken the model: a tensor, its dimension and the group's kind, and why.
Broken = Mapping[tuple[str, int, str], Reason]


def examine(model: nn.Module, tape: Tape, broken: Broken) -> Findings:
    source = mentions(model)
    freeze_rebuilt(tape, source)
    unreached = freeze_unreached(model, tape, source)
    freeze_aliases(model, tape)
    bind_torch_layers(model, tape)

    # The axes are final from here on. Atoms that turn out not to be groups go into ``held``.
    atoms, parameters = Atoms(), dict(model.named_parameters())
    in_weights = atoms.of(axis for weight in tape.weights.values() for axis in weight.axes)
    atoms.of(axis for node in tape.nodes for value in node.outputs for axis in value.axes)
    solved = equations.solve(tape.shape_env, atoms, in_weights)
    producers, additions = groups.find_producers(tape, atoms), find_additions(tape, atoms)
    outer = find_sections(tape, atoms)
    kinds = dict.fromkeys(producers, "hidden") | find_kinds(tape, atoms, additions, outer)

    held = solved.pinned | groups.find_non_groups(tape, atoms, producers, parameters)
    held |= dict.fromkeys(additions.ranks, Reason("it is an adapter's rank", routine=True))
    rescales, unscalable = find_rescales(tape, atoms, kinds, solved.scales)
    guessed = guess_bindings(model, tape, atoms, kinds, solved.bound)
    guesses, doubtful = check_guesses(guessed, source)
    held = unscalable | doubtful | _broken_atoms(broken, tape, atoms, kinds) | held
    conditions = equations.spread(solved.conditions, atoms, held)
    proven = not any(weight.device.type == "meta" for weight in tape.weights.values())
    if proven:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            held |= disprove(tape, atoms, atoms.sizes.keys() - held, outer)
        conditions = equations.spread(conditions, atoms, held)

    fixed = {atom: atoms.sizes[atom] for atom in held}
    live = {atom: kind for atom, kind in kinds.items() if atom not in held}
    numbers = solved.scales | solved.counted
    for attribute, formula in solved.bound.items():
        if any(mention.how == "number" for mention in source.get(attribute, ())):
            numbers.update(formula.variables)
    inexact = find_inexact(tape, atoms, parameters) | numbers
    found = groups.describe_groups(tape, atoms, producers, live, outer, conditions, inexact)
    bindings = [
        *(
            Binding(key, tape.shape_env.values[key], (f,), "read")
            for key, f in solved.bound.items()
        ),
        *guesses,
    ]
    bindings = [replace(b, formulas=tuple(f.given(fixed) for f in b.formulas)) for b in bindings]
    rescales = [replace(rescale, width=rescale.width.given(fixed)) for rescale in rescales]

    tensors = named_tensors(model)
    members = dict.fromkeys(member.tensor for group in found for member in group.members)
    buffers = {join(name, key) for name, each in model.named_modules() for key in each._buffers}
    weights = [tape.weights[name].axes for name in parameters if name in tape.weights]
    rest = sum(tensor.numel() for name, tensor in parameters.items() if name not in tape.weights)
    products = [axes for node in tape.runs[0].nodes for axes in node.macs]
    macs = _total(products, atoms).substitute(
        lambda atom, _: solved.followers.get(atom) or Polynomial.variable(atom)
    )
    structure = Structure(
        groups=found,
        shapes={name: tuple(tensors[name].shape) for name in (*parameters, *members)},
        optional=tuple(name for name in members if name not in parameters and name not in buffers),
        bindings=tuple(b for b in bindings if any(formula.variables for formula in b.formulas)),
        rescales=tuple(rescale for rescale in rescales if rescale.width.variables),
        conditions=tuple(conditions),
        params=_total(weights, atoms).given(fixed) + Polynomial.constant(rest),
        macs=macs.given(fixed),
    )
    frozen = groups.list_frozen(tape, atoms, held, parameters)
    sums = [atom for atom in additions.sums if kinds.get(atom) == "hidden"]
    return Findings(
        structure, frozen, tuple(unreached), proven, tape, atoms, producers, numbers, sums
    )


def _broken_atoms(
    broken: Broken, tape: Tape, atoms: Atoms, kinds: Mapping[int, str]
) -> dict[int, Reason]:
    return {
        atom: reason
        for (tensor, dim, kind), reason in broken.items()
        if tensor in tape.weights
        for atom in atoms.of([tape.weights[tensor].axes[dim]])
        if kinds.get(atom) == kind
    }


def _total(volumes: Iterable[tuple[Axis, ...]], atoms: Atoms) -> Polynomial:
    counts = Counter(tuple(map(find, axes)) for axes in volumes)
    return Polynomial.sum(atoms.volume(axes) * Polynomial.constant(n) for axes, n in counts.items())
