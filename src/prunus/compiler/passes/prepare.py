"""The weight-only part of a graph: how each derived weight is made, and keeping them current."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from prunus.compiler import graphs
from prunus.compiler.capture.watch import Stamp, TensorWatch
from prunus.compiler.capture.weights import AdaptedWeight

aten = torch.ops.aten

_BROADCASTS = aten.expand.default, aten.repeat.default


@dataclass(frozen=True)
class _Derived:
    step: int


class Derivation:
    """Computes one derived weight from the model's weights."""

    def __init__(self, node: fx.Node) -> None:
        nodes = graphs.ancestors(node)
        results: dict[fx.Node, Any] = {step: _Derived(index) for index, step in enumerate(nodes)}
        self.key = str(graphs.identity(node))
        self.weights: list[str] = [step.meta["weight"] for step in nodes if "weight" in step.meta]
        self.constants: list[Tensor] = [s.meta["constant"] for s in nodes if "constant" in s.meta]
        self._steps = [
            (step.meta.get("weight", step.meta.get("constant", step.target)), operands)
            for step in nodes
            for operands in [fx.map_arg((step.args, step.kwargs), results.__getitem__)]
        ]

    def evaluate(self, weights: Mapping[str, AdaptedWeight], scale: float = 1.0) -> Tensor:
        """The result never shares memory with the model, whose mark a kernel would clear."""
        values: list[Any] = []
        borrowed = {constant.untyped_storage() for constant in self.constants}

        def look_up(item: Any) -> Any:
            return values[item.step] if isinstance(item, _Derived) else item

        for step, operands in self._steps:
            if isinstance(step, str):
                borrowed.add(weights[step].tensor.untyped_storage())
                values.append(weights[step].value(scale))
            elif isinstance(step, Tensor):
                values.append(step)
            else:
                args, kwargs = fx.node.map_aggregate(operands, look_up)
                values.append(step(*args, **kwargs))
        result: Tensor = values[-1]
        if result.is_mkldnn:
            return result
        storage = result.untyped_storage()
        return result.clone() if storage in borrowed or storage.nbytes() > result.nbytes else result


def split(graph: fx.Graph) -> tuple[fx.Graph, list[Derivation]]:
    """The graph to run for each call, which takes the inputs and then the recipes' results."""
    derived = _derived_nodes(graph)
    run = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in filter(graphs.is_input, graph.nodes):
        copies[node] = run.placeholder(f"input_{len(copies)}")
        copies[node].meta["val"] = graphs.value(node)
    recipes: dict[str | None, tuple[Derivation, fx.Node]] = {}
    for node in graph.nodes:
        if node in derived and any(user not in derived for user in node.users):
            if (key := graphs.identity(node)) not in recipes:
                recipes[key] = Derivation(node), run.placeholder(f"weight_{len(recipes)}")
            copies[node] = recipes[key][1]
    for node in graph.nodes:
        if node not in derived and node.op != "placeholder":
            copies[node] = run.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
    run.eliminate_dead_code()
    return run, [recipe for recipe, _ in recipes.values()]


def _derived_nodes(graph: fx.Graph) -> set[fx.Node]:
    """What depends on weights and not on inputs, except broadcasts, which only take up room."""
    derived = {node for node in graph.nodes if node.op == "placeholder" and graphs.identity(node)}
    for node in graph.nodes:
        if graphs.identity(node) and derived.intersection(node.all_input_nodes):
            derived.add(node)
    for node in reversed(graph.nodes):
        needed = any(user not in derived for user in node.users)
        several = isinstance(node.meta.get("val"), list | tuple)
        if needed and (node.target in _BROADCASTS or several):
            derived.discard(node)
    return derived


@dataclass
class _Entry:
    recipe: Derivation
    stamp: Stamp | None = None


class Store:
    """The one copy of the derived weights, which all graphs of a model share."""

    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}
        self.kernels: dict[object, Any] = {}
        self._entries: dict[str, _Entry] = {}

    def keep(self, recipes: Iterable[Derivation]) -> None:
        """Hold exactly these from the next update on."""
        known = self._entries
        self._entries = {recipe.key: known.get(recipe.key, _Entry(recipe)) for recipe in recipes}
        self.values = {key: item for key, item in self.values.items() if key in self._entries}

    def forget_stamps(self) -> None:
        for entry in self._entries.values():
            entry.stamp = None

    def update(self, weights: Mapping[str, AdaptedWeight], scale: float) -> TensorWatch:
        """Redo whatever was made from a weight that has changed since."""
        used = {name: weights[name] for e in self._entries.values() for name in e.recipe.weights}
        tensors = [tensor for weight in used.values() for tensor in weight.tensors()]
        watch = TensorWatch(
            tensors + [c for e in self._entries.values() for c in e.recipe.constants]
        )
        stamps = {
            name: (*map(watch.stamp, weight.tensors()), *(u.scale * scale for u in weight.updates))
            for name, weight in used.items()
        }
        for key, entry in self._entries.items():
            stamp = tuple(stamps[name] for name in entry.recipe.weights)
            stamp += tuple(map(watch.stamp, entry.recipe.constants))
            if stamp != entry.stamp:
                entry.stamp = None
                self._write(key, entry.recipe.evaluate(weights, scale))
                entry.stamp = stamp
        watch.rearm()
        return watch

    def _write(self, key: str, value: Tensor) -> None:
        if value.is_cuda and key in self.values:
            self.values[key].copy_(value)  # CUDA graphs hold its address
        else:
            self.values[key] = value  # calls in other threads finish with the old one
