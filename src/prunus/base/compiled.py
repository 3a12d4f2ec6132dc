"""All that pruning and the compiler know of each other."""

from __future__ import annotations

from torch import nn


class Compiled(nn.Module):
    """Stands for a model and shares its weights. A deep copy compiles the copied model."""

    def original(self) -> nn.Module:
        raise NotImplementedError
