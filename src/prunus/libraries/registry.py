"""The adapters, and which of them a model belongs to."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from prunus.base.state import join
from prunus.libraries.base import Configured, Library
from prunus.libraries.diffusers import Diffusers
from prunus.libraries.sentence_transformers import SentenceTransformers
from prunus.libraries.timm import Timm
from prunus.libraries.torchvision import Torchvision
from prunus.libraries.transformers import Transformers
from prunus.libraries.ultralytics import Ultralytics

BUILT_IN = Transformers(), SentenceTransformers(), Diffusers(), Timm(), Torchvision(), Ultralytics()
LIBRARIES: dict[str, Library] = {library.name: library for library in BUILT_IN}


def network_of(model: Any) -> nn.Module:
    """The module to compress in what a user holds, which is often that object itself."""
    network = library_of(model).network(model)
    return model if network is None else network


def in_use() -> list[Library]:
    """Of a library that was never imported, there are no objects."""
    return [library for name, library in LIBRARIES.items() if sys.modules.get(name)]


def configured_parts(model: nn.Module, name: str = "") -> dict[str, nn.Module]:
    """The outermost modules that are built from a config, by name. That may be the model itself."""
    if isinstance(library_of(model), Configured):
        return {name: model}
    inside = (configured_parts(child, join(name, key)) for key, child in model.named_children())
    return {name: part for parts in inside for name, part in parts.items()}


def library_of(model: Any) -> Library:
    """The library that defines the model's class or a base of it, else one that knows nothing."""
    for cls in type(model).__mro__:
        library = LIBRARIES.get(cls.__module__.partition(".")[0])
        if library and (library.network(model) is not None or library.owns(model)):
            return library
    return Library()
