"""Choose the modules that stubs replace when some branches go, or say why none will do."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from prunus.base.state import join
from prunus.cuts.blocks.graph import Graph
from prunus.cuts.blocks.residuals import Branch, flowing, is_heavy, main_input
from prunus.cuts.blocks.shapes import zeros_for
from prunus.cuts.blocks.zeros import ZeroProof
from prunus.surgery import Restructure
from prunus.surgery.edits import STUB
from prunus.surgery.stub import Result, argument_name, positional_names
from prunus.tracing.tape import Node, Scope, Trait, Value


class Refusal(Exception):
    """Why a block or layer cannot go, as the end of a sentence."""


@dataclass(frozen=True)
class Replacement:
    module: str
    results: list[Result]
    single: bool

    @property
    def edit(self) -> Restructure:
        return Restructure(self.module, STUB, {"results": self.results, "single": self.single})

    @property
    def passes_through(self) -> bool:
        return any(isinstance(result, str) for result in self.results)


class Stubbing:
    def __init__(self, model: nn.Module, graph: Graph) -> None:
        self.graph, self.modules = graph, dict(model.named_modules())
        self._parameters = dict(model.named_parameters())

    def for_branches(
        self, branches: Sequence[Branch], *, widest: bool = True, lean: bool = False
    ) -> list[Replacement]:
        """``widest`` also replaces modules that only hand on their input. ``lean`` spares those
        without a layer where it can, such as norms, whose weights the code around may read."""
        graph, region = self.graph, self.graph.region(branches)
        edges = [edge for branch in branches for edge in branch.edges]
        cut = {(edge.node, edge.operand) for edge in edges}
        inside = region | {edge.node for edge in edges}
        touched = {scope for node in inside for scope in node.scope.outward()}
        found: dict[str, Replacement] = {}
        obstacles: dict[Scope, str] = {}

        def replace(scope: Scope) -> Replacement | None:
            nodes = graph.nodes(scope)
            if all(node in region or graph.is_idle(node) for node in nodes):
                return self._zeros(scope)
            if any(is_heavy(n) and n not in region and not graph.is_idle(n) for n in nodes):
                return None
            if not any(graph.holds(scope, edge.node) for edge in edges):
                results = (value for node in nodes for value in node.outputs)
                users = (user for value in results for user in graph.users_outside(scope, value))
                needy = (u.scope.name for u in users if u not in inside and not graph.is_idle(u))
                who = next(needy, "") or "the rest of the model"
                raise Refusal(f"{scope.name} also computes something that {who} needs")
            self._require_all_seen(scope)
            return self._pass_through(scope, lambda node: self._unchanged(node, cut))

        def visit(scope: Scope) -> None:
            for child in (child for child in graph.children[scope] if child in touched):
                try:
                    whole = self._for_all_calls(child.name, replace)
                except Refusal as refusal:
                    whole, obstacles[child] = None, str(refusal)
                if whole and (not whole.passes_through or widest or self._computes(child)):
                    found[child.name] = whole
                else:
                    visit(child)

        visit(graph.run.scopes[0])
        if lean:
            self._spare_norms(found, branches)
        self._require_gone(branches, region, found, obstacles)
        return outermost(list(found.values()))

    def for_layer(self, name: str) -> Replacement:
        """Hand on the layer's input, although norms after its additions would have changed it."""
        if len(self.graph.calls.get(name, ())) != 1:
            raise Refusal("the model does not call it exactly once")
        whole = self._for_all_calls(name, lambda scope: self._pass_through(scope, self._carried))
        assert whole is not None
        return whole

    def _computes(self, scope: Scope) -> bool:
        """Its own code multiplies, so replacing its children would not be enough."""
        return any(is_heavy(node) and node.scope is scope for node in self.graph.nodes(scope))

    def _for_all_calls(
        self, name: str, replace: Callable[[Scope], Replacement | None]
    ) -> Replacement | None:
        if not name:
            return None
        calls = self.graph.calls[name]
        first = replace(calls[0])
        if any(replace(call) != first for call in calls[1:]):
            raise Refusal(f"{name} is called {len(calls)} times, and its other calls need it")
        for tensor, _ in self.modules[name].named_parameters(name) if first else ():
            weight = self.graph.findings.tape.weights.get(tensor)
            for node in self.graph.users.get(weight, ()) if weight else ():
                if not any(self.graph.holds(call, node) for call in calls):
                    raise Refusal(f"{tensor} is also used in {node.place}")
        return first

    def _arguments(self, scope: Scope) -> dict[str, Value]:
        names = positional_names(self.modules[scope.name])
        return {argument_name(names, key): value for key, value in scope.arguments.items()}

    def _results(self, scope: Scope) -> list[Value | None]:
        results = list(scope.result) if isinstance(scope.result, tuple) else [scope.result]
        if not any(results):
            raise Refusal(f"{scope.name} returns neither a tensor nor a tuple of them")
        for value in (value for node in self.graph.nodes(scope) for value in node.outputs):
            if value not in results and self.graph.leaves(scope, value):
                raise Refusal(
                    f"{scope.name} passes on more than its result, as a shared cache does"
                )
        return results

    def _zeros(self, scope: Scope) -> Replacement:
        arguments, results = self._arguments(scope), []
        given = {value: name for name, value in arguments.items()}
        for index, value in enumerate(self._results(scope)):
            result: Result = None
            if value in given:
                result = given[value]
            elif value and (index == 0 or self.graph.leaves(scope, value)):
                result = zeros_for(self.graph, scope, value, arguments)
                if result is None:
                    raise Refusal(f"the shape of {scope.name}'s result does not follow its input")
            results.append(result)
        return Replacement(scope.name, results, not isinstance(scope.result, tuple))

    def _pass_through(self, scope: Scope, back: Callable[[Node], Value | None]) -> Replacement:
        given = {value: name for name, value in self._arguments(scope).items()}
        results: list[Result] = []
        for value in self._results(scope):
            start = value
            while start and start.source and self.graph.holds(scope, start.source):
                start = back(start.source)
            if value and start in given and start.shape == value.shape:
                results.append(given[start])
            elif value and self.graph.leaves(scope, value):
                user = next(self.graph.users_outside(scope, value), None)
                where = user.scope.name if user else "the model's output"
                raise Refusal(
                    f"{scope.name} returns more than its input, and {where or 'the model'} needs "
                    "that (a new shape, or something that later layers share)"
                )
            else:
                results.append(None)
        if not any(results):
            raise Refusal(f"{scope.name} changes the shape of its input")
        return Replacement(scope.name, results, not isinstance(scope.result, tuple))

    def _unchanged(self, node: Node, cut: Collection[tuple[Node, Value]]) -> Value | None:
        """The input that equals the operator's result once the branches are zero."""
        if node in self.graph.shortcuts:
            shortcut = self.graph.shortcuts[node]
            terms = [value for value in flowing(node) if value is not shortcut]
            gone = any((node, term) in cut or _all_cut(term, cut) for term in terms)
            return shortcut if gone else None
        first = node.inputs[0] if node.inputs else None
        if Trait.SAME_VALUES in node.traits or (node.name in ("mul", "div") and node.args[1] == 1):
            return first
        if node.name == "relu":
            return first if self._is_rectified(first, cut) else None
        return self._beside_zero(node)

    def _is_rectified(self, value: Value | None, cut: Collection[tuple[Node, Value]]) -> bool:
        while value and value.source and value.source.name != "relu":
            value = self._unchanged(value.source, cut)
        return bool(value and value.source)

    def _carried(self, node: Node) -> Value | None:
        shortcut = self.graph.shortcuts.get(node) or self._beside_zero(node)
        return shortcut or (None if is_heavy(node) else main_input(node))

    def _require_all_seen(self, scope: Scope) -> None:
        """A part that the example does not reach may belong to a branch that is to stay."""
        reached = self.graph.findings.tape.weights
        for key, child in self.modules[scope.name].named_children():
            names = [name for name, _ in child.named_parameters(join(scope.name, key))]
            if names and not any(n in reached or n not in self._parameters for n in names):
                raise Refusal(f"the example does not reach {join(scope.name, key)}")

    def _spare_norms(self, found: dict[str, Replacement], branches: Sequence[Branch]) -> None:
        for name in list(found):
            nodes = self.graph.nodes(self.graph.calls[name][0])
            others = found.keys() - {name}
            if not any(map(is_heavy, nodes)) and not any(self._not_zero(branches, others)):
                del found[name]

    def _require_gone(
        self,
        branches: Sequence[Branch],
        region: set[Node],
        found: dict[str, Replacement],
        obstacles: dict[Scope, str],
    ) -> None:
        heavy = (node for b in branches for node in b.core if is_heavy(node) and node in region)
        for node in sorted(heavy, key=self.graph.position.__getitem__):
            if not any(scope.name in found for scope in node.scope.outward()):
                raise Refusal(
                    obstacles.get(node.scope)
                    or f"its {node.name} ({node.place}) is in the code of a module that also "
                    "computes something else, so no module can be replaced to remove it"
                )
        for node in self._not_zero(branches, found):
            raise Refusal(f"its {node.name} ({node.place}) would still add something to the stream")

    def _not_zero(self, branches: Sequence[Branch], found: Collection[str]) -> Iterator[Node]:
        """Operators between the stubs and the additions that turn zeros into something else."""
        for branch in branches:
            zeros = ZeroProof(self.graph, self.graph.home(branch), found)
            for edge in (edge for edge in branch.edges if not zeros.is_stubbed(edge.node)):
                if node := zeros.first_nonzero(edge.operand, edge.node):
                    yield node

    def _beside_zero(self, node: Node) -> Value | None:
        """The other term of a sum with a branch that was dropped earlier."""
        if node.name == "add" and len(node.inputs) == 2:
            zeros = ZeroProof(self.graph, node.scope, ())
            for term, other in (node.inputs, node.inputs[::-1]):
                if zeros.first_nonzero(term, node) is None:
                    return other
        return None


def _all_cut(value: Value | None, cut: Collection[tuple[Node, Value]]) -> bool:
    """It is the sum of parallel branches, both of which go."""
    while value and (node := value.source) and not is_heavy(node):
        if node.name == "add":
            return all((node, term) in cut for term in node.inputs)
        passes_on = Trait.SAME_VALUES in node.traits or node.name == "mul"
        value = main_input(node) if passes_on else None
    return False


def outermost(replacements: Sequence[Replacement]) -> list[Replacement]:
    """Without those that lie inside another. Of two for one module, the earlier counts."""
    by_module = {each.module: each for each in reversed(replacements)}
    return [
        by_module[name]
        for name in dict.fromkeys(each.module for each in replacements)
        if not any(parent in by_module for parent in parents(name))
    ]


def parents(name: str) -> Iterator[str]:
    """The names of the modules around this one, innermost first, and last the model's."""
    while name:
        name = name.rpartition(".")[0]
        yield name
