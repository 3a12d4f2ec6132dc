"""Describes a model's structure and code in a way that another process would repeat."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunus import compiler
from prunus.compiler.capture.structure import MAX_DEEP_VALUES, SCALARS, ByIdentity, parts_of
from prunus.compiler.kernels import native

MAX_DEPTH = 24
"""How far references are followed from a class through its functions, globals and closures."""

_CLASS_INTERNALS = "__dict__", "__weakref__", "__doc__", "__slotnames__", "_abc_impl"


def fingerprint(value: Any) -> str:
    description = _Description()
    description.add(value, 0)
    return hashlib.sha256("\n".join(description.lines).encode(errors="replace")).hexdigest()


@functools.cache
def environment() -> str:
    """The versions and the machine that a program was made for."""
    sources = sorted(Path(compiler.__path__[0]).rglob("*.py"))
    own = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    kernels = [library.key() for library in native.LIBRARIES]
    return f"{sys.version} {torch.__version__} {own} {kernels}"


class _Description:
    """The user's code counts with all that it refers to. An installed file counts as a whole."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        self._files: set[str] = set()

    def add(self, value: Any, depth: int) -> None:
        if isinstance(value, ByIdentity):
            value = value.value
        if isinstance(value, (*SCALARS, torch.Size)):
            self.lines.append(repr(value))
        elif isinstance(value, tuple) and depth < MAX_DEPTH:
            self._add_all(("tuple", len(value), *value), depth)
        elif id(value) in self._seen:
            self.lines.append(f"as {self._seen[id(value)][0]}")
        elif depth < MAX_DEPTH:
            self._seen[id(value)] = len(self._seen), value
            self._add_new(value, depth)

    def _add_all(self, values: Any, depth: int) -> None:
        for value in values:
            self.add(value, depth + 1)

    def _add_new(self, value: Any, depth: int) -> None:
        if isinstance(value, type):
            self._add_class(value, depth)
        elif isinstance(value, types.FunctionType):
            self._add_function(value, depth)
        elif isinstance(value, types.CodeType):
            self._add_all(
                (value.co_code, value.co_names, value.co_varnames, value.co_consts), depth
            )
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self.add(value.__func__, depth)
        elif isinstance(value, property):
            self.add(value.fget, depth)
        elif isinstance(value, functools.partial):
            self._add_all((value.func, value.args, value.keywords), depth)
        elif isinstance(value, types.ModuleType | types.BuiltinFunctionType):
            self.lines.append(value.__name__)
        elif isinstance(value, set | frozenset):
            self.lines += sorted(repr(item) for item in value if isinstance(item, SCALARS))
        elif isinstance(value, np.ndarray):
            self.lines.append(hashlib.sha256(value.tobytes()).hexdigest())
        elif isinstance(value, np.generic):
            self.lines.append(repr(value))
        else:
            self._add_object(value, depth)

    def _add_object(self, value: Any, depth: int) -> None:
        self.add(type(value), depth)
        # A graph that reads a tensor outside the model is never stored.
        parts = None if isinstance(value, Tensor) else parts_of(value)
        if isinstance(value, nn.Module):
            parts = {k: v for k, v in vars(value).items() if not k.startswith("_")} | value._modules
        if parts is not None and (depth == 0 or len(parts) <= MAX_DEEP_VALUES):
            self._add_all(list(parts.items() if isinstance(parts, dict) else parts), depth)

    def _add_class(self, kind: type, depth: int) -> None:
        self.lines.append(f"{kind.__module__} {kind.__qualname__}")
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        is_installed = kind.__module__ == "builtins" or self._note_if_installed(
            file, kind.__module__
        )
        for name, member in sorted(vars(kind).items()):
            # In an installed class, what has been assigned from outside still shows.
            may_be_patched = isinstance(member, (*SCALARS, types.FunctionType))
            if name not in _CLASS_INTERNALS and (may_be_patched or not is_installed):
                self._add_all((name, member), depth)
        self._add_all(kind.__bases__, depth - 1)

    def _add_function(self, function: types.FunctionType, depth: int) -> None:
        code = function.__code__
        self.lines.append(code.co_qualname)
        enclosed = []
        for cell in function.__closure__ or ():
            try:
                enclosed.append(cell.cell_contents)
            except ValueError:  # a variable that has no value yet
                continue
        if self._note_if_installed(code.co_filename, function.__module__):
            kept = (*SCALARS, types.FunctionType)  # a decorator's settings, and what it wraps
            self._add_all([each for each in enclosed if isinstance(each, kept)], depth)
            return
        self._add_all((code, function.__defaults__, function.__kwdefaults__, *enclosed), depth)
        self._add_globals(function.__globals__, sorted(_names_in(code)), depth)

    def _add_globals(self, namespace: dict[str, Any], names: list[str], depth: int) -> None:
        for name in names:
            if name not in namespace:
                continue
            value = namespace[name]
            self._add_all((name, value), depth)
            if isinstance(value, types.ModuleType) and vars(value) is not namespace:
                file = getattr(value, "__file__", None)
                if not self._note_if_installed(file, value.__name__) and depth < MAX_DEPTH:
                    self._add_globals(vars(value), names, depth + 8)

    def _note_if_installed(self, file: str | None, module: str | None) -> bool:
        if file is None or not file.startswith(_installed_folders()):
            return False
        if file not in self._files and os.path.exists(file):
            self._files.add(file)
            package = sys.modules.get((module or "").partition(".")[0])
            status = os.stat(file)
            version = getattr(package, "__dict__", {}).get("__version__")
            self.lines.append(f"{version} {status.st_size} {status.st_mtime_ns}")
        return True


def _names_in(code: types.CodeType) -> set[str]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*map(_names_in, inner))


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    """With prunus's own, which `environment` covers, and Python's frozen modules."""
    sites = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    return *sites, sysconfig.get_path("stdlib"), compiler.__path__[0], "<frozen"
