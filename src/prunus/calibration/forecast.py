"""What a streamed run will take, worked out before its first pass."""

from __future__ import annotations

import logging
import math
import shutil
from dataclasses import dataclass

import psutil
import torch

from prunus.base.errors import PrunusError
from prunus.base.inputs import Call
from prunus.base.nested import tensors_in
from prunus.base.stream.paging import RESIDENT_BYTES, in_memory
from prunus.base.stream.state import Stream
from prunus.base.timing import clock_on, time_once
from prunus.calibration.data import Batch
from prunus.calibration.layers import find_layers
from prunus.calibration.memory import SOLVER_BYTES, widest_solvable
from prunus.coupling.findings import Findings
from prunus.tracing.tape import Value

# New values, their record in the journal, and their slices.
COPIES_ON_DISK = 2
COPIES_OF_LARGEST = 2  # the weight that is being cut, and the result
# A ratio at the default effort: the refit, both models side by side, and the checks.
FORWARD_PASSES, SOLVER_CUBES = 4, 3
PROBE = 1024  # the width of the product that is timed

logger = logging.getLogger("prunus")


@dataclass(frozen=True)
class Forecast:
    memory: float  # bytes, beside what the process holds already
    disk: float
    products: float  # multiply-adds

    @staticmethod
    def of(findings: Findings, examples: float, max_memory: int) -> Forecast:
        """For data of this many times the example's size."""
        weights = [_bytes(value) for value in findings.tape.weights.values()]
        layers = list(find_layers(findings).values()) if examples else []
        widest = widest_solvable(max_memory)
        solver = max((SOLVER_BYTES * min(each.width, widest) ** 2 for each in layers), default=0)
        memory = RESIDENT_BYTES + solver + COPIES_OF_LARGEST * max(weights, default=0)
        # Two models, each paused with a few tensors as large as a layer's input.
        paused = 8 * examples * max((4 * each.rows * each.width for each in layers), default=0)
        forward = float(findings.structure.macs(findings.atoms.sizes)) * max(examples, 1)
        # About a third of the layers consume what is cut, and those are the wide ones.
        widths = sorted(layers, key=lambda each: each.width)[-len(layers) // 3 :]
        fits = sum(w.width**2 * (examples * w.rows + SOLVER_CUBES * w.width) for w in widths)
        disk = COPIES_ON_DISK * sum(weights) + paused
        return Forecast(memory, disk, FORWARD_PASSES * forward + fits)


def announce(
    stream: Stream, findings: Findings, example: Call, batches: list[Batch] | None, max_memory: int
) -> None:
    """Log the forecast, and refuse a run that has no room."""
    size = sum(tensor.numel() for tensor in tensors_in(example))
    examples = sum(batch.elements / size if size else 1 for batch in batches or ())
    needs = Forecast.of(findings, examples, max_memory)
    done = [file.stat().st_size for file in stream.steps.iterdir()]
    free = shutil.disk_usage(stream.folder).free + sum(done)
    if needs.disk > free:
        raise PrunusError(
            f"Streaming needs about {_gb(needs.disk)} in {stream.folder}, where {_gb(free)} are "
            "free. Make room, choose a folder on another disk, or use less data."
        )
    if needs.memory > (available := psutil.virtual_memory().available):
        raise PrunusError(
            f"Streaming needs about {_gb(needs.memory)} of memory, and {_gb(available)} are free. "
            "Lower max_memory, which solves the widest layers in blocks."
        )
    minutes = math.ceil(needs.products / _products_per_second(stream.device) / 60)
    logger.info(
        f"Streaming takes about {_gb(needs.memory)} more memory, up to {_gb(needs.disk)} in "
        f"{stream.folder}, and at least {minutes} min."
        + f" {len(done)} finished steps are there, and need not run again."
        * bool(done)
    )


def _products_per_second(device: torch.device) -> float:
    with in_memory():
        x, clock = torch.ones(PROBE, PROBE, device=device), clock_on([device])
        return PROBE**3 / min(time_once(lambda: x @ x, clock) for _ in range(3))


def _bytes(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def _gb(size: float) -> str:
    return f"{size / 1e9:.2f} GB"
