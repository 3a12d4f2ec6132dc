"""Keeps finished programs on disk, so that another process traces nothing.

Each entry is one file, written under another name and then renamed, so processes need no lock. Its
lines are a checksum of the rest, its guards, and its blueprint.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from prunus.base.writing import write_cached
from prunus.compiler import expressions, private
from prunus.compiler.capture.calls import TraceRequest
from prunus.compiler.capture.structure import ModelWalk
from prunus.compiler.kernels import native
from prunus.compiler.options import Options
from prunus.compiler.runtime import encoding, fingerprints
from prunus.compiler.runtime.program import Program

MAX_ENTRIES = 512
"""Beyond these, the ones used longest ago are deleted."""


def folder() -> Path:
    return private.cache_folder() / "programs"


class ProgramCache:
    """The stored programs for one model, with its present settings, and one call signature."""

    def __init__(self, walk: ModelWalk, call: TraceRequest, options: Options) -> None:
        self._call = call
        self._options = options
        floats = {path: x for path, x in walk.floats.items() if path not in call.model_floats}
        devices = {kind.device for kind, _ in call.signature.tensor_positions()}
        gpus = [torch.cuda.get_device_name(device) for device in devices if device.type == "cuda"]
        settings = options.dynamic, options.codegen, native.is_x86(), private.has_cpp_compiler()
        model = *_without_hashes(walk.signature), *floats.items(), call.model_floats
        described = fingerprints.environment(), *sorted(gpus), *settings, call.signature, *model
        self._key = fingerprints.fingerprint(described)[:32]

    def load(self) -> Program | None:
        """A program that accepts the call. Entries that cannot be read count as absent."""
        for path in sorted(folder().glob(f"{self._key}-*.json")):
            with suppress(Exception):
                program = self._read(path)
                if program is not None:
                    return program
        return None

    def store(self, program: Program) -> None:
        """A program is stored only if another process can run it, and check it against eager."""
        blueprint = program.blueprint
        lacks_source = blueprint.generated is not None and blueprint.generated.source is None
        if blueprint.has_globals or blueprint.is_random or lacks_source:
            return
        with suppress(encoding.Unencodable):  # then the next process traces again
            body = f"{json.dumps(blueprint.guards)}\n{json.dumps(encoding.encode(blueprint))}"
            write_cached(self._path(program), f"{self._checksum(body)}\n{body}".encode("ascii"))
        with suppress(OSError):
            _drop_oldest()

    def remove(self, program: Program) -> None:
        with suppress(OSError):
            self._path(program).unlink()

    def _read(self, path: Path) -> Program | None:
        checksum, _, body = path.read_text("ascii").partition("\n")
        if checksum != self._checksum(body):
            return None
        guards, _, encoded = body.partition("\n")
        if not expressions.all_of(json.loads(guards))(self._call.numbers):
            return None
        blueprint = encoding.decode(json.loads(encoded))
        if blueprint.is_native and not native.CORE.available():
            return None
        with suppress(OSError):
            path.touch()
        return Program(self._call.signature, blueprint, cuda_graphs=self._options.cuda_graphs)

    def _checksum(self, text: str) -> str:
        return hashlib.sha256(f"{self._key}{text}".encode()).hexdigest()

    def _path(self, program: Program) -> Path:
        guards = self._checksum(str(program.blueprint.guards))[:16]
        return folder() / f"{self._key}-{guards}.json"


def _without_hashes(signature: list[Any]) -> Iterator[Any]:
    """A config may hold Python's hash of itself, which differs in each process."""
    for name, item in itertools.pairwise(["", *signature]):
        is_hash = isinstance(name, str) and name.endswith("_hash")
        if not (is_hash and isinstance(item, tuple) and item[0] is int):
            yield item


def _drop_oldest() -> None:
    paths = sorted(filter(Path.is_file, folder().iterdir()), key=os.path.getmtime)
    for path in paths[:-MAX_ENTRIES]:
        path.unlink(missing_ok=True)
