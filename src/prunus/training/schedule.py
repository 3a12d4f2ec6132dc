"""How far the pruning has come after each step."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

DEFAULT_EVENTS = 10

Curve = Literal["one_shot", "linear", "cubic"]
CURVES: dict[str, Callable[[float], float]] = {
    "one_shot": lambda time: 1.0,
    "linear": lambda time: time,
    "cubic": lambda time: 1 - (1 - time) ** 3,  # Zhu and Gupta: most goes while much is redundant
}


@dataclass(frozen=True)
class Schedule:
    """Events come ``every`` steps after ``start``, and the last one is at ``end``."""

    curve: str
    start: int
    end: int
    every: int

    @staticmethod
    def of(curve: str, start: int, end: int | None, every: int | None) -> Schedule:
        if curve == "one_shot" or end is None:
            return Schedule(curve, max(start, 1) - 1, max(start, 1), 1)
        return Schedule(curve, start, end, every or math.ceil((end - start) / DEFAULT_EVENTS))

    def progress(self, step: int) -> float:
        """The share of the target that is due once ``step`` steps are done."""
        if step >= self.end:
            return 1.0
        passed = (step - self.start) // self.every * self.every
        return CURVES[self.curve](passed / (self.end - self.start)) if passed > 0 else 0.0
