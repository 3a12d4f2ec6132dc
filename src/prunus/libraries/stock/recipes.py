"""How a library builds the dense model and the pruned one."""

from __future__ import annotations

import warnings

from torch import nn

from prunus.libraries.base import Library, Recipe
from prunus.libraries.dense import dense_settings
from prunus.libraries.empty import Blueprint, skeleton
from prunus.surgery import History


def recipes(
    model: nn.Module, library: Library, edits: History
) -> tuple[Recipe | None, Recipe | None]:
    """The recipes of the dense and the pruned model, each only if building it proves it right."""
    try:
        if (dense := _dense_recipe(model, library, edits)) is None:
            return None, None
        with edits.replay(skeleton(library, dense)) as surgery:
            rebuilt, actual = Blueprint.of(surgery.model), Blueprint.of(model)
        if (rebuilt.classes, rebuilt.shapes) != (actual.classes, actual.shapes):
            raise ValueError("layers were added or replaced since it was built")
    except Exception as error:
        warnings.warn(
            f"{library.name} cannot rebuild this model ({error}), "
            "so prunus.load will need a freshly built one as model=.",
            stacklevel=3,
        )
        return None, None
    try:
        current = library.recipe(model)
        fits = current is not None and Blueprint.of(skeleton(library, current)) == rebuilt
    except Exception:  # a rewritten config can break the library's own rules
        return dense, None
    return dense, current if fits else None


def _dense_recipe(model: nn.Module, library: Library, edits: History) -> Recipe | None:
    if not library.owns(model):
        return None
    with dense_settings(model, edits):
        return library.recipe(model)
