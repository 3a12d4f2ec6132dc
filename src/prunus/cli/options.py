"""Arguments and options that several commands share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from torch import nn
from typer import Argument, Option

from prunus.checkpoint.opening import open_model
from prunus.libraries.data.sources import DataSource
from prunus.libraries.opening import MODEL_FORMS, Opened, Weights

Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_FORMS, show_default=False)]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Report = Annotated[
    Path | None,
    Option("--report", metavar="FILE", help="Also write a .html page, or .json or Graphviz .dot."),
]
Out = Annotated[Path, Option("--out", help="A new or empty folder for the result.")]
RoundTo = Annotated[
    int | None, Option(help="Round widths to multiples of this. Default: 16, 8 or 1, by width.")
]
Seconds = Annotated[float, Option(min=0, max=3600, help="The least time to measure latency for.")]


@dataclass(frozen=True)
class ModelOptions:
    """How MODEL is loaded and called."""

    inputs: Annotated[
        list[str] | None,
        Option(
            "--input",
            metavar="[NAME=]SHAPE[:DTYPE]",
            help="One input of the model, such as 1x3x224x224 or input_ids=1x128:int64. Repeat it "
            "for more, or give file.py:function that returns an example.",
        ),
    ] = None
    subfolder: Annotated[
        str, Option(help="The component of a diffusers pipeline.", show_default=False)
    ] = ""
    random_weights: Annotated[
        bool, Option("--random-weights", help="Build the model from its config, with no weights.")
    ] = False
    device: Annotated[str, Option(help="Where to run the model.")] = "cpu"
    dtype: Annotated[
        str | None, Option(help="float32, bfloat16 or float16. Default: as it loads.")
    ] = None

    def open(self, name: str, config_only: bool = False, dense: nn.Module | None = None) -> Opened:
        weights: Weights = "none" if config_only else "stored"
        weights = "random" if self.random_weights else weights
        place = {"subfolder": self.subfolder, "device": self.device}
        return open_model(name, **place, dtype=self.dtype, weights=weights, dense=dense)


@dataclass(frozen=True)
class DataOptions(DataSource):
    path: Annotated[
        str | None,
        Option(
            "--data",
            metavar="PATH",
            help="Text, CSV, TSV, JSON Lines or Parquet; a folder of images, audio or text; a Hub "
            "data set as ID[:CONFIG][@SPLIT]; or file.py:function that returns batches.",
        ),
    ] = None
    column: Annotated[
        str | None, Option(help="The column that holds the text, image or audio.")
    ] = None
    samples: Annotated[
        int | None,
        Option(
            min=1,
            help="How many samples to use. "
            "Default: 32 windows of text, 256 rows or images, 64 clips.",
        ),
    ] = None
    length: Annotated[int, Option(min=2, help="The most tokens in one sample of text.")] = 256
    batch_size: Annotated[int, Option(min=1, help="Samples in one batch.")] = 8


@dataclass(frozen=True)
class SelectorOptions:
    kinds: Annotated[
        list[str] | None, Option(help="Kinds of group. Default: hidden,heads,kv_heads.")
    ] = None
    only: Annotated[list[str] | None, Option(help="Only these groups or modules.")] = None
    ignore: Annotated[list[str] | None, Option(help="Leave these groups or modules whole.")] = None

    def arguments(self) -> dict[str, Any]:
        kinds = [kind.lower() for kind in self.kinds or ()]
        return {key: split_list(texts) for key, texts in (vars(self) | {"kinds": kinds}).items()}


def split_list(texts: list[str] | None) -> list[str] | None:
    """The items of an option that is repeated, or separated by commas."""
    items = [item.strip() for text in texts or () for item in text.split(",")]
    return [item for item in items if item] or None


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer needs it: with a parameter for each field of those that are groups."""

    def parameters(function: Any) -> list[inspect.Parameter]:
        found = inspect.signature(function, eval_str=True).parameters.values()
        return [each.replace(kind=each.KEYWORD_ONLY) for each in found]

    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters(command) if is_dataclass(p.annotation)
    }

    @functools.wraps(command)
    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in fields(group)})
        command(**values)

    parts = (parameters(p.annotation) if p.name in groups else [p] for p in parameters(command))
    flat = [parameter for part in parts for parameter in part]
    vars(call)["__signature__"] = inspect.Signature(flat)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return call
