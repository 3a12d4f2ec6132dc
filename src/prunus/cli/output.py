"""Results go to standard output. Progress, warnings and errors go to standard error."""

from __future__ import annotations

import io
import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

OnProgress = Callable[[str, int, int], None]


def show(result: Any) -> None:
    """Print a string as it is, or anything that Rich renders."""
    Console(markup=False, emoji=False, highlight=False).print(
        result, soft_wrap=isinstance(result, str)
    )


def show_json(data: Any) -> None:
    print(json.dumps(data, indent=2))


def note(message: str) -> None:
    _tell("Note", "cyan", message)


def error(message: str) -> None:
    _tell("Error", "bold red", message)


def _tell(label: str, style: str, message: str) -> None:
    Console(stderr=True).print(Text.assemble((f"{label}: ", style), message), soft_wrap=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


_NOTES = _Notes()


@contextmanager
def tidy() -> Iterator[None]:
    """Show warnings as one line, and keep the libraries' own chatter out of the way."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("DATASETS_VERBOSITY", "critical")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
    logger = logging.getLogger("prunus")
    logger.setLevel(logging.INFO)
    logger.addHandler(_NOTES)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.showwarning = lambda message, *_, **__: _tell("Warning", "yellow", str(message))
        yield


@contextmanager
def working(logs: bool = False) -> Iterator[OnProgress]:
    """Yield a callable that draws one bar per stage. Meanwhile, ``print`` cannot spoil a result.

    With ``logs``, a long run that has no terminal writes a line for each step instead.
    """
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    tasks: dict[str, Any] = {}

    def advance(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage)
        bars.update(tasks[stage], completed=done, total=total)
        if logs and not console.is_terminal:
            print(f"{time.strftime('%X')} {stage}: {done} of {total}", file=sys.stderr)

    with redirect_stdout(sys.stderr), bars:
        yield advance
