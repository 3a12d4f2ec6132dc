"""The libraries' own ways of saving, on a model that was cut.

Where the config no longer describes the model, ``from_pretrained`` would build the missing blocks
again with random weights, or put the remaining ones into layers of another form, and only log it.
"""

from __future__ import annotations

import json
import os
import warnings
from pathlib import Path
from types import MethodType
from typing import Any

from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.holders import holders_of
from prunus.base.quantized import is_quantized
from prunus.libraries.registry import LIBRARIES, configured_parts, in_use, library_of
from prunus.libraries.stock.recipes import recipes
from prunus.surgery import History, history
from prunus.surgery.edits import KEEP_LAYERS, STUB
from prunus.surgery.stub import Stub

SENTENCES = "sentence_transformers"
PROBLEM = "This model has lost blocks that its config cannot state, so from_pretrained"
ADVICE = "Save it with prunus.save, and load it with prunus.load."
# transformers looks for the weights under the name that a config gives, and its error shows it.
NO_SUCH_FILE = "this-model-lost-blocks--use-prunus.save-and-prunus.load.safetensors"


def guard_saving(model: nn.Module) -> None:
    """After any cut, so that no library saves, rebuilds or exports the model wrongly."""
    for library in in_use():
        library.follow_cut(model)
    _guard_save_pretrained(model)
    if LIBRARIES[SENTENCES] in in_use() and configured_parts(model):
        for module in (*model.modules(), *holders_of(model)):
            if library_of(module).name == SENTENCES:
                vars(module)["save"] = _CheckedSave(module)


def _guard_save_pretrained(model: nn.Module) -> None:
    """Guard the model, its parts, and the models of which it is a part, where they need it."""
    if not _needs_guard(model):
        return
    for module in (*model.modules(), *holders_of(model)):
        can_save = hasattr(type(module), "save_pretrained")
        if can_save and "save_pretrained" not in vars(module) and _needs_guard(module):
            vars(module)["save_pretrained"] = _Guarded(module)


class _Guarded:
    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def __wrapped__(self) -> Any:  # a pipeline reads the signature to decide what to pass
        return MethodType(type(self.model).save_pretrained, self.model)

    def __call__(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        if is_quantized(self.model) and library_of(self.model).owns(self.model):
            raise PrunusError(f"save_pretrained cannot store these quantised weights. {ADVICE}")
        if _loads_right(self.model):
            return self.__wrapped__(save_directory, *args, **kwargs)
        if library_of(self.model).name != "transformers" or kwargs.get("push_to_hub"):
            raise PrunusError(f"{PROBLEM} would give a wrong model. Nothing was saved. {ADVICE}")
        # A Trainer saves its checkpoints this way, and resumes without from_pretrained.
        warnings.warn(f"{PROBLEM} will refuse the folder. {ADVICE}", stacklevel=2)
        self.__wrapped__(save_directory, *args, **kwargs)
        file = Path(save_directory, "config.json")
        if kwargs.get("is_main_process", True) and file.is_file():
            config = json.loads(file.read_bytes()) | {"transformers_weights": NO_SUCH_FILE}
            file.write_text(json.dumps(config, indent=2), encoding="utf-8")
        return None


class _CheckedSave:
    """``save`` of sentence-transformers, which its other ways of saving go through."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not all(map(_states_its_cuts, self.model)):
            raise PrunusError(
                "This model was cut to sizes that its config cannot state, so sentence-"
                "transformers could not load the folder. Nothing was saved. Use prunus.save and "
                "prunus.load, or prune with uniform=True."
            )
        return MethodType(type(self.model).save, self.model)(*args, **kwargs)


def _states_its_cuts(module: nn.Module) -> bool:
    """Only a transformers model has a config for them."""
    parts = configured_parts(module).values()
    return history(module) == History() or (bool(parts) and all(map(_loads_right, parts)))


def _loads_right(model: nn.Module) -> bool:
    library = library_of(model)
    if not library.owns(model):  # an adapter's wrapper saves only the adapter
        return True
    if any(isinstance(module, Stub) for module in model.modules()):
        return False
    with warnings.catch_warnings(action="ignore"):
        dense, plain = recipes(model, library, history(model))
    return dense is None or plain is not None


def _needs_guard(model: nn.Module) -> bool:
    return _has_lost_blocks(model) or is_quantized(model)


def _has_lost_blocks(model: nn.Module) -> bool:
    return any(edit.how in (KEEP_LAYERS, STUB) for edit in history(model).restructurings)
