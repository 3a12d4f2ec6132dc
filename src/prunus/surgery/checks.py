"""Run a model after a cut, and compare what comes out with what came out before."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.inputs import Call
from prunus.base.running import Watcher, all_finite, dry_run
from prunus.tracing.algebra.axes import frozen
from prunus.tracing.tape import Run
from prunus.tracing.variants import outputs_of

_ADVICE = "Leave the layers involved out with ignore=, or prune less."


class CheckFailed(PrunusError):
    """The cut model does not do what the model did before."""

    def __init__(self, problem: str, advice: str = _ADVICE) -> None:
        super().__init__(problem, advice)
        self.problem, self.advice = problem, advice

    def __str__(self) -> str:
        return f"The cut model {self.problem}\nNothing was changed. {self.advice}"


@dataclass(frozen=True)
class Check:
    call: Call
    training: bool
    # None where they depend on the values, and for the width of a recurrent state.
    shapes: Sequence[tuple[int | None, ...]] | None
    finite: bool

    @staticmethod
    def of(run: Run) -> Check:
        shapes = [tuple(a.size if frozen(a) else None for a in value.axes) for value in run.outputs]
        return Check(run.call, run.training, None if run.data_dependent else shapes, run.finite)

    def run(self, model: nn.Module, watcher: Watcher | None = None) -> list[Tensor]:
        mode = " in train mode" * self.training
        try:
            found = outputs(model, self.call, self.training, watcher)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise CheckFailed(f"fails{mode}: {problem}") from error
        shapes = [tuple(tensor.shape) for tensor in found]
        if self.shapes is not None and not _fit(shapes, self.shapes):
            raise CheckFailed(f"gives{mode} {shapes}, not {self.shapes}.")
        if self.finite and not all_finite(found):
            raise CheckFailed(f"gives NaN or infinite values{mode}.")
        return found


def _fit(found: Sequence[tuple[int, ...]], wanted: Sequence[tuple[int | None, ...]]) -> bool:
    if list(map(len, found)) != list(map(len, wanted)):
        return False
    sizes = zip(chain(*found), chain(*wanted), strict=True)
    return all(want in (None, size) for size, want in sizes)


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
