"""``--stream``."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

import prunus
from prunus.cli.options import ModelOptions

Stream = Annotated[
    bool,
    Option(
        "--stream",
        help="Hold one layer in memory at a time, and the rest in a folder beside --out. "
        "The same command resumes a run that was stopped.",
    ),
]


@contextmanager
def streamed(stream: bool, out: Path, loading: ModelOptions) -> Iterator[ModelOptions]:
    """Yields how to load the model. A streamed one stays on the host, whatever the device."""
    if not stream:
        yield loading
        return
    out = out.expanduser().resolve()
    with prunus.streaming(out.with_name(f"{out.name}.stream"), loading.device):
        yield replace(loading, device="cpu")
