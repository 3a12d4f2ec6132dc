"""The weight-only part of a graph: how each derived weight is made, and keeping them current."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from prunus.compiler import graphs, private
from prunus.compiler.capture.watch import Stamp, TensorWatch
from prunus.compiler.capture.weights import AdaptedWeight
from prunus.compiler.kernels import native
from prunus.compiler.steps import Step, StepInput

aten = torch.ops.aten

_BROADCASTS = aten.expand.default, aten.repeat.default


@dataclass(frozen=True)
class Derivation:
    """Computes one derived weight from the model's weights.

    A step's target is an operator, the path of a weight, or a constant tensor. A path's
    argument names a part of a quantised weight.
    """

    key: str
    steps: list[Step]

    @classmethod
    def of(cls, node: fx.Node) -> Derivation:
        nodes = graphs.ancestors(node)
        references = {source: StepInput(place) for place, source in enumerate(nodes)}
        steps = []
        for source in nodes:
            target = source.meta.get("weight", source.meta.get("constant", source.target))
            if "part" in source.meta:
                steps.append(Step(target, (source.meta["part"],), {}))
            else:
                steps.append(Step.of(source, references, target))
        return cls(str(graphs.identity(node)), steps)

    @property
    def weights(self) -> list[str]:
        return [step.target for step in self.steps if isinstance(step.target, str)]

    @property
    def constants(self) -> list[Tensor]:
        return [step.target for step in self.steps if isinstance(step.target, Tensor)]

    def evaluate(self, weights: Mapping[str, AdaptedWeight], scale: float = 1.0) -> Tensor:
        """The result never shares memory with the model, whose mark a kernel would clear."""
        values: list[Any] = []
        borrowed = {constant.untyped_storage() for constant in self.constants}
        for step in self.steps:
            if isinstance(step.target, str):
                weight = weights[step.target]
                borrowed.update(tensor.untyped_storage() for tensor in weight.stored())
                values.append(
                    weight.part(step.args[0], scale) if step.args else weight.value(scale)
                )
            elif isinstance(step.target, Tensor):
                values.append(step.target)
            else:
                args, kwargs = step.operands(values)
                values.append(step.target(*args, **kwargs))
        result: Tensor = values[-1]
        if result.is_mkldnn:
            return result
        storage = result.untyped_storage()
        is_view = storage in borrowed or storage.nbytes() > result.nbytes
        return result.clone() if is_view else result


def split(graph: fx.Graph, symbols: private.Symbols) -> tuple[fx.Graph, list[Derivation]]:
    """The graph to run for each call, which takes the inputs and then the derived weights.

    Its nodes whose value follows from the call's numbers have that expression as "size" in meta.
    """
    derived = _derived_nodes(graph)
    run = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in filter(graphs.is_input, graph.nodes):
        copies[node] = run.placeholder(f"input_{len(copies)}")
        copies[node].meta = _size_meta(node, symbols) | {"val": graphs.value(node)}
    derivations: list[Derivation] = []
    placeholders: dict[str | None, fx.Node] = {}
    for node in graph.nodes:
        if node in derived and any(user not in derived for user in node.users):
            key = graphs.identity(node)
            if key not in placeholders:
                placeholders[key] = run.placeholder(f"weight_{len(derivations)}")
                derivations.append(Derivation.of(node))
            copies[node] = placeholders[key]
    for node in graph.nodes:
        if node in derived or node.op == "placeholder" or _is_guarded(node, copies):
            continue
        copies[node] = run.node_copy(node, copies.__getitem__)
        copies[node].meta = _size_meta(node, symbols)
    run.eliminate_dead_code()
    return run, derivations


def _size_meta(node: fx.Node, symbols: private.Symbols) -> dict[str, Any]:
    value = node.meta.get("val")
    if not isinstance(value, int | torch.SymInt | torch.SymFloat | torch.SymBool):
        return {}
    text = symbols.expression(value)
    return {} if text is None else {"size": text}


def _is_guarded(node: fx.Node, copies: dict[fx.Node, fx.Node]) -> bool:
    """Whether this asserts something about input sizes, which the program's guards cover."""
    is_assert = node.target == aten._assert_scalar.default
    return is_assert and all("size" in copies[source].meta for source in node.all_input_nodes)


