"""``prunus shrink``: from a masked model to a smaller one."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

import prunus
from prunus import checkpoint
from prunus.cli import options, output
from prunus.cli.examples import make_example, with_input_advice
from prunus.cli.models import open_model


def shrink(
    model: options.Model,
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
    round_to: Annotated[int, Option(help="Keep widths that are multiples of this.")] = 1,
    inputs: options.Input = None,
    subfolder: options.Subfolder = "",
    random_weights: options.RandomWeights = False,
    device: options.Device = "cpu",
    dtype: options.Dtype = None,
    as_json: options.Json = False,
) -> None:
    """Remove the units that masks or zeros make useless, and save the model in a new folder."""
    checkpoint.require_free(out)
    given = None if masks is None else prunus.load_masks(masks)
    with output.working() as progress:
        progress("Loading", 0, 1)
        opened = open_model(
            model,
            subfolder=subfolder,
            device=device,
            dtype=dtype,
            weights="random" if random_weights else "stored",
        )
        example = make_example(opened, inputs)
        progress("Loading", 1, 1)
        progress("Shrinking", 0, 1)
        with with_input_advice(opened, example):
            report = prunus.shrink(
                opened.model, example, masks=given, exact=exact, round_to=round_to
            )
        progress("Shrinking", 1, 1)
        prunus.save(opened.model, out)
    if as_json:
        output.show_json({"model": model, "out": str(out)} | report.to_dict())
    else:
        output.show(report)
        output.show(f"Saved in {out}. Load it with prunus.load.")
