"""Find the residual additions of a run, and the branch that feeds each."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from prunus.tracing.tape import Node, Origin, Role, Run, Trait, Value

# A shortcut is the identity, or one layer that fits the shape.
MAX_SHORTCUT_DEPTH = 1


@dataclass(frozen=True, eq=False)
class Edge:
    """``operand`` is added to ``other`` at ``node``."""

    node: Node
    operand: Value
    other: Value


@dataclass(eq=False)
class Branch:
    edges: list[Edge]  # several where one computation feeds two streams
    core: set[Node]  # what lies between the fork and the additions
    major: bool  # two layers deep at least, and ending in one with weights
    nested: list[Branch] = field(default_factory=list)


def is_heavy(node: Node) -> bool:
    return bool(node.macs) or node.role is Role.RECURRENCE


def flowing(node: Node) -> list[Value]:
    """The inputs that carry activations."""
    return [v for v in node.inputs if v.origin is Origin.ACTIVATION and v.dtype.is_floating_point]


def main_input(node: Node) -> Value | None:
    """The activation that an operator carries on, as opposed to a gate, a shift or a mask."""
    return node.activation or max(flowing(node), key=lambda v: math.prod(v.shape), default=None)


def find_branches(run: Run, attention: Collection[Node]) -> tuple[list[Branch], dict[Node, Value]]:
    """The innermost branches in execution order, and the shortcut of every residual addition."""
    search = _ResidualSearch(run, attention)
    found = list(search.branches())
    # A lone layer or a scan beside a shortcut is a detail of the branch around it.
    outer = {branch for branch in found if any(inner.major for inner in branch.nested)}
    details = {inner for branch in found if branch not in outer for inner in branch.nested}
    innermost = [branch for branch in found if branch not in outer and branch not in details]
    return _merge(innermost), search.shortcuts


def _merge(branches: list[Branch]) -> list[Branch]:
    """Branches that share a layer are one, as joint attention over text and image is."""
    owners: dict[Node, Branch] = {}
    merged: dict[Branch, None] = {}
    for branch in branches:
        for other in dict.fromkeys(owners[node] for node in branch.core if node in owners):
            branch.edges, branch.core = other.edges + branch.edges, other.core | branch.core
            del merged[other]
        owners.update(dict.fromkeys(filter(is_heavy, branch.core), branch))
        merged[branch] = None
    return list(merged)


class _ResidualSearch:
    """One pass over the run. A value's ancestors are the set bits of an integer."""

    def __init__(self, run: Run, attention: Collection[Node]) -> None:
        self.run, self.attention = run, attention
        self.shortcuts: dict[Node, Value] = {}
        self._numbers: dict[Node | Value, int] = {}  # a value stands for an input of the model
        self._ancestors: dict[Node | Value, int] = {}
        self._branches: dict[Node, list[Branch]] = {}

    def branches(self) -> Iterator[Branch]:
        last_use = {v.source or v: node for node in self.run.nodes for v in flowing(node)}
        for node in self.run.nodes:
            ancestors = 0
            for value in flowing(node):
                ancestors |= self._of(value)
            self._ancestors[node] = ancestors | 1 << self._number(node)
            if node.name in ("add", "addcmul") and (found := self._at(node)):
                self._branches[node] = found
                yield from found
            for source in (value.source or value for value in flowing(node)):
                if last_use[source] is node:  # or memory would grow with the square of the depth
                    self._ancestors.pop(source, None)

    def _number(self, item: Node | Value) -> int:
        return self._numbers.setdefault(item, len(self._numbers))

    def _of(self, value: Value) -> int:
        source = value.source or value
        return self._ancestors.get(source) or 1 << self._number(source)

    def _at(self, node: Node) -> list[Branch]:
        operands = _operands(node)
        if not operands or not (shared := self._of(operands[0]) & self._of(operands[1])):
            return []
        sides = [(value, self._exclusive(value, shared)) for value in operands]
        depths = [self._depth(value, nodes, shared) for value, nodes in sides]
        if depths[0] > depths[1] and node.name == "add":
            sides.reverse()
            depths.reverse()
        (shortcut, _), (operand, nodes) = sides
        if not depths[0] < depths[1] or depths[0] > MAX_SHORTCUT_DEPTH:
            return []
        core = self._after(shared.bit_length() - 1, nodes)
        if not any(map(is_heavy, core)) or (depths[0] and all(map(_is_linear, core))):
            return []  # a linear detour around a layer is an adapter
        self.shortcuts[node] = shortcut
        last = next(each for each in reversed(nodes) if each in core and is_heavy(each))
        major = depths[1] > 1 and last.weight is not None
        nested = [inner for each in nodes if each in core for inner in self._branches.get(each, ())]
        parts = self._parallel(operand, core, shared) or [(Edge(node, operand, shortcut), core)]
        return [
            Branch([edge], part, major, [b for b in nested if b.core <= part])
            for edge, part in parts
        ]

    def _exclusive(self, value: Value, shared: int) -> list[Node]:
        """The value's ancestors that the other operand lacks, in execution order."""
        found: set[Node] = set()
        pending = [value]
        while pending:
            node = pending.pop().source
            if node and node not in found and not shared >> self._number(node) & 1:
                found.add(node)
                pending += flowing(node)
        return sorted(found, key=self._number)

    def _depth(self, value: Value, nodes: list[Node], shared: int) -> int:
        """How many layers stand between the shared ancestors and the value."""
        depths: dict[Node, int] = {}

        def known(values: list[Value]) -> Iterator[int]:
            for each in values:
                if each.source in depths:
                    yield depths[each.source]
                elif shared >> self._number(each.source or each) & 1:
                    yield 0

        for node in nodes:
            # A sum carries each of its terms on. A product needs all its factors.
            terms = list(known(_operands(node)))
            found = min(terms) if terms else max(known(flowing(node)), default=None)
            if found is not None:
                depths[node] = found + is_heavy(node)
        return next(known([value]), 0)

    def _after(self, fork: int, nodes: list[Node]) -> set[Node]:
        found: set[Node] = set()
        for node in nodes:
            sources = (value.source or value for value in flowing(node))
            if any(source in found or self._number(source) == fork for source in sources):
                found.add(node)
        return found

    def _parallel(self, value: Value, core: set[Node], shared: int) -> list[tuple[Edge, set[Node]]]:
        """Attention and an MLP that are summed before they join the stream are two branches."""
        node = value.source
        while node in core and not is_heavy(node) and not _operands(node):
            inside = [each for each in flowing(node) if each.source in core]
            node = inside[0].source if len(inside) == 1 and _is_linear(node) else None
        if node is None or node not in core or node.name != "add" or node in self.shortcuts:
            return []
        first, second = _operands(node)
        ours, theirs = (core.intersection(self._exclusive(v, shared)) for v in (first, second))
        own = [list(filter(is_heavy, nodes)) for nodes in (ours - theirs, theirs - ours)]
        attends = [any(each in self.attention for each in nodes) for nodes in own]
        if not all(own) or attends[0] == attends[1]:
            return []
        return [(Edge(node, first, second), ours), (Edge(node, second, first), theirs)]


def _operands(node: Node) -> list[Value]:
    """The two terms of a sum of full-sized activations."""
    if node.name not in ("add", "addcmul"):
        return []
    full = [value for value in flowing(node) if value.shape == node.outputs[0].shape]
    if node.name == "addcmul":
        return [full[0], full[-1]] if len(full) > 1 and full[0] is node.inputs[0] else []
    return full if len(full) == 2 and full[0] is not full[1] else []


def _is_linear(node: Node) -> bool:
    return node.weight is not None or Trait.AFFINE in node.traits
