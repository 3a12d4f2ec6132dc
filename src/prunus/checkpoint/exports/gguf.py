"""GGUF by llama.cpp's own converter, from a plain checkpoint."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.quantized import is_quantized
from prunus.base.state import named_tensors
from prunus.base.writing import scratch_in
from prunus.checkpoint.saving import save
from prunus.cuts.uniform.runtimes import RUNTIMES, require_heads, require_plain, runtime_for
from prunus.libraries.registry import configured_parts
from prunus.surgery import history

SCRIPT = "convert_hf_to_gguf.py"
RUNTIME = "llama.cpp"


def find_converter(given: str | os.PathLike[str] | None) -> Path:
    path = Path(given or shutil.which(SCRIPT) or SCRIPT).expanduser()
    path = path / SCRIPT if path.is_dir() else path
    if not path.is_file() or not (given or path.is_absolute()):
        raise PrunusError(
            f"GGUF is written by {SCRIPT} of llama.cpp, which was not found. Get llama.cpp's "
            "source, and pass its folder as the converter."
        )
    return path.resolve()


def write_gguf(holder: Any, network: nn.Module, path: Path, converter: Path) -> list[str]:
    """Returns notes."""
    if is_quantized(network):
        raise PrunusError("Export the floating-point model, and run llama-quantize on the file.")
    runtime_for(RUNTIME, network, None)
    (model,) = configured_parts(network).values()
    require_plain(model, RUNTIME)
    require_heads(model, RUNTIME)
    notes = _check_widths(model)
    with scratch_in(path.parent) as scratch:
        folder = scratch / path.stem  # the converter names the model after it
        save(holder, folder)
        if not (folder / "tokenizer_config.json").is_file():
            raise PrunusError("GGUF holds the tokenizer too, and this model came without one.")
        command = [sys.executable, str(converter), str(folder), "--outfile", str(path)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode or not path.is_file():
        last = "\n".join(done.stderr.strip().splitlines()[-5:])
        raise PrunusError(f"{SCRIPT} failed, and nothing was written. Its last words:\n{last}")
    return notes


def _check_widths(model: Any) -> list[str]:
    """The converter writes files that llama.cpp then cannot quantise."""
    runtime, edits = RUNTIMES[RUNTIME], history(model)
    assert runtime is not None
    tensors = named_tensors(model)
    for edit in edits.slices:
        is_row = edit.tensor in tensors and 0 < edit.dim == tensors[edit.tensor].dim() - 1
        if is_row and len(edit.keep) % runtime.inputs:
            return [
                f"{edit.tensor} has rows of {len(edit.keep)}, no multiple of {runtime.inputs}, so "
                f"llama-quantize stops at it or leaves it in 16 bits. Prune for {RUNTIME}."
            ]
    return []
