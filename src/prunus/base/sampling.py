"""Taking a few of many."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def spread(items: Sequence[T], count: int) -> list[T]:
    """From 1 to ``count`` items, evenly spaced, because data is often sorted by class or topic."""
    count = min(max(1, count), len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]
