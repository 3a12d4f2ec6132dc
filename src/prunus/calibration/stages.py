"""Part a model into stages: modules that can run, and be tuned, by themselves."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from prunus.tracing.tape import Run, Scope, Value

MOST_LAYERS = 6  # with weights, in a module that is one stage although it is no repeated layer


@dataclass(frozen=True)
class Stage:
    scopes: tuple[Scope, ...]  # each takes what the one before it gives, and nothing else
    # The dense model's module whose result to meet. It lies further on if layers are dropped.
    target: Scope
    tensors: frozenset[str]  # those that nothing outside the stage reads

    @property
    def modules(self) -> list[str]:
        return [scope.name for scope in self.scopes]


def find_stages(run: Run, repeated: Collection[str], dropped: Collection[str]) -> list[Stage]:
    """Each repeated layer is a stage. Elsewhere, small modules are joined until they hold two
    layers, so that a nonlinearity lies between."""
    search = _StageSearch(run, repeated)
    reads = search.reads(0, len(run.nodes))
    stages: list[Stage] = []
    for chain in search.chains(run.scopes[0]):
        first, last = chain[0], chain[-1]
        if first.name not in dropped:
            own = search.reads(first.start, last.stop)
            tensors = frozenset(name for name in own if own[name] == reads[name])
            stages.append(Stage(tuple(chain), last, tensors))
        elif stages and _feeds(stages[-1].target, first):
            stages[-1] = replace(stages[-1], target=last)
    return [stage for stage in stages if search.weighted(stage.scopes) and stage.tensors]


class _StageSearch:
    def __init__(self, run: Run, repeated: Collection[str]) -> None:
        self.run, self.repeated = run, repeated
        self.calls = Counter(scope.name for scope in run.scopes[1:])
        self.children: dict[Scope | None, list[Scope]] = defaultdict(list)
        self.around_repeated: set[Scope] = set()
        for scope in run.scopes:
            self.children[scope.parent].append(scope)
            if scope.parent and scope.name in repeated:
                self.around_repeated.update(scope.parent.outward())

    def reads(self, start: int, stop: int) -> Counter[str]:
        values = (value for node in self.run.nodes[start:stop] for value in node.inputs)
        return Counter(value.weight for value in values if value.weight)

    def weighted(self, chain: Collection[Scope]) -> int:
        nodes = (node for scope in chain for node in self.run.nodes[scope.start : scope.stop])
        return sum(bool(node.weight and node.macs) for node in nodes)

    def chains(self, scope: Scope) -> list[list[Scope]]:
        if self._is_whole(scope):
            return [[scope]]
        found: list[list[Scope]] = []
        for child in self.children[scope]:
            for chain in self.chains(child):
                if found and self._belong_together(found[-1], chain):
                    found[-1] += chain
                else:
                    found.append(chain)
        return found

    def _is_whole(self, scope: Scope) -> bool:
        layers = self.weighted([scope])
        # An activation or a pooling may well be one module that is called all over.
        if scope.parent is None or (self.calls[scope.name] > 1 and layers):
            return False
        if scope in self.around_repeated:
            return False
        return scope.name in self.repeated or layers <= MOST_LAYERS

    def _belong_together(self, earlier: list[Scope], later: list[Scope]) -> bool:
        if any(scope.name in self.repeated for scope in (*earlier, *later)):
            return False
        if any(self.calls[scope.name] > 1 for scope in (*earlier, *later)):
            return False
        is_chain = len(later[0].inputs) == 1 and later[0].arguments.get(0) is earlier[-1].result
        is_full = self.weighted(earlier) >= 2 and self.weighted(later) > 0
        return is_chain and isinstance(earlier[-1].result, Value) and not is_full


def _feeds(earlier: Scope, later: Scope) -> bool:
    return bool(earlier.outputs) and earlier.outputs[0] in later.inputs
