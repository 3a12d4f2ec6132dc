"""Makes a program for a call: trace it, rewrite the graph, choose kernels, generate code."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import fx, nn

from prunus.base.out_of_memory import lack_of_memory
from prunus.base.quantized import quantized_parts
from prunus.compiler import expressions, graphs, private
from prunus.compiler.capture import calls
from prunus.compiler.capture.calls import TraceRequest
from prunus.compiler.capture.structure import ModelWalk
from prunus.compiler.capture.tracing import Captured, capture
from prunus.compiler.errors import Uncapturable, summary
from prunus.compiler.kernels import native
from prunus.compiler.kernels.backends import Kernel
from prunus.compiler.kernels.libraries import NativeLibrary
from prunus.compiler.options import Options
from prunus.compiler.passes import costs, lowering, prepare, quantized, rewrite, unpacking
from prunus.compiler.passes.prepare import Derivation
from prunus.compiler.progress import Report
from prunus.compiler.runtime import cuda
from prunus.compiler.runtime.program import GeneratedCode, Program, ProgramSpec
from prunus.compiler.steps import Listing

GPU = "cuda"

# Export and Inductor keep their state in globals.
_COMPILING = threading.RLock()


@contextmanager
def plain_tensors() -> Iterator[None]:
    """What outlives a call must not be an inference tensor, which later calls could not write."""
    with torch.inference_mode(False), torch.no_grad(), calls.without_autocast():
        yield


@dataclass(frozen=True)
class ProgramBuilder:
    """Reads the model and changes nothing of an engine's, so it can work on another thread."""

    model: nn.Module
    walk: ModelWalk
    options: Options
    kernels: dict[object, Kernel]
    """Each layer's kernel for all input sizes, so that its weight is packed only once."""

    def build(self, requests: list[TraceRequest], report: Report) -> Program:
        """The program for the first of these requests that can be met."""
        with _COMPILING, plain_tensors():
            for request in requests:
                try:
                    return self._build(request, report)
                except Uncapturable as refusal:
                    reason = str(refusal)
                    cause: Exception = refusal
                except Exception as error:
                    reason = f"compiling failed with {summary(error)}"
                    cause = error
                if lack_of_memory(cause):
                    break  # a less general graph would need as much
        raise Uncapturable(reason, requests[0].signature) from cause

    def _build(self, request: TraceRequest, report: Report) -> Program:
        signature = request.signature
        devices = {kind.device.type for kind, _ in signature.tensor_positions()}
        on_gpu = GPU in devices
        builds_cpp = devices == {"cpu"} and _can_build_cpp()
        libraries = self._libraries() if builds_cpp else []
        for library in libraries:
            library.start_building()
        report("tracing")
        captured = capture(self.model, self.walk, request)
        report("building kernels, once for this machine")
        use_native = bool(libraries) and all(library.available() for library in libraries)

        report("choosing kernels")
        graph = captured.graph
        is_recordable = cuda.can_record(graph)
        rewrite.simplify(graph, captured.state_outputs)
        quantized.mark_layers(graph, self.walk.weights)
        is_random = any(map(graphs.is_random, graph.nodes))
        layer_seconds = costs.layer_seconds(graph)
        if on_gpu and self.options.codegen:
            unpacking.lower(graph, self.walk.weights)
        else:
            quantized.lower(graph, use_native=use_native)
        quantized.round_inputs(graph)
        if on_gpu:
            rewrite.join_linears(graph)  # on a CPU, one wide product is no faster than its parts
        lowering.lower(graph, self.kernels, use_native=use_native)
        quantized.pass_integers(graph)
        gains = on_gpu or (builds_cpp and costs.is_worth_fusing(graph, layer_seconds))
        generates = self.options.codegen and gains
        if generates and not on_gpu:
            rewrite.keep_index_checks(graph)
        run_graph, derivations = prepare.split(graph, captured.symbols)
        lowering.join_steps(run_graph)

        code, function = None, None
        if generates:
            report("generating code")
            code, function = self._generate(run_graph, derivations, captured.symbols)
        blueprint = ProgramSpec(
            _guards(request, captured),
            captured.float_positions,
            Listing.of(run_graph),
            derivations,
            code,
            captured.edits,
            captured.result,
            captured.result_numbers,
            takes_numbers=bool(captured.float_positions or captured.int_positions),
            is_native=use_native,
            is_recordable=is_recordable,
            is_random=is_random,
            has_globals=any(map(graphs.is_global, graph.find_nodes(op="placeholder"))),
        )
        return Program(signature, blueprint, function, cuda_graphs=self.options.cuda_graphs)

    def _libraries(self) -> list[NativeLibrary]:
        """The kernels that the model is sure to need, which can be built while it is traced."""
        libraries = [native.CORE]
        if any(issubclass(kind, nn.Conv2d) for kind, _ in self.walk.kinds):
            libraries.append(native.IMAGES)
        if any(quantized_parts(weight.tensor) for weight in self.walk.weights.values()):
            libraries.append(native.QUANTIZED)
        return libraries

    def _generate(
        self, graph: fx.Graph, derivations: list[Derivation], symbols: private.Symbols
    ) -> tuple[GeneratedCode | None, private.Run | None]:
        placeholders = graph.find_nodes(op="placeholder")
        if any("size" in node.meta for node in placeholders):
            return None, None  # an int among the inputs, which is rare
        inputs = [graphs.value(node) for node in placeholders if "val" in node.meta]
        sizes = [size for fake in inputs for size in fake.shape if isinstance(size, torch.SymInt)]
        weights = (derivation.evaluate(self.walk.weights) for derivation in derivations)
        examples = inputs + [private.fake_like(weight, inputs[0]) for weight in weights]
        try:
            function, source = private.inductor(graph, sizes, examples)
        except Exception as error:
            if lack_of_memory(error):
                raise
            warnings.warn(
                "prunus runs the rewritten graph uncompiled, because Inductor failed with "
                + summary(error),
                stacklevel=2,
            )
            return None, None
        return GeneratedCode([str(symbols.expression(size)) for size in sizes], source), function


def _guards(request: TraceRequest, captured: Captured) -> list[str]:
    """Ask last: every pass, and Inductor, may have assumed something more about the sizes."""
    inputs = captured.symbols.positions | set(captured.float_positions)
    fixed = [
        f"{expressions.variable(position)} == {number!r}"
        for position, number in enumerate(request.numbers)
        if position not in inputs
    ]
    return list(dict.fromkeys([*fixed, *captured.symbols.guards(), *captured.float_guards]))


def _can_build_cpp() -> bool:
    if not native.is_x86():
        return False
    if not private.has_cpp_compiler():
        _note_missing_compiler()
        return False
    return True


@functools.cache
def _note_missing_compiler() -> None:
    warnings.warn(
        "prunus found no C++ compiler, so compiled models run torch's own kernels, and gain less. "
        "Install g++, or name a compiler in the CXX environment variable.",
        stacklevel=2,
    )
