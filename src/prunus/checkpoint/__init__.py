"""Save a pruned model as safetensors and JSON, and load it without an example."""

from prunus.checkpoint.folders import require_free
from prunus.checkpoint.manifest import MANIFEST, Manifest
from prunus.checkpoint.opening import load
from prunus.checkpoint.saving import save

__all__ = ["MANIFEST", "Manifest", "load", "require_free", "save"]
