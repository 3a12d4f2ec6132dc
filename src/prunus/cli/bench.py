"""prunus bench: how much faster a model runs once it is compiled."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import torch
from rich.table import Table
from torch import nn
from typer import Option

import prunus
from prunus.base.comparing import difference
from prunus.base.errors import PrunusError
from prunus.base.inputs import Call, Inputs
from prunus.base.nested import tensors_in
from prunus.base.timing import compare
from prunus.cli import measures, options, output
from prunus.cli.examples import describe, open_with_example, shapes_text


def bench(
    model: options.Model,
    *,
    loading: options.ModelOptions,
    threads: Annotated[
        int | None, Option("--threads", min=1, max=1024, help="CPU threads. Default: torch's.")
    ] = None,
    seconds: options.Seconds = 5,
    torch_compile: Annotated[
        bool, Option("--torch-compile", help="Also time torch.compile.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Time a model as it is and after prunus.compile, and check that both agree."""
    if threads:
        torch.set_num_threads(threads)
    with output.working() as progress, torch.no_grad():
        opened, example = open_with_example(model, loading, progress)
        fast = prunus.compile(opened.model)
        forms: dict[str, Any] = {"eager": opened.model, "prunus": fast}
        if torch_compile:
            forms["torch.compile"] = torch.compile(opened.model)
        results = _measure(forms, example, seconds)
    report = {
        "model": model,
        "example": describe(example),
        "device": loading.device,
        "threads": torch.get_num_threads(),
        "compiled": fast.compilations > 0,
        "results": results,
    }
    if as_json:
        output.show_json(report)
    else:
        _show(report)


def _measure(
    forms: dict[str, nn.Module], example: Call, seconds: float
) -> dict[str, dict[str, float]]:
    try:
        wanted = example(forms["eager"])
    except Exception as error:
        raise PrunusError(
            f"The model does not run on this input: {error}\nGive one that fits with --input."
        ) from error
    first = {name: _first_call(partial(example, form), wanted) for name, form in forms.items()}
    call = example.call_directly if isinstance(example, Inputs) else example
    calls = {name: partial(call, form) for name, form in forms.items()}
    return {
        name: measures.latency(timing) | {"speedup": 1 / timing.ratio} | first[name]
        for name, timing in compare(calls, rounds=5, seconds=seconds, warmup=1).items()
    }


def _first_call(call: Callable[[], Any], wanted: Any) -> dict[str, float]:
    """Its duration, and its largest error as a share of the largest value of the same output."""
    start = time.perf_counter()
    got = call()
    duration = time.perf_counter() - start
    ours, theirs = ([x.cpu().double() for x in tensors_in(each)] for each in (got, wanted))
    error = min(difference(ours, theirs), sys.float_info.max)  # JSON has no infinity
    return {"first_call_s": duration, "error": error}


def _show(report: dict[str, Any]) -> None:
    shapes = shapes_text(report["example"])
    output.show(f"{report['model']} on {report['device']}, threads: {report['threads']}, {shapes}")
    table = Table("", box=None)
    for heading in "Latency", "Spread", "Speed-up", "First call", "Error":
        table.add_column(heading, justify="right")
    for name, row in report["results"].items():
        table.add_row(
            name,
            f"{row['latency_ms']:.2f} ms",
            f"{row['latency_spread_ms']:.2f} ms",
            f"{row['speedup']:.2f}x",
            f"{row['first_call_s']:.1f} s",
            f"{row['error']:.0e}",
        )
    output.show(table)
    if not report["compiled"]:
        output.note("Nothing was compiled, so the prunus row times the eager model.")
