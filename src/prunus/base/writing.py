"""Write files so that a failure leaves what was there before, and nothing else."""

from __future__ import annotations

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prunus.base.errors import PrunusError


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A hidden folder for the block. Folders that were made for it go too, if they stay empty."""
    scratch = folder / f".prunus-{uuid.uuid4().hex}"
    made = [parent for parent in scratch.parents if not parent.exists()]
    try:
        scratch.mkdir(parents=True)
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):
            for parent in made:
                parent.rmdir()


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yield a path to write instead. It replaces the file if the block finishes.

    Other files that the block writes beside that path arrive beside the file, before it.
    """
    try:
        target = file.resolve()
        with scratch_in(target.parent) as scratch:
            new = scratch / target.name
            yield new
            if target.exists():
                shutil.copymode(target, new)
            for each in sorted(scratch.iterdir(), key=lambda each: each == new):
                each.replace(target.with_name(each.name))
    except OSError as error:
        raise PrunusError(f"Cannot write {file}: {error}. Choose another path.") from error


def write_cached(file: Path, content: bytes) -> None:
    """Other processes see the whole file or none. A read-only cache only makes them work too."""
    with suppress(OSError, PrunusError):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(file) as draft:
            draft.write_bytes(content)
            draft.chmod(0o600)
