"""``prunus inspect``: what can be pruned, and what cannot and why."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Annotated

from typer import Option

import prunus
from prunus.cli import options, output
from prunus.cli.examples import describe, open_with_example, with_input_advice
from prunus.display import export_path
from prunus.libraries.meta import MetaValues


def inspect(
    model: options.Model,
    *,
    weights: Annotated[
        bool, Option("--weights", help="Load the weights. By default only the config is read.")
    ] = False,
    loading: options.ModelOptions,
    report_file: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Show the groups and blocks that can be pruned, and what is frozen and why."""
    report_file = report_file and export_path(report_file)
    values = MetaValues()
    with output.working() as progress:
        with nullcontext() if weights else values.following():
            opened, example = open_with_example(model, loading, progress, config_only=not weights)
        progress("Analysing", 0, 1)
        following = values.following() if opened.on_meta else nullcontext()
        with following, with_input_advice(opened, example):
            analysis = prunus.analyze(opened.model, example)
    if as_json:
        output.show_json({"model": model, "example": describe(example), **analysis.to_dict()})
    else:
        output.show(f"{model} ({type(opened.model).__name__}) on {describe(example)}")
        output.show(analysis)
    if report_file:
        analysis.export(report_file, title=model)
