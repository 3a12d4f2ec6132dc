"""``prunus.json``: everything in a checkpoint but the values of the tensors."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prunus.base.errors import PrunusError
from prunus.libraries.base import Recipe
from prunus.libraries.files import is_file_name, read_json
from prunus.surgery import History

MANIFEST = "prunus.json"
# No library looks for this name, so none loads the weights into a model that they do not fit.
WEIGHTS = "prunus.safetensors"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Manifest:
    model_class: str
    """For messages only. Nothing is ever imported by this name."""
    edits: History
    transient: list[str]
    """Saved tensors that a fresh model may lack."""
    files: list[str]
    """Tensors under the names that they have in the model."""
    library: str
    dense: Recipe | None
    """How the library builds the model that the edits apply to."""
    plain: Recipe | None
    """How it builds the pruned model directly, in which case ``plain_files`` hold most weights."""
    plain_files: list[str]
    sha256: dict[str, str] = field(default_factory=dict)
    """Of each file of tensors. ``write`` computes them. Folders from earlier releases have none."""
    quantized: dict[str, Any] = field(default_factory=dict)
    """The scheme of each quantised weight. Only a folder with some is in format version 2."""

    def write(self, folder: Path) -> None:
        version = FORMAT_VERSION if self.quantized else 1
        fields = {"format": "prunus", "format_version": version} | vars(self)
        if not self.quantized:
            del fields["quantized"]
        fields["edits"] = self.edits.to_json()
        fields["sha256"] = {name: _digest(folder / name) for name in self.files + self.plain_files}
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
        (folder / MANIFEST).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

    def require_intact(self, folder: Path) -> None:
        for name, digest in self.sha256.items():
            if not (folder / name).is_file() or _digest(folder / name) != digest:
                raise PrunusError(
                    f"{folder / name} is missing, truncated or changed since it was saved: it does "
                    f"not have the digest that {MANIFEST} states. Copy or save it again."
                )

    @staticmethod
    def read(folder: Path) -> Manifest:
        path = folder / MANIFEST
        if not path.is_file():
            problem = f"holds no {MANIFEST}" if folder.is_dir() else "is not a folder"
            raise PrunusError(f"{folder} {problem}. Pass a folder that prunus.save wrote.")
        data = read_json(path)
        version = data.get("format_version")
        if data.get("format") != "prunus" or type(version) is not int or version < 1:
            raise PrunusError(f"{path} was not written by prunus. Pass a folder that it saved.")
        if version > FORMAT_VERSION:
            raise PrunusError(
                f"{folder} is in the newer format version {version}, and this prunus reads up to "
                f"version {FORMAT_VERSION}. Install a newer prunus."
            )

        def entry(name: str, kind: Any, valid: Any = None) -> Any:
            value = data.get(name, ...)
            if not isinstance(value, kind) or (valid and not all(map(valid, value))):
                raise PrunusError(f"{path} is damaged: {name!r} is not valid. Copy it again.")
            return value

        return Manifest(
            entry("model_class", str),
            History.from_json(entry("edits", dict)),
            entry("transient", list, lambda name: isinstance(name, str)),
            entry("files", list, is_file_name),
            entry("library", str),
            entry("dense", dict | None),
            entry("plain", dict | None),
            entry("plain_files", list, is_file_name),
            entry("sha256", dict, is_file_name) if "sha256" in data else {},
            entry("quantized", dict) if version > 1 else {},
        )


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
