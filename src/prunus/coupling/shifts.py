"""Which of a model's vectors can take in a constant that a layer no longer adds to its output."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from prunus.tracing.tape import Node, Role, Run, Tape, Value


class Shifts:
    """``calls`` and ``elements`` count how often, and how much of it, each weight is read."""

    def __init__(self, tape: Tape, runs: Iterable[Run]) -> None:
        self.calls: Counter[str] = Counter()
        self.elements: Counter[str] = Counter()
        self._weights = tape.weights
        self._readers: dict[Value, list[Node | None]] = defaultdict(list)  # None: the caller
        for run in runs:
            self._follow(run)

    def _follow(self, run: Run) -> None:
        read = {value for node in run.nodes for value in node.inputs}.union(run.outputs)
        for node in run.nodes:
            is_view = all(value.weight for value in node.outputs)
            for value in node.inputs:
                if node.name != "dropout" or node.outputs[0] in read:  # in eval, it is passed by
                    self._readers[value].append(node)
                if value.weight and not is_view:
                    self.calls[value.weight] += 1
                    self.elements[value.weight] += math.prod(value.shape)
        for value in run.outputs:
            self._readers[value].append(None)

    def of(self, layer: Node, dim: int) -> tuple[str, int] | None:
        """The layer's bias, a bias that is added next, or the mean of a BatchNorm that follows.

        It comes with its sign. ``dim`` is where the layer's output has its channels.
        """
        out = layer.outputs[0]
        found, sign = (layer.bias, 1) if layer.bias else self._behind(out, dim % len(out.shape))
        if found and found.weight and self._weights[found.weight].shape == (out.shape[dim],):
            return (found.weight, sign) if math.prod(found.shape) == out.shape[dim] else None
        return None

    def _behind(self, out: Value, dim: int) -> tuple[Value | None, int]:
        after, *others = self._readers.get(out) or [None]
        if after is None or others:
            return None, 0
        if after.name == "batch_norm" and not after.argument("training") and dim == 1:
            return after.argument("running_mean"), -1
        if after.name == "add" and after.role is Role.POINTWISE and after.argument("alpha") == 1:
            other = next((value for value in after.inputs if value is not out), None)
            if other and other.shape == (out.shape[dim], *[1] * (len(out.shape) - dim - 1)):
                return other, 1
        return None, 0
