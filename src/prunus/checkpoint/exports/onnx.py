"""ONNX by torch's exporter, checked in ONNX Runtime at other sizes than the example's too."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.comparing import difference, rounding
from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.base.inputs import Inputs
from prunus.base.quantized import is_quantized
from prunus.base.running import Watcher, borrowed
from prunus.checkpoint.exports import quantized
from prunus.checkpoint.exports.axes import DynamicAxis, Flat, free_axes
from prunus.libraries.base import explaining

OPSET = 21  # the first with weights of 4 bits
TOLERANCE = 1e-3

Shapes = dict[str, list[int | str]]


def write_onnx(model: nn.Module, example: Inputs, path: Path) -> tuple[Shapes, float, list[str]]:
    """The inputs' shapes, the largest difference from the model, and notes."""
    for package in "onnxruntime", "onnxscript":
        require(package)
    with borrowed(model, Watcher()):
        flat = Flat(model, example)
        with explaining("The model rejects the example"):
            results = flat.results(*(tensor.clone() for tensor in flat.tensors))
        allowed = 8 * rounding(list(results.values()), least=TOLERANCE / 8)
        allowed = quantized.QUANTIZED_TOLERANCE if is_quantized(model) else allowed
        axes, notes = free_axes(flat), []
        while True:
            shapes, errors = _attempt(flat, list(results), axes, path)
            wrong = [name for name, error in errors.items() if not error <= allowed]
            if "" in wrong:
                raise PrunusError(
                    f"In ONNX Runtime the outputs are {errors['']:.2g} from the model's, as a "
                    "share of their largest. Nothing was written."
                )
            fixed = [axis.name for axis in axes if axis.name in wrong or axis.name not in errors]
            notes += [f"The model takes any {name}, but its export only one." for name in fixed]
            axes = [axis for axis in axes if axis.name not in fixed]
            if not fixed:
                return shapes, max(errors.values()), notes


def _attempt(
    flat: Flat, outputs: list[str], axes: list[DynamicAxis], path: Path
) -> tuple[Shapes, dict[str, float]]:
    """The errors are by the axis that was changed, if the file lets it. "" is for none."""
    tensors = flat.tensors
    for axis in axes:  # torch takes a size of 1 for a fixed one
        tensors = axis.grown(tensors) if axis.size(tensors) == 1 else tensors
    _export(flat, _padded(flat, tensors), outputs, axes, path)
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    with explaining("ONNX Runtime cannot load the exported model"):
        session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    shapes = {each.name: each.shape for each in session.get_inputs()}
    with explaining("ONNX Runtime cannot run the exported model"):
        errors = {"": _error(session, flat, tensors)}
    for axis in axes:
        if any(axis.name in shape for shape in shapes.values()):
            trials = [_padded(flat, axis.grown(tensors))]
            trials += [_first_only(axis, tensors)] if axis.name == "batch" else []
            try:
                errors[axis.name] = max(_error(session, flat, trial) for trial in trials)
            except Exception:
                errors[axis.name] = float("inf")
    return shapes, errors


def _export(
    flat: Flat, tensors: list[Tensor], outputs: list[str], axes: list[DynamicAxis], path: Path
) -> None:
    dynamic: list[dict[int, Any]] = [{} for _ in tensors]
    for axis in axes:
        for index, dim in axis.places:
            dynamic[index][dim] = torch.export.Dim.AUTO
    problem = "torch cannot export this model to ONNX"
    with quantized.as_floats(flat) as weights, explaining(problem), _quiet():
        program: Any = torch.onnx.export(
            flat.eval(),
            tuple(tensor.clone() for tensor in tensors),
            input_names=flat.names,
            output_names=outputs,
            dynamic_shapes=(tuple(dynamic),) if axes else None,
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
        quantized.store_integers(program.model.graph, weights)
        program.optimize()
        inputs = {value.name: value.shape for value in program.model.graph.inputs}
        sizes = [(inputs[flat.names[n]][dim], axis) for axis in axes for n, dim in axis.places]
        program.rename_axes({x.value: axis.name for x, axis in sizes if not isinstance(x, int)})
    program.save(path)


def _padded(flat: Flat, tensors: list[Tensor]) -> list[Tensor]:
    """A mask of all ones lets a model skip it, and hides whether the file reads it."""
    padded = [tensor.clone() for tensor in tensors]
    for name, tensor in zip(flat.names, padded, strict=True):
        if name.endswith("attention_mask") and tensor.dim() == 2 and tensor.shape[1] > 1:
            tensor[-1, -1] = 0
    return padded


def _first_only(batch: DynamicAxis, tensors: list[Tensor]) -> list[Tensor]:
    return [x[:1] if (n, 0) in batch.places else x for n, x in enumerate(tensors)]


def _error(session: Any, flat: Flat, tensors: list[Tensor]) -> float:
    want = [tensor.cpu() for tensor in flat(*(tensor.clone() for tensor in tensors))]
    given = dict(zip(flat.names, tensors, strict=True))
    feeds = {each.name: given[each.name].detach().cpu().numpy() for each in session.get_inputs()}
    return difference([torch.tensor(array) for array in session.run(None, feeds)], want)


@contextmanager
def _quiet() -> Iterator[None]:
    """What the exporter warns of is checked afterwards, by running its file."""
    logger = logging.getLogger("torch.onnx")
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(before)
