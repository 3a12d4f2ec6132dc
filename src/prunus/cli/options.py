"""Arguments and options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

MODEL_FORMS = (
    "A Hub id or folder (transformers, diffusers, timm, or saved by prunus), "
    "torchvision:NAME, timm:NAME or file.py:factory."
)

Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_FORMS, show_default=False)]
Subfolder = Annotated[
    str, Option("--subfolder", help="The component of a diffusers pipeline.", show_default=False)
]
Input = Annotated[
    list[str] | None,
    Option(
        "--input",
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="One input of the model, such as 1x3x224x224 or input_ids=1x128:int64. Repeat it for "
        "more, or give file.py:function that returns an example.",
    ),
]
Device = Annotated[str, Option("--device", help="Where to run the model.")]
Dtype = Annotated[
    str | None, Option("--dtype", help="float32, bfloat16 or float16. Default: as it loads.")
]
RandomWeights = Annotated[
    bool, Option("--random-weights", help="Build the model from its config and load no weights.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Report = Annotated[
    Path | None,
    Option("--report", metavar="FILE", help="Also write a .html page, or .json or Graphviz .dot."),
]
Out = Annotated[Path, Option("--out", help="A new or empty folder for the result.")]

Data = Annotated[
    str | None,
    Option(
        "--data",
        metavar="PATH",
        help="Text, CSV, TSV, JSON Lines or Parquet; a folder of images, audio or text; a Hub data "
        "set as ID[:CONFIG][@SPLIT]; or file.py:function that returns batches.",
    ),
]
Column = Annotated[
    str | None, Option("--column", help="The column that holds the text, image or audio.")
]
Samples = Annotated[
    int | None,
    Option(
        "--samples",
        min=1,
        help="How many samples to use. Default: 32 windows of text, 256 rows or images, 64 clips.",
    ),
]
Length = Annotated[int, Option("--length", min=2, help="The most tokens in one sample of text.")]
BatchSize = Annotated[int, Option("--batch-size", min=1, help="Samples in one batch.")]
