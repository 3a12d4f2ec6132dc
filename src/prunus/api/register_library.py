"""``register_library``: an adapter for another model library."""

from __future__ import annotations

from prunus.base.errors import PrunusError
from prunus.libraries.base import Library, Preprocessing
from prunus.libraries.registry import LIBRARIES

__all__ = ["Library", "Preprocessing", "register_library"]


def register_library(library: Library) -> None:
    """Teach prunus another model library, or replace what it knows of one.

    Args:
        library: An instance of a subclass of ``prunus.Library``. It is asked about each object
            whose class, or a base of that, is defined in the package ``library.name``.
    """
    if not isinstance(library, Library) or library.name == Library.name:
        raise PrunusError(
            "Pass an instance of a subclass of prunus.Library, whose name is that of the package "
            "that defines the models."
        )
    LIBRARIES[library.name] = library
