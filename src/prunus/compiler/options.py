"""The settings of one compiled model."""

from __future__ import annotations

from dataclasses import dataclass

from prunus.base.errors import PrunusError


@dataclass(frozen=True)
class Options:
    """Pickles name this class. A new field needs a default, which older pickles then get."""

    dynamic: bool | tuple[int, ...] | None
    max_graphs: int
    codegen: bool
    cache: bool = True
    background: bool = False
    cuda_graphs: bool = True

    def __post_init__(self) -> None:
        dynamic = self.dynamic
        is_listed = isinstance(dynamic, tuple) and all(type(dim) is int for dim in dynamic)
        if not is_listed and not isinstance(dynamic, bool | None):
            raise PrunusError(
                f"dynamic={dynamic!r} is not understood. Pass True, False, or a list of input "
                "dimensions such as [0] for the batch or [0, 1] for batch and sequence."
            )
        if type(self.max_graphs) is not int or self.max_graphs < 1:
            raise PrunusError(
                f"max_graphs must be a whole number of 1 or more, not {self.max_graphs!r}."
            )

    def dynamic_dims(self, rank: int) -> list[int]:
        """The dimensions that are dynamic from the first call on."""
        if not isinstance(self.dynamic, tuple):
            return list(range(rank)) if self.dynamic else []
        return [dim % rank for dim in self.dynamic if -rank <= dim < rank]
