"""What each atom is to the model, judged by the flow of data and never by names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from prunus.tracing.algebra.layout import Atoms
from prunus.tracing.tape import Node, Origin, Role, Tape, Trait, Value, ancestors

MAX_SCORE_TERMS = 8  # content and relative positions make three; a recurrence would never stop


class Additions(NamedTuple):
    streams: dict[int, None]  # added to after a layer has read them
    merges: dict[int, None]  # where a branch is added to a shorter way around it
    sums: dict[int, None]  # where any different branches are added
    ranks: dict[int, None]  # inside a low-rank detour around a layer


def find_kinds(
    tape: Tape, atoms: Atoms, additions: Additions, outer: Mapping[int, tuple[int, ...]]
) -> dict[int, str]:
    """The kind of every atom that is not plainly ``hidden``. Earlier findings win."""
    kinds = dict.fromkeys(additions.streams, "residual")
    kinds |= dict.fromkeys(atoms.of(tape.states), "state")

    def mark(found: Iterable[int], kind: str) -> None:
        for atom in found:
            kinds.setdefault(atom, kind)

    for node in tape.nodes:
        mark(atoms.of(node.chosen), "experts")
    products = attention_products(tape, atoms)
    for node, over_positions in products.items():
        mark(atoms.of(node.outputs[0].axes if over_positions else node.batched), "heads")
    for node in products:
        mark(atoms.of(axis for value in node.inputs[:3] for axis in value.axes), "head_dim")
    mark(additions.merges, "residual")
    for atom, others in outer.items():
        if kinds.get(atom) == "heads":
            kinds.update({other: "kv_heads" for other in others if kinds.get(other) == "heads"})
    return kinds


def attention_products(tape: Tape, atoms: Atoms) -> dict[Node, bool]:
    """The products of activations that make up attention.

    True marks the scores of a softmax over positions, whose every prunable factor counts heads.
    """
    found: dict[Node, bool] = {}
    scores: dict[Value, dict[Node, None]] = {}  # the products that each value is made of
    weights: set[Value] = set()
    made = atoms.of(axis for node in tape.nodes for axis in node.made)
    for node in tape.nodes:
        if node.role is Role.ATTENTION:
            found[node] = False
        elif node.role is Role.CONTRACTION and node.weight is None and node.macs:
            scores[node.outputs[0]] = {node: None}
            if weights.intersection(node.inputs) or made.keys() & atoms.of(node.batched):
                found[node] = False
        elif node.role in (Role.POINTWISE, Role.MOVEMENT, Role.NORM):
            sources = {source: None for value in node.inputs for source in scores.get(value, ())}
            if sources and "softmax" in node.name:
                found.update(dict.fromkeys(sources, not made.keys() & atoms.of(node.mixed)))
                weights.update(node.outputs)
            elif sources and node.role is not Role.NORM and len(sources) <= MAX_SCORE_TERMS:
                scores.update(dict.fromkeys(node.outputs, sources))
            elif weights.intersection(node.inputs):
                weights.update(node.outputs)
    return found


class _Affine(NamedTuple):
    """A value that is an affine function of ``root``, through these layers."""

    root: Value
    layers: tuple[Node, ...] = ()


def find_additions(tape: Tape, atoms: Atoms) -> Additions:
    found, nodes = Additions({}, {}, {}, {}), list(tape.nodes)
    added_at: dict[Node, dict[int, None]] = {}
    affine: dict[Value, _Affine] = {}
    read: dict[Value, dict[int, None]] = {}
    last_layer: dict[Value, int] = {}
    for index, node in enumerate(nodes):
        layers = {last_layer.get(value, -1) for value in node.inputs}
        latest = index if node.weight or node.macs else max(layers, default=-1)
        last_layer.update(dict.fromkeys(node.outputs, latest))
        if node.activation:
            _mark_read(node.activation, atoms.of(node.summed), read)
        moving = [value for value in node.inputs if value.origin is Origin.ACTIVATION]
        paths = [affine.get(value) or _Affine(value) for value in moving]
        # Terms of one layer's output are only an activation function that is written out.
        if node.name == "add" and len(moving) == len(layers) == 2:
            short, long = sorted(paths, key=lambda path: len(path.layers))
            if short.root is long.root and short.layers and short.layers[-1] not in long.layers:
                affine[node.outputs[0]] = short  # parallel layers that act as one
                if (len(short.layers), len(long.layers)) == (1, 2):
                    found.ranks.update(atoms.of(long.layers[0].made))
            elif moving[0].shape == moving[1].shape:
                made = atoms.of(
                    axis for layer in layers if layer >= 0 for axis in nodes[layer].made
                )
                added = {atom: None for atom in atoms.of(node.outputs[0].axes) if atom in made}
                added_at[node] = added
                found.streams.update(
                    (a, None) for v in moving for a in read.get(v, ()) if a in added
                )
        elif len(paths) == 1 and node.activation:
            affine[node.outputs[0]] = _Affine(paths[0].root, (*paths[0].layers[-2:], node))
        elif len(paths) == 1 and Trait.AFFINE in node.traits:
            affine.update(dict.fromkeys(node.outputs, paths[0]))
    depths = _depths(nodes)
    for node, added in added_at.items():
        found.sums.update(added)
        if added.keys() - found.streams.keys() - found.merges.keys() and _has_shortcut(
            node, depths
        ):
            found.merges.update(added)
    return found


def _depths(nodes: list[Node]) -> dict[Value, int]:
    """The most layers on any way to each value."""
    depths: dict[Value, int] = {}
    for node in nodes:
        deepest = max((depths.get(value, 0) for value in node.inputs), default=0)
        depths.update(dict.fromkeys(node.outputs, deepest + bool(node.weight)))
    return depths


def _has_shortcut(addition: Node, depths: Mapping[Value, int]) -> bool:
    """Whether one term skips, with one layer at most, the several that lead to the other."""
    terms = [value for value in addition.inputs if value.origin is Origin.ACTIVATION]
    short, long = sorted(terms, key=lambda value: depths.get(value, 0))
    if depths.get(short, 0) == depths.get(long, 0):
        return False
    behind = {value for node in ancestors([long]) for value in node.inputs}
    pending, seen = [(short, 0)], set()
    while pending:
        value, layers = pending.pop()
        if value in seen or value.origin is not Origin.ACTIVATION or layers > 1:
            continue
        seen.add(value)
        if value in behind and value.dtype.is_floating_point:
            return True
        if value.source:
            pending += [(each, layers + bool(value.source.weight)) for each in value.source.inputs]
    return False


def _mark_read(value: Value, consumed: dict[int, None], read: dict[Value, dict[int, None]]) -> None:
    """Mark a layer's input, and what that comes from without passing another layer."""
    pending = [value]
    while pending:
        value = pending.pop()
        if value not in read:
            read[value] = consumed
            if value.source and not value.source.macs:
                pending += value.source.inputs
