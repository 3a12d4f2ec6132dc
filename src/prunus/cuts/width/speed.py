"""Find the counts that make a model as much faster as was asked, by timing cut copies of it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from prunus.base import timing
from prunus.base.copies import shared_copy
from prunus.base.errors import PrunusError
from prunus.base.stream.state import current_stream
from prunus.calibration.data import Progress
from prunus.coupling.counts import Array
from prunus.coupling.findings import Findings
from prunus.coupling.structure import Counts
from prunus.cuts.analysis import Analysis
from prunus.cuts.plan.plan import Plan, Report, Speedup
from prunus.cuts.width.allocation import allocate, damages
from prunus.cuts.width.budgets import ADVICE, Choices
from prunus.cuts.width.ladders import Cost, height
from prunus.cuts.width.latency import clock_for, measure_latency

RUNGS = 32
TRIALS, NEAR, TOLERANCE = 7, 0.03, 0.1
ROUNDS, SECONDS = 7, 1.0


def measure_speedup(dense: nn.Module, pruned: nn.Module, findings: Findings) -> Speedup:
    """Runs both models for real, so they should be copies."""
    if current_stream():
        raise PrunusError("A model that is streamed cannot be timed. Use keep_macs.")
    call, clock = findings.tape.runs[0].call, clock_for(findings)
    calls = {"dense": lambda: call(dense), "pruned": lambda: call(pruned)}
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        times = timing.compare(calls, rounds=ROUNDS, seconds=SECONDS, warmup=1, clock=clock)
    before, after = times.values()
    relative = math.hypot(before.spread / before.median, after.spread / after.median)
    return Speedup(1 / after.ratio, relative / after.ratio, before.median, after.median)


def checked(report: Report, speed: Speedup, wanted: float) -> Report:
    note = (
        f"Measured speed-up on the example: {speed.factor:.2f} with a spread of {speed.spread:.2f} "
        f"({1000 * speed.seconds_before:.3g} ms to {1000 * speed.seconds_after:.3g} ms)."
    )
    if abs(speed.factor / wanted - 1) > TOLERANCE:
        note += (
            f" That is more than {TOLERANCE:.0%} from the {wanted:g} asked for: the machine's load "
            "varies, or the widths allow nothing nearer."
        )
    return replace(report, speedup=speed).noting(note)


class SpeedSearch:
    def __init__(
        self, served: nn.Module, analysis: Analysis, choices: Choices, progress: Progress
    ) -> None:
        if not analysis.findings.proven:
            raise PrunusError("A model on the meta device cannot be timed. Use keep_macs.")
        self.choices, self.progress = replace(choices, rungs=RUNGS), progress
        self.dense, self.findings = shared_copy(served), analysis.findings
        self.narrowest = [height(ladder) - 1 for ladder in self.choices.ladders]
        self.best = self._try(self.choices.counts(self.narrowest)) if self.narrowest else 1.0

    def require_reachable(self, wanted: float) -> None:
        if self.best < wanted * (1 - TOLERANCE) or not self.narrowest:
            raise PrunusError(
                f"speedup={wanted:g} cannot be reached on this device and example. With every "
                f"selected group at its narrowest, the speed-up is {self.best:.2f}. {ADVICE}"
            )

    def counts(self, wanted: float, scores: Mapping[str, Tensor]) -> dict[int, int]:
        choices, tried = self.choices, {tuple(self.narrowest): self.best}
        damage = damages(choices.structure, choices.ladders, scores)

        def nearest() -> tuple[int, ...]:
            return min(tried, key=lambda rungs: abs(tried[rungs] - wanted))

        latency = measure_latency(self.findings, choices.ladders, self.progress)
        self._search(wanted, latency, damage, tried)
        # A few disturbed timings of single layers can hide every width that would do.
        if abs(tried[nearest()] / wanted - 1) > TOLERANCE:
            self._search(wanted, choices.cost(choices.structure.macs), damage, tried)
        return choices.counts(nearest())

    def _search(
        self, wanted: float, cost: Cost, damage: list[Array], tried: dict[tuple[int, ...], float]
    ) -> None:
        """Each trial corrects the cost, between the nearest trials on either side."""
        slow, fast = (cost([0] * len(damage)), 1.0), (cost(self.narrowest), 1 / self.best)
        for trial in range(TRIALS if self.best > wanted else 0):
            self.progress("Timing candidates", trial, TRIALS)
            budget = fast[0] + (slow[0] - fast[0]) * (1 / wanted - fast[1]) / (slow[1] - fast[1])
            rungs = tuple(allocate(cost, damage, budget))
            measured = tried[rungs] = tried.get(rungs) or self._try(self.choices.counts(rungs))
            if abs(measured / wanted - 1) <= NEAR:
                break
            point = (budget, 1 / measured)
            slow, fast = (point, fast) if measured < wanted else (slow, point)
        self.progress("Timing candidates", TRIALS, TRIALS)

    def _try(self, counts: Counts) -> float:
        structure, model = self.choices.structure, shared_copy(self.dense)
        keep = {
            group.name: [
                u for u in range(group.size) if u % group.section_size < counts[group.atom]
            ]
            for group in structure.groups
        }
        with warnings.catch_warnings(action="ignore"):  # the real cut gives them
            Plan.of_units(keep, structure).apply(model)
        return measure_speedup(self.dense, model, self.findings).factor
