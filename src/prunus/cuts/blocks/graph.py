"""The example's run as a graph: who uses each value, and which branches need each operator."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from prunus.coupling.findings import Findings
from prunus.coupling.kinds import attention_products
from prunus.cuts.blocks.residuals import Branch, find_branches, is_heavy
from prunus.tracing.tape import Node, Scope, Value

_ELSEWHERE = 1  # the bit for the model's outputs and streams; each branch has one of its own


class Graph:
    def __init__(self, findings: Findings) -> None:
        self.findings, self.run = findings, findings.tape.runs[0]
        self.attention = attention_products(findings.tape, findings.atoms)
        self.position = {node: index for index, node in enumerate(self.run.nodes)}
        self.outputs = set(self.run.outputs)
        self.users: dict[Value, list[Node]] = defaultdict(list)
        for node in self.run.nodes:
            for value in node.inputs:
                self.users[value].append(node)
        self.calls: dict[str, list[Scope]] = defaultdict(list)
        self.children: dict[Scope, list[Scope]] = defaultdict(list)
        for scope in self.run.scopes:
            if scope.parent:
                self.calls[scope.name].append(scope)
                self.children[scope.parent].append(scope)
        branches, self.shortcuts = find_branches(self.run, self.attention)
        self._bits = {branch: 2 << number for number, branch in enumerate(branches)}
        self._exits = self._find_exits(branches)
        self._homes = {b: common_scope([*b.core, *(e.node for e in b.edges)]) for b in branches}
        self.branches = [b for b in branches if any(map(is_heavy, b.core & self.region([b])))]

    def nodes(self, scope: Scope) -> list[Node]:
        return self.run.nodes[scope.start : scope.stop]

    def holds(self, scope: Scope, node: Node | None) -> bool:
        return node is not None and scope.start <= self.position.get(node, -1) < scope.stop

    def home(self, branch: Branch) -> Scope:
        """The innermost module call that holds the branch with its additions."""
        return self._homes[branch]

    def region(self, branches: Sequence[Branch]) -> set[Node]:
        """The operators that only these branches need, gates and conditioning included."""
        others = ~sum(self._bits[branch] for branch in branches)
        return {
            node
            for home in dict.fromkeys(map(self.home, branches))
            for node in self.nodes(home)
            if self._exits[node] and not self._exits[node] & others
        }

    def is_idle(self, node: Node) -> bool:
        """Nothing that the model returns depends on it."""
        return not self._exits[node]

    def users_outside(self, scope: Scope, value: Value) -> Iterator[Node]:
        return (node for node in self.users.get(value, ()) if not self.holds(scope, node))

    def leaves(self, scope: Scope, value: Value) -> bool:
        return value in self.outputs or any(self.users_outside(scope, value))

    def _find_exits(self, branches: list[Branch]) -> dict[Node, int]:
        """For each operator, the branches through whose additions its results first pass."""
        edges = {(e.node, e.operand): self._bits[b] for b in branches for e in b.edges}
        exits = dict.fromkeys(self.run.nodes, 0)
        for value in self.run.outputs:
            if value.source:
                exits[value.source] = _ELSEWHERE
        for node in reversed(self.run.nodes):
            joins = sum(edges.get((node, value), 0) for value in set(node.inputs))
            for value in (value for value in node.inputs if value.source):
                passed = exits[node]
                if joins and value is self.shortcuts.get(node):
                    passed = _ELSEWHERE
                elif joins:  # the gate of a fused multiply-add goes with its operand
                    passed = edges.get((node, value), joins)
                exits[value.source] |= passed  # type: ignore[index]
        return exits


def common_scope(nodes: Iterable[Node]) -> Scope:
    first, *others = {node.scope for node in nodes}
    shared = set(first.outward()).intersection(*(scope.outward() for scope in others))
    return next(scope for scope in first.outward() if scope in shared)
