"""The adapters, and which of them a model belongs to."""

from __future__ import annotations

from torch import nn

from prunus.libraries.base import Library
from prunus.libraries.diffusers import Diffusers
from prunus.libraries.timm import Timm
from prunus.libraries.torchvision import Torchvision
from prunus.libraries.transformers import Transformers

LIBRARIES: dict[str, Library] = {
    library.name: library for library in (Transformers(), Diffusers(), Timm(), Torchvision())
}


def library_of(model: nn.Module) -> Library:
    """The library that defines the model's class or a base of it, else one that knows nothing."""
    for cls in type(model).__mro__:
        library = LIBRARIES.get(cls.__module__.partition(".")[0])
        if library and library.owns(model):
            return library
    return Library()
