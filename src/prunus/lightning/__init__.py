"""Pruning callbacks for ``lightning`` and ``pytorch_lightning``."""

from prunus.lightning.checkpoints import load_checkpoint, resize
from prunus.lightning.masking import ModelPruning
from prunus.lightning.structured import StructuredPruning

__all__ = ["ModelPruning", "StructuredPruning", "load_checkpoint", "resize"]
