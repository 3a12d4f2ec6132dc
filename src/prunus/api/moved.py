"""The modules that pickles from earlier releases name, under their names of that time."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

# Where the classes and functions that a pickle can name are now.
MOVED = {
    "attention": "base.attention",
    "compiler.frontends": "compiler.runtime.frontends",
    "errors": "base.errors",
    "inputs": "base.inputs",
    "stock.guard": "libraries.stock.guard",
}


class _Forwarder(ModuleType):
    """Imports the new module only when a pickle asks for a name."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        new = MOVED[self.__name__.removeprefix("prunus.")]
        return getattr(importlib.import_module(f"prunus.{new}"), name)


for old in MOVED:
    sys.modules[f"prunus.{old}"] = _Forwarder(f"prunus.{old}")
sys.modules["prunus.stock"] = ModuleType("prunus.stock")
