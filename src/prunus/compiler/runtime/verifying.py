"""Compares a program's first answer with the model's, where the program may rest on a wrong guess.

A stored program may have been made from code that differs in a way that its key does not show. And
a number that is traced as an input is not of the exact type that the model might ask for.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.comparing import HALF, difference
from prunus.base.nested import tensors_in
from prunus.base.quantized import quantized_parts
from prunus.compiler.capture import trees
from prunus.compiler.capture.calls import CallSignature
from prunus.compiler.capture.model_copy import ModelCopy
from prunus.compiler.capture.structure import ModelWalk

PRECISE_TOLERANCE = 1e-4
"""The largest distance, as a share of a result's norm, in float32 or float64 on a CPU."""
COARSE_TOLERANCE = 0.1
"""The same in half precision, with quantised weights, or on a GPU, which may use TF32."""


def copy_arguments(signature: CallSignature, given: trees.Leaves) -> tuple[trees.Leaves, Any]:
    """New containers around the same tensors, which a call may change."""
    leaves = trees.Leaves(given.tensors, given.numbers)
    return leaves, leaves.build(signature.outline)


def eager_outcome(
    model: nn.Module, walk: ModelWalk, signature: CallSignature, given: trees.Leaves, scale: float
) -> Any:
    """The result, and the arguments afterwards. Neither the model nor the caller's are touched."""
    weights = {
        path: weight.value(scale) if weight.updates else weight.tensor
        for path, weight in walk.weights.items()
    }
    module = ModelCopy(model, walk, weights).modules[signature.path]
    _, (args, kwargs) = copy_arguments(signature, given)
    with torch.no_grad():
        return getattr(module, signature.method)(*args, **kwargs), (args, kwargs)


def agree(got: Any, wanted: Any, walk: ModelWalk, signature: CallSignature) -> bool:
    ours, theirs = _tensors(got), _tensors(wanted)
    if [(x.shape, x.dtype) for x in ours] != [(x.shape, x.dtype) for x in theirs]:
        return False
    involved = [*theirs, *(weight.tensor for weight in walk.weights.values())]
    is_precise = not signature.autocast and all(map(_is_precise, involved))
    tolerance = PRECISE_TOLERANCE if is_precise else COARSE_TOLERANCE
    return all(_is_close(x, y, tolerance) for x, y in zip(ours, theirs, strict=True))


def _tensors(outcome: Any) -> list[Tensor]:
    return tensors_in(outcome, lambda item: type(item) is trees.Unreadable)


def _is_precise(tensor: Tensor) -> bool:
    is_narrow = tensor.dtype in HALF
    return tensor.is_cpu and not is_narrow and quantized_parts(tensor) is None


def _is_close(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if got is wanted:
        return True
    precise = torch.complex128 if got.is_complex() else torch.float64
    return difference([got.cpu().to(precise)], [wanted.cpu().to(precise)], order=2) <= tolerance
