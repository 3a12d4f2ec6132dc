"""``prunus sparsify``: zero weights, and save the model with its masks."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, cast

from rich.console import Group
from rich.text import Text
from typer import Option

import prunus
from prunus import checkpoint, display
from prunus.base.state import join
from prunus.checkpoint.folders import staged
from prunus.checkpoint.manifest import MANIFEST
from prunus.cli import options, output
from prunus.cli.budgets import parse_shares
from prunus.cli.examples import calibration, with_input_advice
from prunus.libraries.examples import make_example
from prunus.masks.config_file import read_entries
from prunus.masks.formats import Masks
from prunus.masks.masking import needs_data, resolve_importance
from prunus.masks.patterns import Pattern

MASKS = "masks.safetensors"


def sparsify(
    model: options.Model,
    *,
    out: options.Out,
    sparsity: Annotated[
        list[str] | None,
        Option(metavar="[SELECTOR=]SHARE", help="The share to zero, such as 0.5 or 50%."),
    ] = None,
    pattern: Annotated[
        str, Option(help="unstructured, N:M such as 2:4, a block such as 4x4, or channel.")
    ] = "unstructured",
    global_ranking: Annotated[
        bool, Option("--global-ranking", help="Rank all the weights together, not by layer.")
    ] = False,
    importance: Annotated[
        str | None,
        Option(
            help="magnitude, random, taylor, fisher, wanda or sparsegpt. "
            "Default: sparsegpt with data, else magnitude."
        ),
    ] = None,
    config: Annotated[Path | None, Option(help="An NNI config_list in JSON or YAML.")] = None,
    data: options.DataOptions,
    selectors: options.SelectorOptions,
    round_to: options.RoundTo = None,
    loading: options.ModelOptions,
    as_json: options.Json = False,
) -> None:
    """Zero weights without changing shapes, and save the model and its masks in a new folder."""
    shares = parse_shares(sparsity, "--sparsity") if sparsity else None
    entries = None if config is None else read_entries(config)
    by_channel = Pattern.parse(pattern).kind == "channel"
    calibrates = needs_data(resolve_importance(importance, True)) and bool(importance or data.path)
    if data.path and not calibrates:
        output.note(f"--importance {importance} needs no data, so {data.path} is not read.")
    checkpoint.require_free(out)
    with output.working() as progress:
        progress("Loading", 0, 1)
        opened = loading.open(model)
        try:
            example = make_example(opened, loading.inputs)
        except prunus.PrunusError:
            if loading.inputs or by_channel or calibrates:
                raise
            example = None  # magnitudes need none
        progress("Loading", 1, 1)
        batches = calibration(opened, example, data, progress) if example and calibrates else None
        with with_input_advice(opened, example) if example else nullcontext():
            masks = prunus.sparsify(
                opened.model,
                example,
                sparsity=shares,
                pattern=pattern,
                global_ranking=global_ranking,
                importance=cast(Any, importance),
                data=batches,
                config=entries,
                **selectors.arguments(),
                round_to=round_to,
                progress=progress,
            )
        progress("Saving", 0, 1)
        with staged(out, last=MANIFEST) as staging:
            prunus.save(opened.model, staging)
            prunus.save_masks(masks, staging / MASKS)
    _show(masks, model, out, as_json)


def _show(masks: Masks, model: str, out: Path, as_json: bool) -> None:
    counts = {
        join(module, key): (mask.numel() - int(mask.count_nonzero()), mask.numel())
        for module, targets in masks.items()
        for key, mask in targets.items()
    }
    zeros, total = map(sum, zip(*counts.values(), strict=True))
    shares = {name: gone / size for name, (gone, size) in counts.items()}
    if as_json:
        saved = {"model": model, "out": str(out), "masks": str(out / MASKS)}
        output.show_json(saved | {"zeros": zeros, "weights": total, "sparsity": shares})
        return
    head = f"Zeroed {display.quantity(zeros)} of {display.quantity(total)} selected weights."
    rows = ((name, f"{share:.0%}") for name, share in shares.items())
    output.show(Group(Text(head), *display.table(["Tensor", "Zeros"], rows)))
    output.show(
        f"Saved in {out}, with the masks in {MASKS}. Zeros alone make it no smaller or faster: "
        "prunus shrink removes masked channels."
    )
