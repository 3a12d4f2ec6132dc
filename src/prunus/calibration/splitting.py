"""Part the data: some of it stays out of every fit, and gradient steps want small batches."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from prunus.base.inputs import Call, Inputs
from prunus.base.nested import map_tensors, tensors_in
from prunus.base.running import dry_run
from prunus.base.sampling import spread
from prunus.base.widening import Widening
from prunus.calibration.data import Batch

HELD_OUT = 1 / 8
MAX_HELD_OUT = 16  # batches
FEWEST_TO_SPARE_ONE = 4  # batches, where they cannot be split
PICTURES_PER_STEP, ELEMENTS_PER_STEP = 4, 256
COPIES = 4  # of a picture, itself included
LARGEST_SHIFT = 1 / 8  # of its side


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
        return batch.holding(raw, self.example)

    def piece(self, batch: Batch, start: int, stop: int) -> Batch:
        return self.changed(batch, lambda tensor: tensor[start:stop] if tensor.dim() else tensor)

    def accepts(self, batch: Batch) -> bool:
        try:
            with dry_run(self.model, Widening()):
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

    def for_steps(self, batches: list[Batch]) -> list[Batch]:
        """Small batches, so that a pass over the data makes many gradient steps."""
        first = next((tensor for batch in batches for tensor in tensors_of(batch)), None)
        if first is None or not first.dim():
            return batches
        if first.dim() > 3:
            return self.pieces(batches, PICTURES_PER_STEP)
        return self.pieces(batches, math.ceil(ELEMENTS_PER_STEP / max(first[0].numel(), 1)))

    def varied(self, batches: list[Batch], most: int) -> list[Batch]:
        """With mirrored and shifted copies of pictures, up to ``most`` batches in all.

        A deep layer sees few positions of each picture, and would learn those by heart.
        """
        pictures = [batch for batch in batches if any(map(_is_picture, tensors_of(batch)))]
        generator, found = random.Random(0), list(batches)
        for copy in range(1, COPIES):
            for batch in pictures[: max(most - len(found), 0)]:
                shifts = [generator.uniform(-LARGEST_SHIFT, LARGEST_SHIFT) for _ in range(2)]
                found.append(self.changed(batch, partial(_moved, shifts, copy % 2 == 1)))
        is_taken = len(found) > len(batches) and self.accepts(found[-1])
        return found if is_taken else batches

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


def _is_picture(tensor: Tensor) -> bool:
    """Grey, colour or colour with transparency, and channels first."""
    is_flat = tensor.is_floating_point() and tensor.dim() == 4
    return is_flat and tensor.shape[1] <= 4 and min(tensor.shape[2:]) >= 16


def _moved(shifts: list[float], mirror: bool, tensor: Tensor) -> Tensor:
    if not _is_picture(tensor):
        return tensor
    pixels = [round(shift * side) for shift, side in zip(shifts, tensor.shape[2:], strict=True)]
    return (tensor.flip(3) if mirror else tensor).roll(pixels, (2, 3))
