"""The list of commands, and the entry point."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import typer

from prunus.base.errors import PrunusError
from prunus.cli import (
    bench,
    compare,
    export,
    inspect,
    options,
    output,
    prune,
    quantize,
    shrink,
    sparsify,
    trade_off,
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def prunus() -> None:
    """Make any PyTorch model smaller and faster."""


for command in (
    inspect.inspect,
    prune.prune,
    quantize.quantize,
    sparsify.sparsify,
    shrink.shrink,
    export.export,
    trade_off.trade_off,
    compare.compare,
    bench.bench,
):
    app.command()(options.flattened(command))


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. What the user can put right is printed without a traceback."""
    try:
        with output.tidy():
            app(arguments, prog_name="prunus")
    except PrunusError as error:
        output.error(str(error))
        sys.exit(1)
