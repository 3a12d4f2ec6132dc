"""``prunus shrink``: from a masked model to a smaller one."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

import prunus
from prunus import checkpoint
from prunus.cli import options, output
from prunus.cli.examples import open_with_example, with_input_advice
from prunus.cli.results import show_saved
from prunus.display import export_path


def shrink(
    model: options.Model,
    *,
    out: options.Out,
    masks: Annotated[
        Path | None,
        Option(help="NNI masks, as .safetensors or from torch.save. Default: the model's zeros."),
    ] = None,
    exact: Annotated[
        bool,
        Option(
            "--exact/--inexact",
            help="--inexact also removes masked units under norms and before zero padding.",
        ),
    ] = True,
    round_to: Annotated[int, Option(help="Round widths up to multiples of this.")] = 1,
    loading: options.ModelOptions,
    report_file: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Remove the units that masks or zeros make useless, and save the model in a new folder."""
    report_file = report_file and export_path(report_file)
    checkpoint.require_free(out)
    given = None if masks is None else prunus.load_masks(masks)
    with output.working() as progress:
        opened, example = open_with_example(model, loading, progress)
        progress("Shrinking", 0, 1)
        with with_input_advice(opened, example):
            report = prunus.shrink(
                opened.model, example, masks=given, exact=exact, round_to=round_to
            )
        progress("Shrinking", 1, 1)
        prunus.save(opened.model, out)
    show_saved(report, model, example, out, report_file, as_json)
