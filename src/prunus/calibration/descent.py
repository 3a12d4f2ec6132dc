"""Adam on copies of some parameters, in step on all ranks."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from prunus.base.comparing import upcast
from prunus.base.out_of_memory import note_if_out_of_memory
from prunus.base.ranks import Ranks
from prunus.calibration.gradients import NoGradient, on_all_ranks

WARM_UP = 10  # steps

T = TypeVar("T")


def trainable_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """In fp32 or better."""
    return {name: upcast(tensor).clone().requires_grad_() for name, tensor in tensors.items()}


def descend(
    tensors: Sequence[Tensor],
    lessons: list[T],
    gradients_for: Callable[[T | None], list[Tensor]],
    steps: int,
    rate: float,
    ranks: Ranks,
) -> None:
    """``rate`` is a share of each tensor's root mean square, and falls to 0.

    A rank without lessons still takes part in each step, with None for one.
    """
    groups = [{"params": [tensor], "lr": rate * _size(tensor)} for tensor in tensors]
    on_cpu_or_cuda = all(tensor.device.type in ("cpu", "cuda") for tensor in tensors)
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=on_cpu_or_cuda)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP, 1 - step / steps)
    )
    for lesson in itertools.islice(_shuffled(lessons), steps):
        for tensor, gradient in zip(tensors, gradients_for(lesson), strict=True):
            if gradient.stride() != tensor.stride():  # the fused step reads both in one order
                gradient = torch.empty_like(tensor).copy_(gradient)
            ranks.all_reduce(gradient)
            tensor.grad = gradient
        optimizer.step()
        schedule.step()


def attempt(ranks: Ranks, what: str, work: Callable[[], T]) -> T:
    """The model's own code may fail outside its usual call. That counts as having no gradient."""
    with on_all_ranks(ranks):
        try:
            return work()
        except Exception as error:
            note_if_out_of_memory(error)
            raise NoGradient(f"{what}: {error}") from error


def _size(tensor: Tensor) -> float:
    return float(tensor.detach().square().mean().sqrt())


def _shuffled(lessons: list[T]) -> Iterator[T | None]:
    generator = random.Random(0)
    while lessons:
        yield from generator.sample(lessons, len(lessons))
    yield from itertools.repeat(None)
