"""A finished program: as data that can be stored, and ready to run."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from prunus.compiler import expressions, private
from prunus.compiler.capture import calls, trees
from prunus.compiler.capture.calls import CallSignature
from prunus.compiler.errors import summary
from prunus.compiler.passes.prepare import Derivation, WeightList
from prunus.compiler.runtime import cuda, executor
from prunus.compiler.steps import Listing


@dataclass(frozen=True)
class GeneratedCode:
    """What Inductor has made of a graph. It takes these sizes, and then the listing's tensors."""

    sizes: list[str]
    source: str | None


@dataclass(frozen=True)
class ProgramSpec:
    """The listing takes the call's tensors, a tensor of its floats, and the derived weights."""

    guards: list[str]
    """What a call's numbers must satisfy."""
    float_positions: list[int]
    listing: Listing
    derivations: list[Derivation]
    generated: GeneratedCode | None
    edits: list[trees.Outline]
    result: trees.Outline
    result_numbers: list[str]
    takes_numbers: bool
    """Whether a Python float or int is an input of the graph."""
    is_native: bool
    """Whether the listing may run in C++."""
    is_recordable: bool
    """Whether a CUDA graph can replay it."""
    is_random: bool
    has_globals: bool
    """Whether it reads a tensor that is neither the model's nor an argument."""


class Program:
    """Serves the calls of one signature whose numbers ``accepts`` allows."""

    def __init__(
        self,
        signature: CallSignature,
        blueprint: ProgramSpec,
        generated: private.Run | None = None,
        *,
        cuda_graphs: bool,
    ) -> None:
        """``generated`` is the blueprint's code, if this process has it already."""
        self.signature = signature
        self.blueprint = blueprint
        self.accepts = expressions.all_of(blueprint.guards)
        self.keys = [derivation.key for derivation in blueprint.derivations]
        self.recording: cuda.Recording | None = None
        self._should_record = cuda_graphs and blueprint.is_recordable
        self._result_numbers = expressions.values_of(blueprint.result_numbers)
        code, listing = blueprint.generated, blueprint.listing
        self._sizes = expressions.values_of(listing.sizes if code is None else code.sizes)
        self._executor: executor.Executor | None = None
        if code is not None:
            self._function = generated or private.load_inductor_code(str(code.source))
        elif blueprint.is_native and executor.can_run(listing):
            self._executor = executor.Executor(listing)
        else:
            self._function = fx.GraphModule(nn.Module(), listing.to_graph()).forward

    def __call__(self, given: trees.Leaves, numbers: Sequence[Any], weights: WeightList) -> Any:
        """The model's result. The caller's containers are changed as the model would."""
        blueprint = self.blueprint
        inputs = given.tensors
        if blueprint.float_positions:
            values = [numbers[position] for position in blueprint.float_positions]
            inputs = [*inputs, torch.tensor(values, dtype=torch.float64, device="cpu")]
        sizes = self._sizes(numbers)
        if self._executor is not None:
            outputs = self._executor(sizes, inputs, weights)
        else:
            with calls.without_autocast():
                outputs = self._run_in_python(sizes, list(map(_dense, inputs)), weights)
        tensors = [*given.tensors, *outputs]
        leaves = trees.Leaves(tensors, self._result_numbers(numbers), given.containers)
        leaves.apply(blueprint.edits)
        return leaves.build(blueprint.result)

    def _run_in_python(
        self, sizes: Sequence[Any], inputs: list[Tensor], weights: list[Tensor]
    ) -> Sequence[Tensor]:
        def run(*tensors: Tensor) -> Sequence[Tensor]:
            return self._function(*sizes, *tensors)

        if self._should_record:
            self._should_record = False
            try:
                self.recording = cuda.Recording(run, inputs, weights)
            except RuntimeError as error:
                warnings.warn(
                    f"prunus runs without a CUDA graph, as capture failed with {summary(error)}",
                    stacklevel=2,
                )
        if self.recording is not None:
            return self.recording(inputs)
        return run(*inputs, *weights)


def _dense(tensor: Tensor) -> Tensor:
    """Generated code takes the layout for granted, and on a GPU the alignment."""
    tensor = tensor.detach().contiguous()
    return tensor.clone() if tensor.is_cuda and tensor.storage_offset() else tensor
