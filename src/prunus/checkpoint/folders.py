"""Write a folder all at once, or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from prunus.base.errors import PrunusError
from prunus.base.stream.state import current_stream
from prunus.base.writing import scratch_in


def require_free(folder: str | os.PathLike[str]) -> Path:
    """The folder's full path. It must be absent or empty, in a place that can be written."""
    path = Path(folder).expanduser().resolve()
    try:
        # Named, since it may be hidden: a killed save leaves its scratch folder.
        held = next((each.name for each in path.iterdir()), None) if path.is_dir() else "something"
        if path.exists() and held:
            raise PrunusError(
                f"{folder} already exists and holds {held}, and prunus overwrites nothing. "
                "Choose a new or empty folder."
            )
        nearest = next(place for place in (path, *path.parents) if place.exists())
    except OSError as error:
        raise PrunusError(f"Cannot use {folder}: {error.strerror}. Choose another.") from error
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise PrunusError(f"Cannot write to {nearest}. Choose another folder.")
    return path


@contextmanager
def staged(folder: str | os.PathLike[str], last: str) -> Iterator[Path]:
    """Yield a scratch folder whose files appear in ``folder`` if the body finishes.

    A new folder appears by one rename. An existing empty one may be a mount point or someone's
    working directory, so it is filled in place, and the file named ``last`` arrives last.
    """
    path = require_free(folder)
    in_place = path.exists()
    try:
        with scratch_in(_staging_place(path if in_place else path.parent)) as staging:
            yield staging
            _flush(staging)
            if not in_place:
                staging.rename(path)  # fails if something was put there meanwhile
                return
            if set(path.iterdir()) - {staging}:
                require_free(folder)
            _move_files(staging, path, last)
    except (OSError, SafetensorError) as error:
        raise PrunusError(
            f"Could not write {folder}: {error}. Nothing was saved. Check the space and access."
        ) from error


def _staging_place(near: Path) -> Path:
    """A streamed run clears its own folder when it resumes, so a killed save leaves nothing."""
    stream = current_stream()
    if stream and near.exists() and near.stat().st_dev == stream.scratch.stat().st_dev:
        return stream.scratch
    return near


def _move_files(source: Path, target: Path, last: str) -> None:
    moved = []
    try:
        for file in sorted(source.iterdir(), key=lambda file: file.name == last):
            moved.append(file.rename(target / file.name))
    except BaseException:
        for file in moved:
            file.rename(source / file.name)
        raise


def _flush(folder: Path) -> None:
    """Without this, a power cut can leave the new name on empty files."""
    mode = folder.stat().st_mode & 0o666
    for file in folder.rglob("*"):
        if file.is_file():
            file.chmod(mode)  # safetensors makes its files private
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
