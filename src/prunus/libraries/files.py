"""A model's files, in a folder or in a Hub repository."""

from __future__ import annotations

import errno
import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prunus.base.errors import PrunusError
from prunus.base.extras import require

MAX_JSON_BYTES = 256 * 2**20
MAX_JSON_NESTING = 64
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
VARIANTS = ("fp32", "bf16", "fp16")
DISK_ERRORS = (errno.ENOSPC, errno.EACCES, errno.EROFS, errno.EFBIG)


@dataclass(frozen=True)
class Location:
    name: str
    subfolder: str = ""
    download: bool = True
    revision: str | None = None

    @staticmethod
    def parse(text: str, subfolder: str = "") -> Location:
        """A folder, or a Hub id with an optional ``@REVISION``."""
        name, _, revision = text.partition("@")
        if revision and HUB_ID.fullmatch(name) and not Path(text).exists():
            if Path(name).exists():
                raise PrunusError(f"{name} is on this machine, and has no revisions.")
            return Location(name, subfolder, revision=revision)
        return Location(os.path.expanduser(text), subfolder)

    def __str__(self) -> str:
        name = f"{self.name}/{self.subfolder}" if self.subfolder else self.name
        return f"{name}@{self.revision}" if self.revision else name

    @property
    def is_folder(self) -> bool:
        return bool(self.name) and Path(self.name).is_dir()

    @property
    def root(self) -> Location:
        return replace(self, subfolder="")

    def child(self, subfolder: str) -> Location:
        return replace(self, subfolder=subfolder) if subfolder else self

    def file(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if there is no such file within reach."""
        if self.is_folder:
            path = Path(self.name, self.subfolder, filename)
            return path if path.is_file() else None
        if not HUB_ID.fullmatch(self.name):
            return None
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
                    revision=self.revision,
                    local_files_only=not self.download,
                )
            )
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) in DISK_ERRORS:
                raise PrunusError(f"Could not download {filename} of {self}: {error}") from error
            return None

    def has(self, *filenames: str) -> bool:
        """Whether any of the files is there."""
        return any(self.file(filename) for filename in filenames)

    def variant(self, stem: str) -> str | None:
        """Which safetensors weights to read: the usual ones (None), else those of a precision."""
        if self.has(f"{stem}.safetensors", f"{stem}.safetensors.index.json"):
            return None
        for name in VARIANTS:
            if self.has(f"{stem}.{name}.safetensors", f"{stem}.safetensors.index.{name}.json"):
                return name
        raise PrunusError(
            f"Found no {stem}.safetensors in {self}. prunus reads no pickled weights (.bin, "
            ".pth): convert them, or load them yourself in a file.py:factory. "
            "To work from the config alone, pass --random-weights."
        )


def is_file_name(name: Any) -> bool:
    """Whether a name from a file stays inside its folder."""
    return isinstance(name, str) and Path(name).name == name != ".."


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
