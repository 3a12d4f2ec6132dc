"""Tells someone at a terminal what a slow first call is doing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Report = Callable[[str], None]


def silent(stage: str) -> None:
    pass


@contextmanager
def on_terminal(subject: str) -> Iterator[Report]:
    """Shows a spinner and the stage, and leaves no line behind. Logs get nothing."""
    # Where stderr has been replaced, something else is already drawing there.
    stream = sys.__stderr__
    if stream is None or not stream.isatty() or stream is not sys.stderr:
        yield silent
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots")
    with Live(spinner, console=Console(stderr=True), transient=True, redirect_stdout=False) as live:

        def report(stage: str) -> None:
            spinner.update(text=Text(f"prunus is compiling {subject}: {stage}"))
            live.refresh()

        yield report
