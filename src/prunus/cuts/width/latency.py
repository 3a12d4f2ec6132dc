"""A model of latency, from timing the traced operators at the candidate widths."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from prunus.base.private import schema
from prunus.base.timing import clock_on, time_once
from prunus.calibration.data import Progress
from prunus.coupling.counts import Array
from prunus.coupling.findings import Findings
from prunus.coupling.structure import Counts
from prunus.cuts.width.ladders import Cost, Ladder, Term, Terms, height
from prunus.tracing.tape import Node, Role, Value

REPEATS = 3
SECONDS = 60.0  # for the widths; the layers that remain are taken to scale with their MACs


def clock_for(findings: Findings) -> Callable[[], float]:
    return clock_on(value.device for value in findings.tape.weights.values())


def measure_latency(findings: Findings, ladders: Sequence[Ladder], progress: Progress) -> Cost:
    """Seconds in the operators. Like operators are timed once, on random values."""
    bench, terms = _Bench(findings, ladders), list[Term]()
    nodes = [node for node in findings.tape.runs[0].nodes if node.outputs]
    with torch.no_grad():
        for done, node in enumerate(nodes):
            progress("Timing widths", done, len(nodes))
            terms += bench.terms(node)
    progress("Timing widths", len(nodes), len(nodes))
    return Cost(terms)


class _Bench:
    def __init__(self, findings: Findings, ladders: Sequence[Ladder]) -> None:
        self.atoms, self.ladders = findings.atoms, ladders
        self.as_terms = Terms(findings.atoms.sizes, ladders)
        self.times: dict[str, float | None] = {}
        self.noise: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self.clock = clock_for(findings)
        self.deadline = self.clock() + SECONDS

    def terms(self, node: Node) -> list[Term]:
        sizes = self.atoms.sizes
        seconds = self._time(node, sizes) or 0.0
        work = self.atoms.volume(node.macs[0] if node.macs else node.outputs[0].axes)
        indices = sorted({self.as_terms.owner.get(atom, -1) for atom in work.variables} - {-1})
        if node.role is Role.CONTRACTION and seconds and self.clock() < self.deadline:
            curves = {index: self._curve(node, self.ladders[index]) for index in indices}
            if all(np.isfinite(curve).all() for curve in curves.values()):
                return [(seconds, {index: curve / seconds for index, curve in curves.items()})]
        return self.as_terms(work, seconds / max(work(sizes), 1))

    def _curve(self, node: Node, ladder: Ladder) -> Array:
        rows = ({a: int(c[rung]) for a, c in ladder.items()} for rung in range(height(ladder)))
        return np.array([self._time(node, self.atoms.sizes | row) or np.nan for row in rows])

    def _time(self, node: Node, counts: Counts) -> float | None:
        """None for an operator that does not run on stand-ins."""

        def shape(value: Value) -> tuple[int, ...]:
            return tuple(int(self.atoms.width(axis)(counts)) for axis in value.axes)

        key = repr((node.func, node.arguments(lambda value: (shape(value), value.dtype))))
        if key not in self.times:
            self.times[key] = None
            is_known = all(v.dtype.is_floating_point or v.sample is not None for v in node.inputs)
            if is_known and node.role is not Role.OPAQUE and not schema(node.func).is_mutable:
                self.times[key] = self._run(node, {value: shape(value) for value in node.inputs})
            elif node.role is Role.POINTWISE and node.outputs[0].dtype.is_floating_point:
                x = self._stand_in(node.outputs[0], shape(node.outputs[0])).clone()
                self.times[key] = self._fastest(x.neg_)
        return self.times[key]

    def _run(self, node: Node, shapes: dict[Value, tuple[int, ...]]) -> float | None:
        try:
            args, kwargs = node.arguments(lambda v: self._stand_in(v, shapes.get(v, v.shape)))
            return self._fastest(lambda: node.func(*args, **kwargs))
        except (RuntimeError, ValueError, IndexError):
            return None

    def _fastest(self, call: Callable[[], object]) -> float:
        return min(time_once(call, self.clock) for _ in range(REPEATS))

    def _stand_in(self, value: Value, shape: tuple[int, ...]) -> Tensor:
        if value.sample is not None:
            return value.sample
        key, size = (value.device, value.dtype), math.prod(shape)
        if key not in self.noise or len(self.noise[key]) < size:
            noise = torch.empty(size, device=value.device, dtype=value.dtype)
            self.noise[key] = noise.uniform_(0.1, 1, generator=torch.Generator(value.device))
        return self.noise[key][:size].view(shape)
