"""``prunus inspect``: what can be pruned, and what cannot and why."""

from __future__ import annotations

from typing import Annotated

from typer import Option

import prunus
from prunus.cli import options, output
from prunus.cli.examples import describe, make_example, with_input_advice
from prunus.cli.models import open_model
from prunus.display import export_path


def inspect(
    model: options.Model,
    inputs: options.Input = None,
    subfolder: options.Subfolder = "",
    weights: Annotated[
        bool, Option("--weights", help="Load the weights. By default only the config is read.")
    ] = False,
    random_weights: options.RandomWeights = False,
    device: options.Device = "cpu",
    dtype: options.Dtype = None,
    report_file: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Show the groups and blocks that can be pruned, and what is frozen and why."""
    report_file = report_file and export_path(report_file)
    with output.working() as progress:
        progress("Building the model", 0, 1)
        opened = open_model(
            model,
            subfolder=subfolder,
            device=device,
            dtype=dtype,
            weights="stored" if weights else "random" if random_weights else "none",
        )
        example = make_example(opened, inputs)
        progress("Building the model", 1, 1)
        progress("Analysing", 0, 1)
        with with_input_advice(opened, example):
            analysis = prunus.analyze(opened.model, example)
    if as_json:
        output.show_json({"model": model, "example": describe(example), **analysis.to_dict()})
    else:
        output.show(f"{model} ({type(opened.model).__name__}) on {describe(example)}")
        output.show(analysis)
    if report_file:
        analysis.export(report_file, title=model)
