"""``file.py:function`` on the command line: the user's own code, named by the user."""

from __future__ import annotations

import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from prunus.base.errors import PrunusError


def is_factory(text: str) -> bool:
    return text.endswith(".py") or text.rpartition(":")[0].endswith(".py")


def call_factory(text: str) -> Any:
    """Import the file and call the function or class with no arguments."""
    file, _, name = (f"{text}:" if text.endswith(".py") else text).rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise PrunusError(f"There is no file {file}. Check the path.")
    try:
        module = _import(path)
        if not callable(factory := getattr(module, name, None)):
            own = (k for k, v in vars(module).items() if _defined_in(module, v))
            raise PrunusError(
                f"Write {file}:NAME, where NAME is a function or class in that file"
                f"{f', not {name!r}' if name else ''}. It defines: {', '.join(own) or 'none'}."
            )
        return factory()
    except PrunusError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        where = lines[-1] if lines else ""
        raise PrunusError(f"{text} failed{where}: {type(error).__name__}: {error}") from error


def _defined_in(module: ModuleType, value: Any) -> bool:
    return callable(value) and getattr(value, "__module__", None) == module.__name__


def _import(path: Path) -> ModuleType:
    name = path.stem
    while (loaded := sys.modules.get(name)) is not None:
        if getattr(loaded, "__file__", None) == str(path):
            return loaded
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.path.insert(0, str(path.parent))  # as for a script, so that it finds its neighbours
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
