"""Turns a captured graph into something to run: rewrite it, prepare its weights, compile it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence

from torch import Tensor, fx, nn

from prunus.compiler import graphs, private
from prunus.compiler.capture.tracing import Captured
from prunus.compiler.errors import summary
from prunus.compiler.kernels import native
from prunus.compiler.options import Options
from prunus.compiler.passes import lowering, prepare, rewrite
from prunus.compiler.passes.prepare import Store
from prunus.compiler.runtime import cuda


class Program:
    """Serves the calls of one form, at the sizes that ``accepts`` allows."""

    def __init__(self, captured: Captured, form: Hashable, store: Store, options: Options) -> None:
        graph = captured.graph
        self.form, self.template = form, captured.template
        self._dynamic = bool(options.dynamic)
        self._fakes = [graphs.value(node) for node in graph.nodes if graphs.is_input(node)]
        self._on_gpu = any(fake.is_cuda for fake in self._fakes)
        self._recordable = cuda.can_record(graph)
        on_cpu = all(fake.is_cpu for fake in self._fakes)
        builds_cpp = on_cpu and native.is_x86() and private.has_cpp_compiler()
        self._codegen = options.codegen and (self._on_gpu or builds_cpp)
        rewrite.simplify(graph)
        if self._on_gpu:
            rewrite.join_linears(graph)  # on a CPU, one wide product is no faster than its parts
        elif self._codegen:
            rewrite.keep_index_checks(graph)
        lowering.lower(graph, store.kernels, use_native=builds_cpp)
        self.graph, self.recipes = prepare.split(graph)
        lowering.join_steps(self.graph)
        self.keys = [recipe.key for recipe in self.recipes]

    def finish(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        """Compile, now that the derived weights exist."""
        self.run: private.Run = fx.GraphModule(nn.Module(), self.graph).forward
        if self._codegen:
            self._generate_code(weights)
        if self._recordable:
            self.run = cuda.Recording(self.run, inputs, weights)
        shapes = [tensor.shape for tensor in inputs]
        self.accepts: Callable[[Sequence[Tensor]], bool] = (
            private.shape_guard(self._fakes)
            if self._dynamic
            else lambda tensors: [tensor.shape for tensor in tensors] == shapes
        )

    def _generate_code(self, weights: Sequence[Tensor]) -> None:
        examples = self._fakes + [private.fake_like(weight, self._fakes[0]) for weight in weights]
        try:
            self.run = private.inductor(self.graph, examples)
        except Exception as error:
            warnings.warn(
                "prunus runs the rewritten graph uncompiled, because Inductor failed with "
                + summary(error),
                stacklevel=2,
            )
