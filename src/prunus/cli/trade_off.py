"""``prunus trade-off``: quality against size and latency, with nothing saved."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Option

from prunus.api import trade_off as verb
from prunus.base.errors import PrunusError
from prunus.cli import budgets, options, output
from prunus.cli.examples import calibration, open_with_example, with_input_advice
from prunus.cuts.trade_off import plot_path
from prunus.cuts.width.goals import Goal


def trade_off(
    model: options.Model,
    *,
    keep_macs: Annotated[
        list[str] | None,
        Option(metavar="SHARES", help="The shares of the MACs to try, such as 0.8,0.6 or 80%."),
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the plot as .svg, or .json.")
    ] = None,
    effort: budgets.Effort = budgets.EffortChoice.normal,
    max_ratio: budgets.MaxRatio = None,
    data: options.DataOptions,
    selectors: options.SelectorOptions,
    round_to: options.RoundTo = None,
    uniform: budgets.Uniform = False,
    max_memory: budgets.MaxMemory = 8,
    loading: options.ModelOptions,
    as_json: options.Json = False,
) -> None:
    """Measure quality, size and latency at several budgets, to choose one."""
    texts = options.split_list(keep_macs) or []
    shares = [Goal.of(keep_macs=budgets.parse_number(text, "--keep-macs")).value for text in texts]
    caps = budgets.parse_shares(max_ratio, "--max-ratio") if max_ratio else None
    plot = plot and plot_path(plot)
    with output.working() as progress:
        opened, example = open_with_example(model, loading, progress)
        batches = calibration(opened, example, data, progress)
        if batches is None:
            raise PrunusError("Quality is measured on samples. Pass --data.")
        with with_input_advice(opened, example):
            curve = verb.trade_off(
                opened.model,
                example,
                data=batches,
                keep_macs=shares or None,
                effort=cast(Any, effort.value),
                max_ratio=caps,
                round_to=round_to,
                uniform=uniform,
                max_memory=int(max_memory * 2**30),
                progress=progress,
                **selectors.arguments(),
            )
    curve = replace(curve, title=model)
    if as_json:
        output.show_json(curve.to_dict())
    else:
        output.show(curve)
        output.show("To save one, run prunus prune with these options and its --keep-macs.")
    if plot:
        curve.export(plot)
