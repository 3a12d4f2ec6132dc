"""Optional dependencies, and how to install one that is missing."""

from __future__ import annotations

import importlib
import shlex
from typing import Any

import torch

from prunus.base.errors import PrunusError

# As in pyproject.toml. Messages name these packages and not ``prunus[extra]``, which an installer
# would look for on a registry.
EXTRAS = {
    "audio": ("soundfile>=0.12", "soxr>=0.4"),
    "compressed-tensors": ("compressed-tensors>=0.20",),
    "data": ("datasets>=5.2",),
    "diffusers": ("diffusers>=0.42", "accelerate>=1.15", "peft>=0.22"),
    "distill": ("accelerate>=1.15",),
    "lightning": ("lightning>=2.6",),
    "onnx": ("onnx>=1.18", "onnxruntime>=1.22", "onnxscript>=0.6"),
    "quantize": ("torchao>=0.18",),
    "sentence-transformers": ("sentence-transformers>=6.2",),
    "transformers": ("transformers>=5.25", "accelerate>=1.15", "pillow>=11"),
    "ultralytics": ("ultralytics>=8.4.160",),
    "vision": ("torchvision>=0.28", "timm>=1.0.31", "pillow>=11"),
}
EXTRA_OF = {
    "PIL": "vision",
    "accelerate": "distill",
    "compressed_tensors": "compressed-tensors",
    "datasets": "data",
    "huggingface_hub": "transformers",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
    "sentence_transformers": "sentence-transformers",
    "soundfile": "audio",
    "soxr": "audio",
    "timm": "vision",
    "torchao": "quantize",
    "torchvision": "vision",
}
"""By top-level module, where that is not the extra's own name."""


def require(module: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise _missing(module.partition(".")[0], error.name) from error


def _missing(package: str, absent: str | None) -> PrunusError:
    extra = EXTRA_OF.get(package, package)
    packages = list(EXTRAS[extra])
    if extra in ("vision", "ultralytics"):  # the newest torchvision would bring another torch
        packages.append(f"torch=={torch.__version__.partition('+')[0]}")
    return PrunusError(
        f"This needs {absent or package}, which is not installed. It comes with the {extra!r} "
        f"extra. Run: pip install {shlex.join(packages)}"
    )
