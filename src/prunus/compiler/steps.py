"""A graph as plain data, which can be stored, and run without the trace that made it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx


@dataclass(frozen=True)
class StepInput:
    """An earlier value, by its position."""

    place: int


@dataclass(frozen=True)
class Step:
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, node: fx.Node, references: Mapping[fx.Node, Any], target: Any) -> Step:
        args, kwargs = fx.map_arg((node.args, node.kwargs), references.__getitem__)
        return cls(target, args, dict(kwargs))

    def operands(self, values: Sequence[Any]) -> Any:
        """The arguments and keyword arguments, with each reference looked up."""

        def look_up(item: Any) -> Any:
            return values[item.place] if isinstance(item, StepInput) else item

        return fx.node.map_aggregate((self.args, self.kwargs), look_up)


@dataclass(frozen=True)
class Listing:
    """Its values are the sizes, then the tensors that it is given, then each step's result."""

    sizes: list[str]
    """Expressions of the call's numbers."""
    tensors: int
    steps: list[Step]
    outputs: list[StepInput]

    @classmethod
    def of(cls, graph: fx.Graph) -> Listing:
        """Nodes with a "size" in their meta become inputs."""
        sized = [node for node in graph.nodes if "size" in node.meta]
        others = [node for node in graph.nodes if "size" not in node.meta]
        needed = [node for node in sized if any("size" not in user.meta for user in node.users)]
        sizes = list(dict.fromkeys(node.meta["size"] for node in needed))
        references = {node: StepInput(sizes.index(node.meta["size"])) for node in needed}
        for place, node in enumerate(others, len(sizes)):
            references[node] = StepInput(place)
        *steps, output = [node for node in others if node.op != "placeholder"]
        return cls(
            sizes,
            len(others) - len(steps) - 1,
            [Step.of(node, references, node.target) for node in steps],
            [references[node] for node in output.args[0]],
        )

    def to_graph(self) -> fx.Graph:
        graph = fx.Graph()
        values = [graph.placeholder(f"value_{i}") for i in range(len(self.sizes) + self.tensors)]
        for step in self.steps:
            values.append(graph.call_function(step.target, *step.operands(values)))
        graph.output([values[output.place] for output in self.outputs])
        return graph
