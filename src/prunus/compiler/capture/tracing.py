"""Traces one call into a functional graph whose inputs are the weights and the call's tensors."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind, OutputKind

from prunus import compiler
from prunus.compiler import expressions, graphs, private
from prunus.compiler.capture import calls, floats, trees
from prunus.compiler.capture.calls import TraceRequest
from prunus.compiler.capture.floats import FloatInput
from prunus.compiler.capture.model_copy import Assignment, ModelCopy
from prunus.compiler.capture.structure import ModelWalk
from prunus.compiler.capture.watch import mark
from prunus.compiler.capture.weights import is_plain
from prunus.compiler.errors import Uncapturable, summary

aten = torch.ops.aten


@dataclass(frozen=True)
class Captured:
    """The graph's inputs are the call's tensors, then a tensor of the floats, then the ints.

    Any other placeholder has a "weight" name or a "constant" tensor in its meta.
    """

    graph: fx.Graph
    float_positions: list[int]
    int_positions: list[int]
    edits: list[trees.Outline]
    result: trees.Outline
    result_numbers: list[str]
    """The expressions for the numbers in ``edits`` and ``result``."""
    state_outputs: int
    """How many of the graph's outputs, from the first, go into the caller's containers."""
    symbols: private.Symbols
    float_guards: list[str]


class _GraphRecorder:
    """Runs the call under export, and keeps what a graph has no place for."""

    def __init__(self, model: nn.Module, walk: ModelWalk, request: TraceRequest) -> None:
        self._model = model
        self._walk = walk
        self._request = request
        numbers = request.numbers
        dynamic = sorted(p for p in request.dynamic if p >= request.signature.count_sizes())
        self.float_positions = [p for p in dynamic if type(numbers[p]) is float]
        self.int_positions = [p for p in dynamic if type(numbers[p]) is int]
        self.float_guards: list[str] = []
        self.reassignments: list[Assignment] = []

    def run(
        self, weights: list[Tensor], inputs: list[Tensor], packed: list[Tensor], ints: list[int]
    ) -> list[Tensor]:
        request, signature = self._request, self._request.signature
        numbers = self._symbolic_numbers(inputs, packed, ints)
        first_model_float = len(numbers) - len(request.model_floats)
        values: dict[str, Any] = dict(zip(self._walk.weights, weights, strict=True))
        values.update(zip(request.model_floats, numbers[first_model_float:], strict=True))
        model = ModelCopy(self._model, self._walk, values)
        arguments = trees.Leaves(inputs, numbers[signature.count_sizes() :])
        args, kwargs = arguments.build(signature.outline)
        outcome = trees.ResultSplitter(arguments)
        method = getattr(model.modules[signature.path], signature.method)
        result = self._call(method, args, kwargs)
        self.edits = outcome.edits()
        self.state_outputs = len(outcome.tensors) - len(inputs)
        self.result = outcome.split(result)
        self.result_numbers = outcome.numbers
        self.assignments = model.assignments()
        self.weight_places = {id(weight): place for place, weight in enumerate(weights)}
        kept = [tensor for assignment in self.assignments for tensor in assignment.new]
        if any(assignment.is_first for assignment in self.assignments):
            arguments = trees.Leaves(inputs, numbers[signature.count_sizes() :])
            self._call_again(
                model, partial(self._call, method, *arguments.build(signature.outline))
            )
        kept += [tensor for each in self.reassignments for tensor in (*each.old, *each.new)]
        return outcome.tensors[len(inputs) :] + kept

    def _call(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with floats.FloatsToTensors() if self.float_positions else nullcontext():
            return method(*args, **kwargs)

    def _call_again(self, model: ModelCopy, call: Callable[[], Any]) -> None:
        """Only a second call shows whether a first value fills a cache or starts a state."""

        def versions() -> list[list[int]]:
            return [list(map(private.version, each.new)) for each in self.assignments]

        before = versions()
        model.settle()
        with suppress(Exception):  # a check of the cache's values, which no graph needs
            call()
        self.reassignments = model.assignments()
        for assignment, old, new in zip(self.assignments, before, versions(), strict=True):
            if old != new:
                raise Uncapturable(f"each call changes {assignment.name!r}")

    def _symbolic_numbers(
        self, inputs: list[Tensor], packed: list[Tensor], ints: list[int]
    ) -> list[Any]:
        numbers: list[Any] = [size for tensor in inputs for size in tensor.shape]
        numbers += self._request.numbers[len(numbers) :]
        for position, symbol in zip(self.int_positions, ints, strict=True):
            numbers[position] = symbol
        self.symbols = private.Symbols(numbers, expressions.variable)
        for first, *others in self._request.equal:
            for other in others:
                private.assume(numbers[first] == numbers[other])
        for index, position in enumerate(self.float_positions):
            name = expressions.variable(position)
            value = numbers[position]
            numbers[position] = FloatInput(value, packed[0][index], name, self.float_guards)
        return numbers


class _Traced(nn.Module):
    def __init__(self, recorder: _GraphRecorder) -> None:
        super().__init__()
        # Export undoes assignments to a module's attributes, so the recorder stays in a closure.
        self.run = lambda *operands: recorder.run(*operands)

    def forward(self, weights: Any, inputs: Any, packed: Any, ints: Any) -> list[Tensor]:
        return self.run(weights, inputs, packed, ints)  # type: ignore[no-untyped-call]


def capture(model: nn.Module, walk: ModelWalk, request: TraceRequest) -> Captured:
    recorder = _GraphRecorder(model, walk, request)
    weights = [weight.tensor for weight in walk.weights.values()]
    try:
        program = _export(recorder, weights, request)
    except Uncapturable:
        raise
    except Exception as error:
        raise Uncapturable(_explain(error)) from error
    graph = program.graph
    given = _label_placeholders(program, list(walk.weights), weights)
    _refuse_writes(program, given)
    if graph.find_nodes(op="get_attr"):
        raise Uncapturable("it uses a control-flow operator such as torch.cond")
    _refuse_states(graph, recorder.reassignments)
    _drop_caches(graph, given, recorder.assignments, recorder.weight_places)
    return Captured(
        graph,
        recorder.float_positions,
        recorder.int_positions,
        recorder.edits,
        recorder.result,
        [_expression(number, recorder.symbols) for number in recorder.result_numbers],
        recorder.state_outputs,
        recorder.symbols,
        recorder.float_guards,
    )


def _export(
    recorder: _GraphRecorder, weights: list[Tensor], request: TraceRequest
) -> torch.export.ExportedProgram:
    auto, blank = torch.export.Dim.AUTO, private.blank_maker()
    inputs, input_dims = [], []
    for kind, positions in request.signature.tensor_positions():
        shape = [request.numbers[position] for position in positions]
        inputs.append(blank(shape, kind.dtype, kind.device))
        input_dims.append({dim: auto for dim, p in enumerate(positions) if p in request.dynamic})
    count = len(recorder.float_positions)
    packed = [torch.empty(count, dtype=torch.float64, device="cpu")] if count else []
    ints = [request.numbers[position] for position in recorder.int_positions]
    # Export would treat the weights that are tied as one.
    blanks = [blank(weight.shape, weight.dtype, weight.device) for weight in weights]
    dims = [None] * len(blanks), input_dims, [None] * len(packed), [auto] * len(ints)
    with warnings.catch_warnings(), calls.autocasting(request.signature.autocast):
        # Filters hold for all threads, so this one must not hide the warnings of other calls.
        warnings.filterwarnings("ignore", module=r"(torch|copyreg)\b")
        program = torch.export.export(
            _Traced(recorder),
            (blanks, inputs, packed, ints),
            dynamic_shapes=dims if request.dynamic else None,
            strict=False,
        )
        if request.signature.autocast or not _is_functional(program.graph):
            program = program.run_decompositions({})
    return program


def _is_functional(graph: fx.Graph) -> bool:
    """Most transformers are functional as they stand, which saves tracing them a second time."""
    for node in graph.find_nodes(op="call_function", target=aten.detach_.default):
        node.target = aten.detach.default
    for node in graph.nodes:
        schema = private.schema(node.target)
        is_mutable = schema is not None and schema.is_mutable
        may_mutate = torch.Tag.maybe_aliasing_or_mutating in getattr(node.target, "tags", ())
        if node.op == "get_attr" or is_mutable or (may_mutate and not _is_idle_dropout(node)):
            return False
    return True


def _is_idle_dropout(node: fx.Node) -> bool:
    return node.target == aten.dropout.default and not graphs.arguments(node)["train"]


def _label_placeholders(
    program: torch.export.ExportedProgram, names: list[str], weights: list[Tensor]
) -> list[fx.Node]:
    """Returns the placeholders of the weights and inputs."""
    given = []
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            given.append(node)
            continue
        node.meta["constant"] = _constant(program.constants.get(spec.target or ""), weights)
        # A tensor that forward writes out, such as torch.tensor([1, 2]), has no other owner.
        node.meta["literal"] = all(u.target == aten.lift_fresh_copy.default for u in node.users)
    for node, name in zip(given, names, strict=False):
        node.meta["weight"] = name
    return given


def _refuse_writes(program: torch.export.ExportedProgram, given: list[fx.Node]) -> None:
    for output in program.graph_signature.output_specs:
        if output.kind != OutputKind.USER_OUTPUT:
            target = next((node for node in given if node.name == output.target), given[-1])
            name = target.meta.get("weight")
            raise Uncapturable(f"it writes into {repr(name[1:]) if name else 'an argument'}")


def _constant(value: Any, weights: list[Tensor]) -> Tensor:
    if not isinstance(value, Tensor):
        raise Uncapturable("it uses an object that a graph cannot hold")
    storages = {weight.untyped_storage() for weight in weights if is_plain(weight)}
    if (
        not is_plain(value)
        or isinstance(value, nn.Parameter)
        or value.untyped_storage() in storages
    ):
        raise Uncapturable("it reaches a weight through a closure or a global, not an attribute")
    mark(value)  # first, since that may move it to other memory
    return value.detach()  # shares later writes, but keeps the shape that was traced


def _refuse_states(graph: fx.Graph, reassignments: list[Assignment]) -> None:
    """Takes the last outputs off the graph: what a second call found in each place, and left."""
    results = list(graphs.outputs(graph))
    for assignment in reversed(reassignments):
        new = [results.pop() for _ in assignment.new]
        old = {results.pop() for _ in assignment.old}
        for node in set(new) - old:
            if old.intersection(graphs.ancestors(node, through_sizes=False)):
                raise Uncapturable(f"each call changes {assignment.name!r}")
    graph.output_node().args = (tuple(results),)


def _drop_caches(
    graph: fx.Graph, given: list[fx.Node], assignments: list[Assignment], places: dict[int, int]
) -> None:
    """A model may keep what it can compute again, but nothing that a later call depends on."""
    results = graphs.outputs(graph)
    kept = [assignment.name for assignment in assignments for _ in assignment.new]
    count = len(results) - len(kept)
    for name, node in zip(kept, results[count:], strict=True):
        sources = graphs.ancestors(node, through_sizes=False)
        if any(graphs.is_input(each) or graphs.is_random(each) for each in sources):
            raise Uncapturable(f"each call stores a result in {name!r}")
    graph.output_node().args = (tuple(results[:count]),)
    graph.eliminate_dead_code()
    for assignment in assignments:
        replaced = [places[id(tensor)] for tensor in assignment.old if id(tensor) in places]
        if any(given[place].users for place in replaced):
            raise Uncapturable(f"each call changes {assignment.name!r}")


def _expression(number: Any, symbols: private.Symbols) -> str:
    if type(number) is FloatInput:
        return floats.expression_of(number)
    text = symbols.expression(number)
    if text is None:
        raise Uncapturable("it returns a Python number that depends on tensor values")
    return text


def _explain(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    ours = (*torch.__path__, *compiler.__path__)
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    where = f" at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
    if "DataDependent" in type(error).__name__:
        return f"its control flow depends on tensor values{where}"
    return f"tracing failed{where} with {summary(error)}"
