"""Builds C++ from cpp/ for this processor, once for a machine, and loads it."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
import threading
import warnings
from importlib import resources
from pathlib import Path

import torch

from prunus.base.writing import write_cached
from prunus.compiler import private
from prunus.compiler.errors import summary

_SHARED_FILES = "vectors", "memory", "output", "product"


class NativeLibrary:
    """Some files of cpp/, which are joined into one source after those that all kernels share."""

    def __init__(self, name: str, files: tuple[str, ...]) -> None:
        self._name = name
        self._files = _SHARED_FILES + files
        self._lock = threading.Lock()
        self._failure: str | None = None
        self._has_warned = False
        self.is_loaded = False

    @functools.cached_property
    def source(self) -> str:
        folder = resources.files(__package__) / "cpp"
        return "\n".join((folder / f"{name}.cpp").read_text() for name in self._files)

    def key(self) -> str:
        described = self.source, _flags(), torch.__version__, _processor()
        return hashlib.sha256(repr(described).encode()).hexdigest()[:32]

    def start_building(self) -> None:
        if not self.is_loaded and self._failure is None:
            threading.Thread(target=self._try_loading, name="prunus building kernels").start()

    def available(self) -> bool:
        """Whether the kernels run here. The first call on a machine waits for their build."""
        if not self.is_loaded:
            self._try_loading()
        if self._failure is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"prunus could not build its kernels: {self._failure}", stacklevel=2)
        return self.is_loaded

    def _try_loading(self) -> None:
        with self._lock:
            if self.is_loaded or self._failure is not None or not _has_vectors():
                return
            try:
                self._load()
                self.is_loaded = True
            except (OSError, RuntimeError) as error:
                self._failure = summary(error)

    def _load(self) -> None:
        folder = private.cache_folder()
        # The name ends with the file's checksum, since loading a damaged library may crash.
        for path in folder.glob(f"{self._name}-{self.key()}-*.so"):
            if path.stem.endswith(_checksum(path)):
                ctypes.CDLL(str(path))
                return
        with tempfile.TemporaryDirectory() as scratch:
            built = self._build(Path(scratch))
            ctypes.CDLL(str(built))
            name = f"{self._name}-{self.key()}-{_checksum(built)}.so"
            write_cached(folder / name, built.read_bytes())

    def _build(self, folder: Path) -> Path:
        source, library = folder / "kernels.cpp", folder / f"{self._name}.so"
        source.write_text(self.source)
        root = Path(torch.__file__).parent
        command = [str(private.cpp_compiler()), *_flags(), f"-I{root / 'include'}", str(source)]
        command += ["-o", str(library), f"-L{root / 'lib'}", "-ltorch_cpu", "-lc10"]
        finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if finished.returncode:
            lines = finished.stderr.splitlines() or ["the compiler was stopped"]
            raise RuntimeError(next((line for line in lines if "error" in line), lines[-1]))
        return library


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _has_vectors() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _flags() -> list[str]:
    capability = torch.backends.cpu.get_cpu_capability()
    flags = ["-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fopenmp", "-w", "-march=native"]
    flags += ["-fno-math-errno", "-ffp-contract=off", "-fno-strict-aliasing"]
    flags += [f"-DCPU_CAPABILITY={capability}", f"-DCPU_CAPABILITY_{capability}"]
    if capability != "AVX512":
        flags.append("-mno-avx512f")
    return flags + shlex.split(os.environ.get("CXXFLAGS", ""))


@functools.cache
def _processor() -> str:
    """Its instruction sets and caches. A cache folder may be shared by unlike machines."""
    features = torch.cpu.get_capabilities()
    return repr(sorted(item for item in features.items() if not item[0].startswith("num_")))
