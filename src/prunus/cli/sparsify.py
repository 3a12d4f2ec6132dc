"""``prunus sparsify``: zero weights, and save the model with its masks."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from rich.console import Group
from rich.text import Text
from typer import Option

import prunus
from prunus import checkpoint, display
from prunus.cli import options, output
from prunus.cli.data import DataOptions, calibration
from prunus.cli.examples import make_example, with_input_advice
from prunus.cli.models import open_model
from prunus.cli.prune import parse_ratio, split_list
from prunus.masks.config_file import read_entries
from prunus.masks.formats import Masks
from prunus.masks.patterns import Pattern
from prunus.masks.sparsifying import needs_data, resolve_importance
from prunus.state import join

MASKS = "masks.safetensors"


def sparsify(
    model: options.Model,
    out: options.Out,
    sparsity: Annotated[
        list[str] | None,
        Option(metavar="[SELECTOR=]SHARE", help="The share to zero, such as 0.5 or 50%."),
    ] = None,
    pattern: Annotated[
        str, Option(help="unstructured, N:M such as 2:4, a block such as 4x4, or channel.")
    ] = "unstructured",
    scope: Annotated[str, Option(help="Rank within each layer, or global.")] = "layer",
    importance: Annotated[
        str | None,
        Option(help="magnitude, random, taylor, wanda or sparsegpt. Default: sparsegpt with data."),
    ] = None,
    config: Annotated[Path | None, Option(help="An NNI config_list in JSON or YAML.")] = None,
    data: options.Data = None,
    column: options.Column = None,
    samples: options.Samples = None,
    length: options.Length = 256,
    batch_size: options.BatchSize = 8,
    kinds: Annotated[list[str] | None, Option(help="For channels: kinds of group.")] = None,
    only: Annotated[list[str] | None, Option(help="Mask only these modules.")] = None,
    ignore: Annotated[list[str] | None, Option(help="Leave these modules dense.")] = None,
    round_to: Annotated[int | None, Option(help="For channels: keep multiples of this.")] = None,
    inputs: options.Input = None,
    subfolder: options.Subfolder = "",
    random_weights: options.RandomWeights = False,
    device: options.Device = "cpu",
    dtype: options.Dtype = None,
    as_json: options.Json = False,
) -> None:
    """Zero weights without changing shapes, and save the model and its masks in a new folder."""
    shares = parse_ratio(sparsity, "--sparsity") if sparsity else None
    entries = None if config is None else read_entries(config)
    by_channel = Pattern.parse(pattern).kind == "channel"
    calibrates = needs_data(resolve_importance(importance, True)) and bool(importance or data)
    checkpoint.require_free(out)
    with output.working() as progress:
        progress("Loading", 0, 1)
        opened = open_model(
            model,
            subfolder=subfolder,
            device=device,
            dtype=dtype,
            weights="random" if random_weights else "stored",
        )
        try:
            example = make_example(opened, inputs)
        except prunus.PrunusError:
            if inputs or by_channel or calibrates:
                raise
            example = None  # magnitudes need none
        progress("Loading", 1, 1)
        source = DataOptions(data, column, None, samples, length, batch_size)
        batches = calibration(opened, example, source, progress) if example and calibrates else None
        with with_input_advice(opened, example) if example else nullcontext():
            masks = prunus.sparsify(
                opened.model,
                example,
                sparsity=shares,
                pattern=pattern,
                scope=scope.lower(),
                importance=importance,
                data=batches,
                config=entries,
                kinds=split_list([kind.lower() for kind in kinds or ()]),
                only=split_list(only),
                ignore=split_list(ignore),
                round_to=round_to,
                progress=progress,
            )
        progress("Saving", 0, 1)
        prunus.save(opened.model, out)
        prunus.save_masks(masks, out / MASKS)
    _show(masks, out, as_json)


def _show(masks: Masks, out: Path, as_json: bool) -> None:
    counts = {
        join(module, key): (mask.numel() - int(mask.count_nonzero()), mask.numel())
        for module, targets in masks.items()
        for key, mask in targets.items()
    }
    zeros, total = map(sum, zip(*counts.values(), strict=True))
    shares = {name: gone / size for name, (gone, size) in counts.items()}
    if as_json:
        saved = {"out": str(out), "masks": str(out / MASKS)}
        output.show_json(saved | {"zeros": zeros, "weights": total, "sparsity": shares})
        return
    head = f"Zeroed {display.quantity(zeros)} of {display.quantity(total)} selected weights."
    rows = ((name, f"{share:.0%}") for name, share in shares.items())
    output.show(Group(Text(head), *display.table(["Tensor", "Zeros"], rows)))
    output.show(
        f"Saved in {out}, with the masks in {MASKS}. Zeros alone make it no smaller or faster: "
        "prunus shrink removes masked channels."
    )
