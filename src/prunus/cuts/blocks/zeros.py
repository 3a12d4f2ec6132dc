"""Prove from the graph that a value is zero. A comparison would miss a bias that is zero today."""

from __future__ import annotations

from collections.abc import Collection

from prunus.cuts.blocks.graph import Graph
from prunus.tracing.tape import Node, Role, Scope, Trait, Value


class ZeroProof:
    """Within one module call, given that the modules in ``stubs`` return zeros."""

    def __init__(self, graph: Graph, scope: Scope, stubs: Collection[str]) -> None:
        self.graph, self.scope, self.stubs = graph, scope, stubs
        self._known: dict[Node, Node | None] = {}

    def is_stubbed(self, node: Node) -> bool:
        return any(scope.name in self.stubs for scope in node.scope.outward())

    def first_nonzero(self, value: Value, user: Node) -> Node | None:
        """The operator that keeps ``user``'s input from being zero, if any does."""
        node = value.source
        if node is None or not self.graph.holds(self.scope, node):
            return user
        if node not in self._known:
            self._known[node] = self._judge(node)
        return self._known[node]

    def _judge(self, node: Node) -> Node | None:
        if self.is_stubbed(node) or node.name == "new_zeros":
            return None
        floats = [value for value in node.inputs if value.dtype.is_floating_point]
        if node.role is Role.POINTWISE and Trait.MULTIPLIES in node.traits:
            return node if all(self.first_nonzero(value, node) for value in floats) else None
        if Trait.KEEPS_ZERO in node.traits:
            return self.first_nonzero(node.inputs[0], node)
        is_sum = Trait.ADDS in node.traits and len(node.inputs) == 2
        if floats and (is_sum or node.role is Role.MOVEMENT):
            # Last first: a stream is usually the first term, and leads a long way back.
            return next(filter(None, (self.first_nonzero(v, node) for v in reversed(floats))), None)
        return node
