"""``prunus quantize``, and the options that ``prunus prune`` shares with it."""

from __future__ import annotations

from typing import Annotated, Any, cast

from typer import Option

import prunus
from prunus import checkpoint
from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.base.support import require_supported
from prunus.cli import budgets, options, output
from prunus.cli.examples import calibration, open_with_example, with_input_advice
from prunus.cli.results import show_saved
from prunus.cli.streaming import Stream, streamed
from prunus.display import export_path
from prunus.quantization.choosing import Bits

GroupSize = Annotated[
    int | None, Option(help="At 4 bits, how many weights share a scale. Default: 32.")
]
ThenBits = Annotated[int | None, Option("--bits", help="Last, quantise to 8 or 4 bits.")]


def parse_bits(
    bits: int | None, group_size: int | None, activations: str = "auto"
) -> dict[str, Any]:
    """The arguments of ``prunus.quantize``, or none if it is not asked for."""
    if bits is None:
        if group_size is not None:
            raise PrunusError("--group-size goes with --bits 4.")
        return {}
    Bits.of(bits, group_size, cast(Any, activations))
    require("torchao")
    return {"bits": bits, "group_size": group_size, "activations": activations}


def quantize(
    model: options.Model,
    *,
    out: options.Out,
    bits: Annotated[int, Option(help="8 or 4.")] = 8,
    group_size: GroupSize = None,
    activations: Annotated[
        str,
        Option(
            help="auto: at 8 bits with data, quantise the inputs that are not sensitive. "
            "dynamic: those of all linear layers. float: none."
        ),
    ] = "auto",
    move_outliers: Annotated[
        bool,
        Option(help="Rescale channels to ease rounding. The dense model's LoRAs then do not fit."),
    ] = True,
    only: Annotated[list[str] | None, Option(help="Only these modules or weights.")] = None,
    ignore: Annotated[list[str] | None, Option(help="Leave these modules or weights.")] = None,
    data: options.DataOptions,
    no_calibration: Annotated[
        bool, Option("--no-calibration", help="Use no data, not even text that the model writes.")
    ] = False,
    max_memory: budgets.MaxMemory = 8,
    stream: Stream = False,
    loading: options.ModelOptions,
    report_file: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Store a model's weights in 8 or 4 bits, and save it in a new folder."""
    asked = parse_bits(bits, group_size, activations)
    report_file = report_file and export_path(report_file)
    checkpoint.require_free(out)
    if no_calibration and data.path is not None:
        raise PrunusError("--no-calibration and --data contradict each other. Leave one out.")
    with output.working(logs=stream) as progress, streamed(stream, out, loading) as loading:
        opened, example = open_with_example(model, loading, progress)
        require_supported(opened.model)  # before the model writes text for minutes
        batches = None if no_calibration else calibration(opened, example, data, progress)
        with with_input_advice(opened, example):
            report = prunus.quantize(
                opened.model,
                example,
                **asked,
                data=batches,
                move_outliers=move_outliers,
                only=options.split_list(only),
                ignore=options.split_list(ignore),
                max_memory=int(max_memory * 2**30),
                progress=progress,
            )
        progress("Saving", 0, 1)
        prunus.save(opened.model, out)
    show_saved(report, model, example, out, report_file, as_json)
