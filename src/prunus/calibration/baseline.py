"""What the dense model gave for a batch, in little memory, to hold other outputs against."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.running import dry_run
from prunus.base.widening import Widening
from prunus.calibration.data import Batch, reporting_padding
from prunus.calibration.distances import ROWS, Logits, compared, real_rows, relative_error

LIKELIEST = 64  # classes. The others count as one, since a vocabulary is wide.


@dataclass
class Seen:
    """One call of a model."""

    output: Any = None
    masks: list[Tensor] = field(default_factory=list)


@contextmanager
def running(model: nn.Module, batch: Batch) -> Iterator[Seen]:
    """Runs the batch as the block ends, so hooks that the block adds last for just this call."""
    seen = Seen()
    with dry_run(model, Widening()), reporting_padding(model, seen.masks.extend):
        yield seen
        seen.output = batch.run(model)


def run(model: nn.Module, batch: Batch) -> Seen:
    with running(model, batch) as seen:
        return seen


class Baseline:
    def __init__(self, seen: Seen, logits: Logits) -> None:
        self.masks = seen.masks
        self.shapes: dict[object, torch.Size] = {}
        self.values: dict[object, Tensor] = {}
        self.classes: dict[object, Tensor] = {}  # the likeliest
        self.answers: dict[object, Tensor] = {}  # topk breaks ties in another way than argmax
        for key, tensor in compared(seen.output).items():
            rows = real_rows(tensor, self.masks)
            if rows.isnan().any():
                raise PrunusError(
                    "The data gives NaN outputs. Nothing was changed. "
                    "Check the data, or calibrate in a wider dtype."
                )
            self.shapes[key] = tensor.shape
            if key in logits:
                self.classes[key] = rows.topk(min(LIKELIEST, rows.shape[1])).indices.cpu()
                self.answers[key] = rows.argmax(1).cpu()
                self.values[key] = _shares(rows, self.classes[key]).cpu()
            else:
                self.values[key] = tensor.to("cpu", copy=True)

    def distance(self, output: Any) -> Tensor:
        """Kullback-Leibler for logits, otherwise the relative squared error. It has a gradient."""
        total, outputs = torch.zeros((), device="cpu"), compared(output)
        for key, want in self.values.items():
            got = outputs.get(key)
            if got is None or got.shape != self.shapes[key]:  # a detector found other boxes
                total = total + 1
            elif key in self.classes:
                shares = _shares(real_rows(got, self.masks), self.classes[key]).cpu()
                total = total + (want * (want / shares).log()).sum() / max(len(want), 1)
            else:
                total = total + relative_error(got, want, self.masks).cpu()
        return total


def _shares(rows: Tensor, classes: Tensor) -> Tensor:
    """The probability of each of these classes, and last that of all the others."""
    found = []
    for scores, chosen in zip(rows.split(ROWS), classes.to(rows.device).split(ROWS), strict=True):
        every = scores.float().softmax(1)
        others = every.scatter(1, chosen, 0).sum(1, keepdim=True)
        found.append(torch.cat([every.gather(1, chosen), others], dim=1))
    return torch.cat(found).clamp(min=1e-30)