def _derived_nodes(graph: fx.Graph) -> set[fx.Node]:
    """What depends on weights and not on inputs, except broadcasts, which only take up room."""
    derived = {node for node in graph.nodes if node.op == "placeholder" and graphs.identity(node)}
    for node in graph.nodes:
        if graphs.identity(node) and derived.intersection(node.all_input_nodes):
            derived.add(node)
    for node in reversed(graph.nodes):
        is_needed = any(user not in derived for user in node.users)
        is_several = isinstance(node.meta.get("val"), list | tuple)
        if is_needed and (node.target in _BROADCASTS or is_several):
            derived.discard(node)
    return derived


class WeightList(list[Tensor]):
    """The derived weights that one program takes."""

    @functools.cached_property
    def held(self) -> Tensor:
        """The list in C++. Converting it for each token would cost as much as several layers."""
        return native.hold(self)  # type: ignore[no-any-return]


class WeightStore:
    """The one copy of the derived weights, which all graphs of a model share."""

    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}
        self.kernels: dict[object, Any] = {}
        self._derivations: dict[str, Derivation] = {}
        self._stamps: dict[str, Stamp] = {}
        self._selections: dict[int, tuple[list[str], WeightList]] = {}
        self._empties: dict[Hashable, Tensor] = {}

    def select(self, keys: list[str]) -> WeightList:
        """The same list for the same list of keys, until a value changes."""
        if id(keys) not in self._selections:
            self._selections[id(keys)] = keys, WeightList(self.values[key] for key in keys)
        return self._selections[id(keys)][1]

    def keep(self, derivations: Iterable[Derivation]) -> None:
        """Hold exactly these from the next update on."""
        self._selections.clear()
        self._derivations = {derivation.key: derivation for derivation in derivations}
        for key in self.values.keys() - self._derivations.keys():
            del self.values[key]
            self._stamps.pop(key, None)

    def forget_stamps(self) -> None:
        self._stamps.clear()

    def update(self, weights: Mapping[str, AdaptedWeight], scale: float) -> TensorWatch:
        """Redo whatever was made from a weight that has changed since."""
        self._selections.clear()
        derivations = self._derivations.values()
        used = {name: weights[name] for each in derivations for name in each.weights}
        tensors = [tensor for weight in used.values() for tensor in weight.tensors()]
        constants = [constant for each in derivations for constant in each.constants]
        watch = TensorWatch(tensors + constants)
        weight_stamps = {name: _stamp(weight, watch, scale) for name, weight in used.items()}
        for key, derivation in self._derivations.items():
            stamp: Stamp = tuple(weight_stamps[name] for name in derivation.weights)
            stamp += tuple(map(watch.stamp, derivation.constants))
            if stamp != self._stamps.get(key):
                self._stamps.pop(key, None)
                self._write(key, derivation.evaluate(weights, scale))
                self._stamps[key] = stamp
        watch.mark_again()
        return watch

    def _write(self, key: str, value: Tensor) -> None:
        if not value.numel():  # the LoRAs that layers lack share one tensor, which stays cached
            self.values[key] = self._empties.setdefault(
                (value.shape, value.dtype, value.device), value
            )
        elif value.is_cuda and key in self.values:
            self.values[key].copy_(value)  # CUDA graphs hold its address
        else:
            self.values[key] = value  # calls in other threads finish with the old one


def _stamp(weight: AdaptedWeight, watch: TensorWatch, scale: float) -> Stamp:
    scales = [update.scale * scale for update in weight.updates]
    return *map(watch.stamp, weight.tensors()), *scales
