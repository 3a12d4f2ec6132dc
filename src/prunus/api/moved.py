"""The modules that pickles from earlier releases name, under their names of that time."""

from __future__ import annotations

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Where the classes and functions that a pickle can name are now.
MOVED = {
    "prunus.attention": "prunus.base.attention",
    "prunus.compiler.frontends": "prunus.compiler.runtime.frontends",
    "prunus.errors": "prunus.base.errors",
    "prunus.inputs": "prunus.base.inputs",
    "prunus.stock": "prunus.libraries.stock",
    "prunus.stock.guard": "prunus.libraries.stock.guard",
}


class _OldNames(MetaPathFinder, Loader):
    """Gives an old module, when it is imported, the names of the new one."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        new = vars(importlib.import_module(MOVED[module.__name__]))
        vars(module).update({name: new[name] for name in new if not name.startswith("__")})


sys.meta_path.append(_OldNames())
