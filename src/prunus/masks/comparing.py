"""Hold a shrunk model to what the masked one gave."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.comparing import InFloat32, difference
from prunus.base.private import storage_id
from prunus.base.running import Watcher, dry_run, written
from prunus.base.state import named_tensors
from prunus.surgery.checks import Check, CheckFailed
from prunus.tracing.tape import Tape
from prunus.tracing.variants import outputs_of

# Relative to the largest output. A narrower layer adds in another order, so it rounds differently.
# Half precision is compared in float32, where only the rounding of new biases is left.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
TF32_TOLERANCE = 5e-3


class Reference:
    """The masked model's outputs, and ``steady``: the tensors that running it leaves alone."""

    def __init__(self, model: nn.Module, tape: Tape) -> None:
        self.changes: dict[int, float] = {}  # in the last run of each call
        self.steady = named_tensors(model)
        self.outputs: dict[int, list[Tensor]] = {}
        for run in tape.eval_runs:
            watcher = _Writes()
            with dry_run(model, watcher):
                self.outputs[id(run.call)] = [t.clone() for t in outputs_of(run.call(model))]
                after = named_tensors(model)
            self.steady = {
                name: tensor
                for name, tensor in self.steady.items()
                if after.get(name) is tensor and storage_id(tensor) not in watcher.storages
            }
        values = [value for node in tape.runs[0].nodes if node.macs for value in node.outputs]
        tolerances = [TOLERANCE.get(value.dtype, 0) for value in values]
        tolerances += [TF32_TOLERANCE for value in values if value.device.type == "cuda"]
        self.tolerance = max(tolerances, default=TOLERANCE[torch.float32])

    @property
    def change(self) -> float:
        return max(self.changes.values(), default=0.0)

    def checks(self, checks: tuple[Check, ...], exact: bool) -> tuple[Check, ...]:
        """The same checks, which now also compare what comes out in eval mode."""
        return tuple(
            check if check.training else _Comparison(**vars(check), reference=self, exact=exact)
            for check in checks
        )


@dataclass(frozen=True)
class _Comparison(Check):
    reference: Reference = field(kw_only=True)
    exact: bool = field(kw_only=True)

    def run(self, model: nn.Module, watcher: Watcher | None = None) -> list[Tensor]:
        found = Check.run(self, model, InFloat32())
        reference = self.reference
        change = difference(found, reference.outputs[id(self.call)])
        if self.exact and change > reference.tolerance:
            raise CheckFailed(
                f"differs from the masked one by {change:.2g} of its largest output.",
                "Accept the difference with exact=False.",
            )
        reference.changes[id(self.call)] = change
        return found


class _Writes(InFloat32):
    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.storages.update(map(storage_id, written(func, args, kwargs)))
        return super().operate(func, args, kwargs)
