"""A model's files, in a folder or in a Hub repository."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prunus.base.errors import PrunusError
from prunus.base.extras import require

MAX_JSON_BYTES = 256 * 2**20
MAX_JSON_NESTING = 64


@dataclass(frozen=True)
class Location:
    name: str
    subfolder: str = ""
    download: bool = True

    def __str__(self) -> str:
        return f"{self.name}/{self.subfolder}" if self.subfolder else self.name

    @property
    def is_folder(self) -> bool:
        return bool(self.name) and Path(self.name).is_dir()

    def file(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if there is no such file within reach."""
        if self.is_folder:
            path = Path(self.name, self.subfolder, filename)
            return path if path.is_file() else None
        try:
            hub = require("huggingface_hub")
        except PrunusError as error:
            raise PrunusError(f"{self.name} is no folder, so it is a Hub id. {error}") from error
        try:
            return Path(
                hub.hf_hub_download(
                    self.name,
                    filename,
                    subfolder=self.subfolder or None,
                    local_files_only=not self.download,
                )
            )
        except (OSError, ValueError):
            return None

    def has(self, *filenames: str) -> bool:
        """Whether any of the files is there."""
        return any(self.file(filename) for filename in filenames)

    def require_weights(self, stem: str) -> None:
        if not self.has(f"{stem}.safetensors", f"{stem}.safetensors.index.json"):
            raise PrunusError(
                f"Found no {stem}.safetensors in {self}. prunus reads no pickled weights (.bin, "
                ".pth): convert them, or load them yourself in a file.py:factory. "
                "To work from the config alone, pass --random-weights."
            )


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, within the limits of size and nesting."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise PrunusError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB.")
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise PrunusError(
            f"{path} is truncated, damaged or unreadable ({error}). Copy or save it again."
        ) from error
    if not isinstance(data, dict):
        raise PrunusError(f"{path} is damaged: it must hold a JSON object. Copy or save it again.")
    level: list[Any] = [data]
    for _ in range(MAX_JSON_NESTING):
        items = (item for x in level for item in (x.values() if isinstance(x, dict) else x))
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise PrunusError(f"{path} is nested deeper than the limit of {MAX_JSON_NESTING} levels.")
    return data
