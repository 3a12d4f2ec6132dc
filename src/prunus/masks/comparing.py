"""Hold a shrunk model to what the masked one gave."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.private import storage_id
from prunus.base.running import Watcher, dry_run, written
from prunus.base.state import named_tensors
from prunus.surgery.checks import Check
from prunus.tracing.tape import Tape
from prunus.tracing.variants import outputs_of

# Relative to the largest output. A narrower layer adds in another order, so it rounds differently.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
TF32_TOLERANCE = 5e-3


class Reference:
    """The masked model's outputs, and ``steady``: the tensors that running it leaves alone."""

    def __init__(self, model: nn.Module, tape: Tape) -> None:
        self.change = 0.0
        self.steady = named_tensors(model)
        self._outputs: dict[int, list[Tensor]] = {}
        for run in (run for run in tape.runs if run.finished and not run.training):
            watcher = _Writes()
            with dry_run(model, watcher):
                self._outputs[id(run.call)] = [t.clone() for t in outputs_of(run.call(model))]
                after = named_tensors(model)
            self.steady = {
                name: tensor
                for name, tensor in self.steady.items()
                if after.get(name) is tensor and storage_id(tensor) not in watcher.storages
            }
        values = [value for node in tape.runs[0].nodes if node.macs for value in node.outputs]
        self.tolerance = max(
            (
                max(TOLERANCE.get(v.dtype, 0), TF32_TOLERANCE * (v.device.type == "cuda"))
                for v in values
            ),
            default=TOLERANCE[torch.float32],
        )

    def checks(self, checks: tuple[Check, ...], exact: bool) -> tuple[Check, ...]:
        """The same checks, which now also compare what comes out in eval mode."""
        return tuple(
            check if check.training else _Comparison(**vars(check), reference=self, exact=exact)
            for check in checks
        )

    def compare(self, call: Any, outputs: list[Tensor]) -> None:
        wanted = self._outputs[id(call)]
        changes = map(_change, outputs, wanted) if len(outputs) == len(wanted) else [math.inf]
        self.change = max([self.change, *changes])


@dataclass(frozen=True)
class _Comparison(Check):
    reference: Reference = field(kw_only=True)
    exact: bool = field(kw_only=True)

    def run(self, model: nn.Module) -> None:
        def call(model: nn.Module) -> Any:
            result = self.call(model)
            self.reference.compare(self.call, outputs_of(result))
            return result

        Check.run(replace(self, call=call), model)
        if self.exact and self.reference.change > self.reference.tolerance:
            raise PrunusError(
                f"The shrunk model's output differs from the masked model's by "
                f"{self.reference.change:.2g} of its largest value, so nothing was changed. "
                "Try in float32, or accept the difference with exact=False."
            )


class _Writes(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.storages.update(map(storage_id, written(func, args, kwargs)))
        return func(*args, **kwargs)


def _change(got: Tensor, want: Tensor) -> float:
    if got.shape != want.shape:
        return math.inf
    if torch.equal(got, want):
        return 0.0
    wide = torch.promote_types(want.dtype, torch.float32)
    got, want = (tensor.to(wide).nan_to_num(0, 0, 0) for tensor in (got, want))
    return float((got - want).abs().max() / want.abs().max().clamp(min=1e-30))
