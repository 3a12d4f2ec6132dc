"""Run a model after a cut, and compare what comes out with what came out before."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.inputs import Call
from prunus.base.running import all_finite, dry_run
from prunus.tracing.tape import Run
from prunus.tracing.variants import outputs_of

_ADVICE = "Nothing was changed. Leave the layers involved out with ignore=, or prune less."


@dataclass(frozen=True)
class Check:
    call: Call
    training: bool
    shapes: list[tuple[int, ...]] | None  # None where they depend on the values
    finite: bool

    @staticmethod
    def of(run: Run) -> Check:
        shapes = None if run.data_dependent else [value.shape for value in run.outputs]
        return Check(run.call, run.training, shapes, run.finite)

    def run(self, model: nn.Module) -> None:
        mode = " in train mode" * self.training
        try:
            outputs = _outputs(model, self.call, self.training)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise PrunusError(f"The cut model fails{mode}: {problem}\n{_ADVICE}") from error
        shapes = [tuple(tensor.shape) for tensor in outputs]
        if self.shapes not in (None, shapes):
            raise PrunusError(f"The cut model gives{mode} {shapes}, not {self.shapes}. {_ADVICE}")
        if self.finite and not all_finite(outputs):
            raise PrunusError(f"The cut model gives NaN or infinite values{mode}. {_ADVICE}")

    def digest(self, model: nn.Module) -> list[float] | None:
        """A few numbers that follow the outputs, or None if the model fails."""
        try:
            outputs = _outputs(model, self.call, self.training)
        except Exception:
            return None
        dense = (t for t in outputs if t.layout == torch.strided and not t.is_meta)
        return [float(tensor.abs().float().nan_to_num_(0, 0, 0).sum()) for tensor in dense]


def same_digest(before: list[float], after: list[float] | None) -> bool:
    return (
        after is not None
        and len(after) == len(before)
        and bool(np.allclose(before, after, 1e-4, 0))
    )


def observe(model: nn.Module, call: Call) -> Check:
    """A check from a plain run, for a model that was not traced."""
    try:
        outputs = _outputs(model, call, training=False)
    except Exception as error:
        raise PrunusError(f"The model rejects the example: {error}") from error
    return Check(call, False, [tuple(tensor.shape) for tensor in outputs], all_finite(outputs))


def _outputs(model: nn.Module, call: Call, training: bool) -> list[Tensor]:
    with dry_run(model, training=training):
        return outputs_of(call(model))
