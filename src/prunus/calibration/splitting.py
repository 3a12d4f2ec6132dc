"""Part the data: some of it stays out of every fit, and gradient steps want small batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from prunus.base.inputs import Call, Inputs
from prunus.base.nested import map_tensors, tensors_in
from prunus.base.running import dry_run
from prunus.calibration.data import Batch, read_batches, spread

HELD_OUT = 1 / 8
MAX_HELD_OUT = 16  # batches
FEWEST_TO_SPARE_ONE = 4  # batches, where they cannot be split


def tensors_of(batch: Batch) -> list[Tensor]:
    raw = batch.raw
    return tensors_in((raw.args, raw.kwargs) if isinstance(raw, Inputs) else raw)


def samples_in(batch: Batch) -> int:
    """The first dimension that all its tensors share. Without one, the batch is one sample."""
    sizes = {len(tensor) for tensor in tensors_of(batch) if tensor.dim()}
    return sizes.pop() if len(sizes) == 1 else 1


@dataclass(frozen=True)
class Splitter:
    """Makes batches out of others. Only a run of the model shows whether it takes them."""

    model: nn.Module
    example: Call

    def changed(self, batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
        raw: Any = dict(batch.raw) if isinstance(batch.raw, Mapping) else batch.raw
        raw = raw.map(change) if isinstance(raw, Inputs) else map_tensors(raw, change)
        (result,) = read_batches([raw], self.example)
        return replace(result, number=batch.number)

    def piece(self, batch: Batch, start: int, stop: int) -> Batch:
        return self.changed(batch, lambda tensor: tensor[start:stop] if tensor.dim() else tensor)

    def accepts(self, batch: Batch) -> bool:
        try:
            with dry_run(self.model):
                batch.call(self.model)
        except Exception:
            return False
        return True

    def pieces(self, batches: list[Batch], size: int) -> list[Batch]:
        """Batches of at most ``size`` samples, or those given if the model needs them whole."""
        found = []
        for batch in batches:
            count = samples_in(batch)
            if count <= size:
                found.append(batch)
            else:
                found += [self.piece(batch, at, at + size) for at in range(0, count, size)]
        one_of_each_size = {samples_in(piece): piece for piece in found}
        if len(found) > len(batches) and all(map(self.accepts, one_of_each_size.values())):
            return found
        return batches

    def hold_out(
        self, batches: list[Batch], share: float, may_split: bool = True
    ) -> tuple[list[Batch], list[Batch]]:
        """The batches to fit, and those held out. Too little data leaves none of the second."""
        wanted = len(batches) * share
        if wanted < 1:
            parted = self._hold_out_samples(batches, wanted) if may_split else None
            if parted:
                return parted
            if len(batches) < FEWEST_TO_SPARE_ONE:
                return batches, []
        held = spread(batches, min(round(wanted), MAX_HELD_OUT))
        numbers = {batch.number for batch in held}
        return [batch for batch in batches if batch.number not in numbers], held

    def _hold_out_samples(
        self, batches: list[Batch], share_of_one: float
    ) -> tuple[list[Batch], list[Batch]] | None:
        (middle,) = spread(batches, 1)
        count = samples_in(middle)
        staying = count - int(count * share_of_one)
        if staying == count:
            return None
        rest, held = self.piece(middle, 0, staying), self.piece(middle, staying, count)
        if not (self.accepts(held) and self.accepts(rest)):
            return None
        return [rest if batch is middle else batch for batch in batches], [held]
