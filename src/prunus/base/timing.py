"""Compare the speed of several callables fairly on a machine whose load varies."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch

from prunus.base.errors import PrunusError


@dataclass(frozen=True)
class Timing:
    """Seconds for one call: the median, and the distance between the quartiles."""

    median: float
    spread: float
    ratio: float
    """The median, over the rounds, of this callable's time divided by the first callable's."""


def compare(
    calls: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 10,
    seconds: float = 0.0,
    warmup: int = 2,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Timing]:
    """Time the calls in turn, for at least ``rounds`` rounds and at least ``seconds`` in all.

    Gradient mode and thread count are left as the caller set them. For single-threaded work on a
    busy machine, ``clock=time.process_time`` leaves out the time spent waiting for a core.
    """
    if not calls or rounds < 2:
        raise PrunusError("Timing needs at least one callable and at least 2 rounds.")
    names = list(calls)
    for name in names * warmup:
        calls[name]()
    samples: dict[str, list[float]] = {name: [] for name in names}
    first = samples[names[0]]
    end = clock() + seconds
    while len(first) < rounds or clock() < end:
        # Each round starts one later, so that no callable always has the same place in it.
        start = len(first) % len(names)
        for name in names[start:] + names[:start]:
            samples[name].append(time_once(calls[name], clock))
    return {name: _summarise(times, first) for name, times in samples.items()}


def clock_on(devices: Iterable[torch.device]) -> Callable[[], float]:
    """A clock that waits for these devices.

    One thread on the CPU is timed without its waits for a core, where the system counts finely.
    """
    others = {device for device in devices if device.type not in ("cpu", "meta")}
    if not others and torch.get_num_threads() == 1 and _tick(time.process_time) < 1e-4:
        return time.process_time

    def clock() -> float:
        for device in others:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    return clock


def _tick(clock: Callable[[], float]) -> float:
    """The least of a few, since a fine clock can jump too."""
    ticks = []
    for _ in range(3):
        start = clock()
        while (now := clock()) == start:
            pass
        ticks.append(now - start)
    return min(ticks)


def time_once(call: Callable[[], object], clock: Callable[[], float]) -> float:
    _synchronize()
    start = clock()
    call()
    _synchronize()
    return clock() - start


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _summarise(times: list[float], baseline: list[float]) -> Timing:
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    ratio = statistics.median(own / base for own, base in zip(times, baseline, strict=True))
    return Timing(median, high - low, ratio)
