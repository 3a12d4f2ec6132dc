"""``prunus prune``: load, calibrate, cut and save."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

import prunus
from prunus import checkpoint
from prunus.cli import budgets, options, output
from prunus.cli.data import DataOptions, calibration
from prunus.cli.depth import DropBlocks, WholeLayers, combined, parse_depth
from prunus.cli.examples import describe, make_example, with_input_advice
from prunus.cli.models import Weights, open_model
from prunus.display import export_path
from prunus.errors import PrunusError
from prunus.planning.selection import check_ratio
from prunus.pruning.importance import FROM_DATA, FROM_WEIGHTS, resolve


def prune(
    model: options.Model,
    out: options.Out,
    ratio: Annotated[
        list[str] | None,
        Option(
            metavar="[SELECTOR=]SHARE",
            help="The share to remove from each group, such as 0.3 or 30%. Repeat it with "
            "selectors for different shares.",
        ),
    ] = None,
    keep_params: budgets.KeepParams = None,
    keep_macs: budgets.KeepMacs = None,
    speedup: budgets.Speedup = None,
    max_ratio: budgets.MaxRatio = None,
    global_ranking: budgets.GlobalRanking = False,
    drop_blocks: DropBlocks = None,
    whole_layers: WholeLayers = False,
    data: options.Data = None,
    no_calibration: Annotated[
        bool, Option("--no-calibration", help="Use no data, not even text that the model writes.")
    ] = False,
    column: options.Column = None,
    samples: options.Samples = None,
    length: options.Length = 256,
    batch_size: options.BatchSize = 8,
    kinds: Annotated[
        list[str] | None, Option(help="Kinds of group. Default: hidden,heads,kv_heads.")
    ] = None,
    only: Annotated[list[str] | None, Option(help="Prune only these groups or modules.")] = None,
    ignore: Annotated[list[str] | None, Option(help="Leave these groups or modules whole.")] = None,
    round_to: Annotated[int | None, Option(help="Keep widths that are multiples of this.")] = None,
    importance: Annotated[
        str | None,
        Option(
            help=f"How units are ranked: {', '.join(FROM_WEIGHTS + FROM_DATA)}. "
            "Default: obs with data, else l2."
        ),
    ] = None,
    refit: budgets.Refit = None,
    steps: budgets.Steps = 1,
    reestimate_bn: budgets.ReestimateBn = False,
    max_memory: budgets.MaxMemory = 8,
    uniform: Annotated[
        bool,
        Option("--uniform", help="Keep to widths that the config can state, for from_pretrained."),
    ] = False,
    distill_steps: Annotated[
        int, Option(min=0, help="Then train for this many steps to imitate the dense model.")
    ] = 0,
    distill_lr: Annotated[float, Option(min=1e-9, help="The peak learning rate for that.")] = 1e-4,
    inputs: options.Input = None,
    subfolder: options.Subfolder = "",
    random_weights: options.RandomWeights = False,
    device: options.Device = "cpu",
    dtype: options.Dtype = None,
    report_file: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Prune a model and save it in a new folder."""
    # Whatever can be refused at once is, before minutes of loading and calibration.
    depth = parse_depth(drop_blocks, whole_layers)
    shares = parse_ratio(ratio) if ratio else None
    goal = budgets.parse_goal(shares, keep_params, keep_macs, speedup, global_ranking)
    if not goal and not depth:
        raise PrunusError("Say how much to remove, such as --ratio 0.3 or --keep-params 0.5.")
    if max_ratio and goal:
        goal["max_ratio"] = parse_ratio(max_ratio, "--max-ratio")
    if uniform and "ratio" in depth:
        depth["whole_layers"] = True
    report_file = report_file and export_path(report_file)
    resolve(importance, has_data=not no_calibration)
    checkpoint.require_free(out)
    if no_calibration and data is not None:
        raise PrunusError("--no-calibration and --data contradict each other. Leave one out.")
    with output.working() as progress:
        progress("Loading", 0, 1)
        weights: Weights = "random" if random_weights else "stored"
        opened = open_model(model, subfolder=subfolder, device=device, dtype=dtype, weights=weights)
        example = make_example(opened, inputs)
        progress("Loading", 1, 1)
        source = DataOptions(data, column, None, samples, length, batch_size)
        needs_data = not no_calibration and (bool(goal) or "ratio" in depth)
        needs_data |= distill_steps > 0 and not no_calibration
        batches = calibration(opened, example, source, progress) if needs_data else None
        if distill_steps and not batches:
            raise PrunusError("--distill-steps needs samples to train on. Pass --data.")
        teacher = copy.deepcopy(opened.model) if distill_steps else None
        selected: dict[str, Any] = {
            "kinds": split_list([kind.lower() for kind in kinds or ()]),
            "only": split_list(only),
            "ignore": split_list(ignore),
        }
        report = None
        with with_input_advice(opened, example):
            if goal:
                report = prunus.prune(
                    opened.model,
                    example,
                    **goal,
                    round_to=round_to,
                    data=batches,
                    importance=importance,
                    refit=budgets.REFITS[refit],
                    steps=steps,
                    reestimate_bn=reestimate_bn,
                    max_memory=int(max_memory * 2**30),
                    uniform=uniform,
                    progress=progress,
                    **selected,
                )
                selected = {"ignore": selected["ignore"]} if "ratio" in depth else {}
            if depth:
                dropped = prunus.drop_blocks(
                    opened.model, example, data=batches, progress=progress, **depth, **selected
                )
                report = combined(report, dropped)
        assert report is not None
        if teacher is not None and batches:
            recovery = prunus.distill(
                opened.model.requires_grad_(),
                example,
                teacher=teacher,
                data=batches,
                steps=distill_steps,
                lr=distill_lr,
                progress=progress,
            )
            report = replace(report, notes=(*report.notes, str(recovery)))
        progress("Saving", 0, 1)
        prunus.save(opened.model, out)
    plain = checkpoint.Manifest.read(out.expanduser()).plain is not None
    if as_json:
        saved = {"model": model, "out": str(out), "plain": plain, "example": describe(example)}
        output.show_json(saved | report.to_dict())
    else:
        output.show(report)
        loaders = "from_pretrained or prunus.load" if plain else "prunus.load"
        output.show(f"Saved in {out}. Load it with {loaders}.")
    if report_file:
        report.export(report_file, title=model)


def parse_ratio(texts: list[str] | None, flag: str = "--ratio") -> float | dict[Any, float]:
    """One share, or shares by selector. A share with no selector is for all the other groups."""
    if not texts:
        raise PrunusError("Say how much to remove, such as --ratio 0.3.")
    shares = {}
    for text in texts:
        selector, _, number = (part.strip() for part in text.rpartition("="))
        shares[selector or "*"] = check_ratio(budgets.parse_number(number, flag), flag)
    if "*" not in shares:
        return shares
    return shares["*"] if len(shares) == 1 else {"*": shares["*"]} | shares


def split_list(texts: list[str] | None) -> list[str] | None:
    """The items of an option that is repeated, or separated by commas."""
    items = [item.strip() for text in texts or () for item in text.split(",")]
    return [item for item in items if item] or None
