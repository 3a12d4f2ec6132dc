"""``prunus export``: a model for ONNX Runtime, llama.cpp or vLLM."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from rich.filesize import decimal
from typer import Option

from prunus.api import export as api
from prunus.base.inputs import Inputs
from prunus.cli import options, output
from prunus.libraries.examples import make_example
from prunus.libraries.sentence_files import INDEX
from prunus.libraries.transformers_files import ORIGIN, origin_of


def export(
    model: options.Model,
    *,
    out: Annotated[
        Path, Option("--out", help="A file that ends in .onnx or .gguf, or a new folder for vLLM.")
    ],
    converter: Annotated[
        Path | None, Option(help="For GGUF: llama.cpp's convert_hf_to_gguf.py, or its folder.")
    ] = None,
    loading: options.ModelOptions,
    as_json: options.Json = False,
) -> None:
    """Write a model as ONNX, as GGUF for llama.cpp, or as a quantised folder for vLLM."""
    _, script = api.check_destination(out, converter)
    with output.working() as progress:
        progress("Loading", 0, 1)
        opened = loading.open(model)
        example = None if script else make_example(opened, loading.inputs)
        if isinstance(example, Inputs):
            example = api.with_masks(opened.model, example)
        progress("Exporting", 0, 1)
        result = api.export(opened.model, out, example, converter=script)
        has_origin = ORIGIN in vars(opened.model)
        if result.inputs and has_origin and origin_of(opened.model, True).has(INDEX):
            output.note(
                "The file gives token embeddings, as sentence-transformers' own do. For one with "
                "the pooling inside, call prunus.export(prunus.load(MODEL), FILE)."
            )
    if as_json:
        output.show_json({"model": model, **asdict(result), "path": str(result.path)})
        return
    output.show(f"Wrote {result.path}, {decimal(result.bytes)}.")
    for name, shape in result.inputs.items():
        output.show(f"Input {name}: {' x '.join(map(str, shape))}")
    if result.difference is not None:
        runner = "transformers" if api.is_folder(out) else "ONNX Runtime"
        output.show(f"In {runner}, the outputs are within {result.difference:.1g} of the model's.")
    for note in result.notes:
        output.note(note)
