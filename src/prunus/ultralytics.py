"""Training a pruned Ultralytics model that was loaded from a file."""

from prunus.libraries.ultralytics import keep_pruned

__all__ = ["keep_pruned"]
