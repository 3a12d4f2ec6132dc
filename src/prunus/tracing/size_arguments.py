"""Find the sizes that Python passed to a torch function again in its operators."""

from __future__ import annotations

import sys
from typing import Any

from prunus.base.nested import leaves
from prunus.tracing.branches import plain
from prunus.tracing.sizes import Size
from prunus.tracing.tape import Value


class SizeArguments:
    """The integers that Python passed to one torch function, to be matched to its operators'.

    By the time an operator runs its arguments are plain, so they are found again by value. One
    that is not found counts as a literal.
    """

    def __init__(self, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> None:
        named = [value for key, value in (kwargs or {}).items() if key not in ("dim", "axis")]
        self._args, self._given = args, [*args, *named]
        self._kwargs = kwargs or {}
        self._everything = [*args, *(kwargs or {}).values()]
        self._used: set[int] = set()
        self._slices: list[slice] | None = None
        self.index: Value | None = None  # in x[i], a tensor i that torch reads as an integer

    def sizes(self, values: list[int]) -> list[int]:
        lists = [item for item in self._given if isinstance(item, list | tuple)]
        for items in (*lists, self._args[-len(values) :]):
            if len(items) == len(values) and all(map(_could_be, items, values)):
                pairs = zip(items, values, strict=True)
                return self._use([item if isinstance(item, int) else n for item, n in pairs])
        return values

    def size(self, value: int, name: str, place: int) -> int:
        """What Python passed under the operator's name or place comes first, if only a literal."""
        own = (self._kwargs.get(name), *self._args[place : place + 1])
        sizes = (item for item in self._given if isinstance(item, Size))
        same = [item for item in (*own, *sizes) if isinstance(item, int) and plain(item) == value]
        return self._use(same[:1])[0] if same else value

    def bounds(self, start: int, stop: int) -> tuple[int, int]:
        """The ends of the next slice in an index expression that has these values."""
        if self._slices is None:
            self._slices = leaves(self._given, slice)
        for index, item in enumerate(self._slices):
            ends = [0 if item.start is None else item.start, item.stop]
            ends[1] = sys.maxsize if item.stop is None else item.stop
            if [plain(end) if isinstance(end, int) else None for end in ends] == [start, stop]:
                del self._slices[: index + 1]
                self._use(ends)
                return ends[0], ends[1]
        return start, stop

    def unused(self) -> list[Size]:
        ends = [(each.start, each.stop, each.step) for each in leaves(self._everything, slice)]
        return [
            size for size in leaves((self._everything, ends), Size) if id(size) not in self._used
        ]

    def _use(self, numbers: list[int]) -> list[int]:
        self._used.update(map(id, numbers))
        return numbers


def _could_be(item: Any, value: int) -> bool:
    """A size may also come as a NumPy integer or a tensor, which count as literals."""
    return plain(item) == value if isinstance(item, int) else getattr(item, "ndim", None) == 0
