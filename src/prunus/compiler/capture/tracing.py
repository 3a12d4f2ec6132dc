"""Traces one call into a functional graph whose inputs are the weights and the call's tensors."""

from __future__ import annotations

import traceback
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind, OutputKind

from prunus import compiler
from prunus.compiler import graphs
from prunus.compiler.capture import trees
from prunus.compiler.capture.shadow import Shadow
from prunus.compiler.capture.structure import ModelWalk
from prunus.compiler.errors import Uncapturable, summary
from prunus.compiler.options import Options


@dataclass(frozen=True)
class TracedCall:
    """A call of one of a model's methods."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]


@dataclass(frozen=True)
class Captured:
    """A placeholder that is no input has a "weight" name or a "constant" tensor in its meta."""

    graph: fx.Graph
    template: trees.Template


class _Traced(nn.Module):
    def __init__(self, model: nn.Module, names: list[str], call: TracedCall) -> None:
        super().__init__()
        # Export undoes assignments to a module, so what the trace learns stays in this closure.
        self.found: Any = lambda: found
        found: dict[str, Any] = {}

        def run(weights: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
            shadow = Shadow(model, dict(zip(names, weights, strict=True)))
            args, kwargs = trees.refill((call.args, call.kwargs), iter(inputs))
            with trees.unchanged((args, kwargs)):
                result = getattr(shadow.model, call.method)(*args, **kwargs)
            outputs, writes = trees.distinct_tensors(result), shadow.writes()
            places = {id(weight): index for index, weight in enumerate(weights)}
            found["result"] = result
            found["read"] = {places.get(id(t)): name for name, old, _ in writes for t in old}
            found["kept"] = [name for name, _, new in writes for _ in new]
            return outputs + [tensor for _, _, new in writes for tensor in new]

        self.run = run

    def forward(self, weights: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        return self.run(weights, inputs)


def capture(model: nn.Module, structure: ModelWalk, call: TracedCall, options: Options) -> Captured:
    names = list(structure.weights)
    traced = _Traced(model, names, call)
    tensors = [weight.tensor for weight in structure.weights.values()]
    try:
        program = _export(traced, tensors, call.tensors, options)
        template = trees.Template(traced.found()["result"])
    except Uncapturable:
        raise
    except Exception as error:
        raise Uncapturable(_explain(error)) from error
    graph, signature = program.graph, program.graph_signature
    placeholders = graph.find_nodes(op="placeholder")
    given = []
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            given.append(node)
        else:
            node.meta["constant"] = _constant(program.constants.get(spec.target or ""), tensors)
    for node, name in zip(given, names, strict=False):
        node.meta["weight"] = name
    for output in signature.output_specs:
        if output.kind != OutputKind.USER_OUTPUT:
            target = next((node for node in given if node.name == output.target), given[-1])
            name = target.meta.get("weight")
            raise Uncapturable(f"it writes into {repr(name[1:]) if name else 'an argument'}")
    if graph.find_nodes(op="get_attr"):
        raise Uncapturable("it uses a control-flow operator such as torch.cond")
    _drop_caches(graph, given, traced.found())
    return Captured(graph, template)


def _export(
    traced: _Traced, weights: list[Tensor], inputs: list[Tensor], options: Options
) -> torch.export.ExportedProgram:
    auto = torch.export.Dim.AUTO
    dims = [{d: auto for d in options.dynamic_dims(x.ndim) if x.shape[d] > 1} for x in inputs]
    shapes = ([None] * len(weights), dims) if options.dynamic else None
    # Tensors of their own keep export from treating tied weights or equal inputs as one.
    examples = tuple(
        [torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) for tensor in group]
        for group in (weights, inputs)
    )
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(traced, examples, dynamic_shapes=shapes, strict=False)
        return program.run_decompositions({})  # type: ignore[no-any-return]


def _constant(value: Any, weights: list[Tensor]) -> Tensor:
    if not isinstance(value, Tensor):
        raise Uncapturable("it uses an object that a graph cannot hold")
    storages = {weight.untyped_storage() for weight in weights}
    if isinstance(value, nn.Parameter) or value.untyped_storage() in storages:
        raise Uncapturable("it reaches a weight through a closure or a global, not an attribute")
    return value.detach()  # shares later writes, but keeps the shape that was traced


def _drop_caches(graph: fx.Graph, given: list[fx.Node], found: dict[str, Any]) -> None:
    """A model may keep what it can compute again, but nothing that a later call depends on."""
    output = graph.output_node()
    results = graphs.outputs(graph)
    count = len(results) - len(found["kept"])
    for name, node in zip(found["kept"], results[count:], strict=True):
        if any(map(graphs.is_input, graphs.ancestors(node, through_sizes=False))):
            raise Uncapturable(f"each call stores a result in {name!r}")
    output.args = (tuple(results[:count]),)
    graph.eliminate_dead_code()
    for index, name in found["read"].items():
        if index is not None and given[index].users:
            raise Uncapturable(f"each call changes {name!r}")


def _explain(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    ours = (*torch.__path__, *compiler.__path__)
    frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(ours)), None)
    where = f" at {frame.filename}:{frame.lineno}" if frame else ""
    if "DataDependent" in type(error).__name__:
        return f"its control flow depends on tensor values{where}"
    return f"tracing failed{where} with {summary(error)}"
