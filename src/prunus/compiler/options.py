"""The settings of one compiled model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from prunus.base.errors import PrunusError


@dataclass(frozen=True)
class Options:
    dynamic: bool | tuple[int, ...]
    max_graphs: int
    codegen: bool

    @classmethod
    def checked(cls, dynamic: bool | Iterable[int], max_graphs: int, codegen: bool) -> Options:
        dims = tuple(dynamic) if isinstance(dynamic, Iterable) else dynamic
        listed = isinstance(dims, tuple) and all(type(dim) is int for dim in dims)
        if not listed and not isinstance(dims, bool):
            raise PrunusError(
                f"dynamic={dynamic!r} is not understood. Pass True, or a list of input dimensions "
                "such as [0] for the batch or [0, 1] for batch and sequence."
            )
        if not isinstance(max_graphs, int) or max_graphs < 1:
            raise PrunusError(
                f"max_graphs must be a whole number of 1 or more, not {max_graphs!r}."
            )
        return cls(dims, max_graphs, codegen)

    def dynamic_dims(self, rank: int) -> list[int]:
        if isinstance(self.dynamic, bool):
            return list(range(rank)) if self.dynamic else []
        return [dim % rank for dim in self.dynamic if -rank <= dim < rank]
