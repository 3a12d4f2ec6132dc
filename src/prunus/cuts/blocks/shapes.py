"""The shape of a module's result in terms of its arguments, so that it holds for any input."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from prunus.coupling.matrices import is_transposed
from prunus.cuts.blocks.graph import Graph
from prunus.cuts.blocks.residuals import main_input
from prunus.surgery.stub import Result
from prunus.tracing.algebra.axes import find
from prunus.tracing.tape import Scope, Value


def zeros_for(graph: Graph, scope: Scope, value: Value, arguments: Mapping[str, Value]) -> Result:
    """A stub's result of zeros in this value's shape, or None if the shape is not understood."""
    floats = {name: each for name, each in arguments.items() if each.dtype.is_floating_point}
    if not floats or not value.dtype.is_floating_point:
        return None
    like = max(floats, key=lambda name: _likeness(value, floats[name]))
    strides = _strides(graph, scope, value)
    made = {find(axis) for node in graph.nodes(scope) for axis in node.made}
    model, shape = floats[like], []
    for dim, (size, axis) in enumerate(zip(value.shape, value.axes, strict=True)):
        aligned = len(model.shape) == len(value.shape) or (dim == 0 and len(model.shape) > 1)
        stride, rounding = strides.get(dim - len(value.shape), (1, "up"))
        equal = [
            (find(each.axes[d]) is find(axis), [name, d, 1, "up"])
            for name, each in {like: model, **arguments}.items()
            for d in range(len(each.shape))
            if each.shape[d] == size > 1
        ]
        same = [source for identical, source in equal if identical]
        atoms = graph.findings.atoms.of([axis])
        is_width = find(axis) in made or any(atom in graph.findings.producers for atom in atoms)
        entry: Any = size
        if same:
            entry = next((source for source in same if source[:2] == [like, dim]), same[0])
        elif is_width and size > 1:
            pass
        elif aligned and (rounding := _rounding(model.shape[dim], size, stride, rounding)):
            entry = [like, dim, stride, rounding]
        elif len(equal) == 1:
            entry = equal[0][1]
        elif size > 1 and dim < len(value.shape) - 1:
            return None
        shape.append(entry)
    return {"like": like, "shape": shape}


def _likeness(value: Value, argument: Value) -> tuple[bool, int, int]:
    pairs = list(zip(value.axes, argument.axes, strict=False))
    return (
        len(value.shape) == len(argument.shape),
        sum(find(ours) is find(theirs) and ours.size > 1 for ours, theirs in pairs),
        sum(ours.size == theirs.size for ours, theirs in pairs),
    )


def _rounding(before: int, after: int, stride: int, preferred: str) -> str:
    """Which way ``before / stride`` rounds to ``after``, if either."""
    sizes = {"up": -(-before // stride), "down": before // stride}
    return next((way for way in (preferred, *sizes) if sizes[way] == after), "")


def _strides(graph: Graph, scope: Scope, value: Value | None) -> dict[int, tuple[int, str]]:
    """By dimension from the right: how the convolutions and pools on the way subsample it."""
    found: dict[int, tuple[int, str]] = {}
    while value and (node := value.source) and graph.holds(scope, node):
        value = main_input(node)
        if value is None or not node.name.startswith(("conv", "max_pool", "avg_pool")):
            continue
        given = node.argument
        if is_transposed(node):
            continue
        kernel = node.weight.shape[2:] if node.weight else given("kernel_size")
        count = len(kernel) if node.weight else int(node.name.partition("pool")[2][0])
        for dim in range(-count, 0):
            stride, extent = _at(given("stride") or kernel, dim), _at(kernel, dim)
            # Windows that tile the padded input leave out a remainder. Others cover it.
            tiles = extent - 2 * _at(given("padding") or [0], dim) == stride
            if stride > 1:
                way = "down" if tiles and not given("ceil_mode") else "up"
                found[dim] = found.get(dim, (1, way))[0] * stride, way
    return found


def _at(setting: Any, dim: int) -> int:
    return 0 if isinstance(setting, str) else int(setting[dim if len(setting) > 1 else 0])
