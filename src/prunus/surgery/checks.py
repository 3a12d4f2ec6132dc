"""Run a model after a cut, and compare what comes out with what came out before."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.inputs import Call
from prunus.base.running import Watcher, all_finite, dry_run
from prunus.tracing.tape import Run
from prunus.tracing.variants import outputs_of

_ADVICE = "Nothing was changed. Leave the layers involved out with ignore=, or prune less."


class CheckFailed(PrunusError):
    """The cut model does not do what the model did before."""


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

    def run(self, model: nn.Module, watcher: Watcher | None = None) -> list[Tensor]:
        mode = " in train mode" * self.training
        try:
            found = outputs(model, self.call, self.training, watcher)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise CheckFailed(f"The cut model fails{mode}: {problem}\n{_ADVICE}") from error
        shapes = [tuple(tensor.shape) for tensor in found]
        if self.shapes not in (None, shapes):
            raise CheckFailed(f"The cut model gives{mode} {shapes}, not {self.shapes}. {_ADVICE}")
        if self.finite and not all_finite(found):
            raise CheckFailed(f"The cut model gives NaN or infinite values{mode}. {_ADVICE}")
        return found


def observe(model: nn.Module, call: Call) -> Check:
    """A check from a plain run, for a model that was not traced."""
    try:
        found = outputs(model, call)
    except Exception as error:
        raise PrunusError(f"The model rejects the example: {error}") from error
    return Check(call, False, [tuple(tensor.shape) for tensor in found], all_finite(found))


def outputs(
    model: nn.Module, call: Call, training: bool = False, watcher: Watcher | None = None
) -> list[Tensor]:
    with dry_run(model, watcher, training):
        return outputs_of(call(model))
