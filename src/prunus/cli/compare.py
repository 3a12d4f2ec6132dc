"""``prunus compare``: what pruning gained and what it cost."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import torch
from rich.filesize import decimal
from rich.table import Table
from typer import Argument, Option

import prunus
from prunus.base import timing
from prunus.base.errors import PrunusError
from prunus.base.inputs import Call
from prunus.base.quantized import is_quantized
from prunus.cli import measures, options, output, speech
from prunus.cli.examples import describe, open_with_example, shapes_text, with_input_advice
from prunus.libraries.data.batches import read_data
from prunus.libraries.examples import make_example
from prunus.libraries.opening import MODEL_FORMS, Opened
from prunus.quantization.copies import dequantized

SIDES = ("dense", "pruned")
ROWS = {
    "params": ("Parameters", "{:,}".format),
    "macs": ("MACs", "{:,}".format),
    "weight_bytes": ("Memory, weights", decimal),
    "activation_bytes": ("Memory, peak activations", decimal),
    "latency_ms": ("Latency", "{:.2f} ms".format),
    "perplexity": ("Perplexity", "{:,.2f}".format),
    "accuracy": ("Accuracy", "{:.1%}".format),
    "word_error_rate": ("Word error rate", "{:.1%}".format),
}


def compare(
    dense: Annotated[str, Argument(metavar="DENSE", help=MODEL_FORMS)],
    pruned: Annotated[str, Argument(metavar="PRUNED", help="The same forms as DENSE.")],
    *,
    data: options.DataOptions,
    label_column: Annotated[
        str | None, Option(help="The column that holds class names, indices or transcripts.")
    ] = None,
    seconds: options.Seconds = 2,
    loading: options.ModelOptions,
    as_json: options.Json = False,
) -> None:
    """Compare size, MACs, latency and memory and, with --data, outputs and quality."""
    with output.working() as progress:
        first, example = open_with_example(dense, loading, progress)
        second = loading.open(pruned, dense=first.model)
        if _vocabulary(second) not in (None, _vocabulary(first)):
            if data.path is not None:
                raise PrunusError("The models have different vocabularies. Leave out --data.")
            example = make_example(second, loading.inputs)  # its ids are valid in both
        batches = [] if data.path is None else read_data(first, example, data, label_column)
        result = costs([first, second], example, seconds, progress)
        if batches:
            for key, figures in measures.quality(first, second, batches, progress).items():
                result[key] = result.get(key, {}) | figures
        if batches and speech.transcribes(first):
            for key, rate in speech.word_error_rates(first, second, batches, progress).items():
                result[key]["word_error_rate"] = rate
    if as_json:
        output.show_json(result)
    else:
        output.show(table(result))
        output.show(_footnotes(result))
    if is_quantized(second.model):
        output.note(
            f"These times are of eager mode. Quantised weights are fast once they are compiled: "
            f"see prunus bench {pruned}."
        )


def _vocabulary(opened: Opened) -> int | None:
    return getattr(getattr(opened.model, "config", None), "vocab_size", None)


def costs(
    models: list[Opened], example: Call, seconds: float, progress: output.OnProgress
) -> dict[str, Any]:
    result: dict[str, Any] = {"example": describe(example)}
    calls: dict[str, Callable[[], object]] = {}
    for side, opened in zip(SIDES, models, strict=True):
        progress("Measuring", len(calls), 3)
        call = opened.place(example)  # the two may differ in dtype
        with with_input_advice(opened, call):
            analysis = prunus.analyze(dequantized(opened.model), call)
        result[side] = {
            "model": opened.name,
            "params": analysis.params,
            "macs": analysis.macs,
            "weight_bytes": measures.weight_bytes(opened.model),
            "activation_bytes": measures.peak_activation_bytes(opened.model, call),
        }
        calls[side] = partial(getattr(call, "call_directly", call), opened.model)
    progress("Measuring", 2, 3)
    with torch.no_grad():
        times = timing.compare(calls, seconds=seconds)
    for side, time in times.items():
        result[side] |= measures.latency(time)
    progress("Measuring", 3, 3)
    return result | {"speedup": 1 / times["pruned"].ratio, "threads": torch.get_num_threads()}


def table(result: dict[str, Any]) -> Table:
    rows = Table("", "Dense", "Pruned", "Pruned / dense")
    for column in rows.columns[1:]:
        column.justify = "right"
    for key, (title, show) in ROWS.items():
        if key in result["dense"]:
            before, after = (result[side][key] for side in SIDES)
            cells = [show(before), show(after), f"{after / before:.2f}" if before else ""]
            if key == "latency_ms":
                spreads = (result[side]["latency_spread_ms"] for side in SIDES)
                cells = [f"{cell} (IQR {s:.2f})" for cell, s in zip(cells, spreads, strict=False)]
                cells.append(f"{1 / result['speedup']:.2f}")
            rows.add_row(title, *cells)
    return rows


def _footnotes(result: dict[str, Any]) -> str:
    agreement = result.get("agreement", {})
    lines = [f"Speed-up: {result['speedup']:.2f}x on {shapes_text(result['example'])}."]
    if "top1" in agreement:
        lines.append(f"Same top prediction as the dense model: {agreement['top1']:.1%}.")
    if "rank_correlation" in agreement:
        correlation = agreement["rank_correlation"]
        lines.append(f"Rank correlation of the samples' similarities: {correlation:.3f}.")
    if "word_error_rate" in agreement:
        rate = agreement["word_error_rate"]
        lines.append(f"Word error rate against the dense model's transcripts: {rate:.1%}.")
    if "relative_error" in agreement:
        lines.append(f"Relative error of the output: {agreement['relative_error']:.3g}.")
    if not agreement:
        lines.append("Pass --data to compare outputs and quality.")
    return "\n".join(lines)
