"""The end of a command that makes a smaller model."""

from __future__ import annotations

from pathlib import Path

from prunus import Report, checkpoint
from prunus.base.inputs import Call
from prunus.cli import output
from prunus.cli.examples import describe


def is_plain(folder: Path) -> bool:
    return checkpoint.Manifest.read(folder.expanduser()).plain is not None


def show_saved(
    report: Report, model: str, example: Call, out: Path, report_file: Path | None, as_json: bool
) -> None:
    plain = is_plain(out)
    if as_json:
        saved = {"model": model, "out": str(out), "plain": plain, "example": describe(example)}
        output.show_json(saved | report.to_dict())
    else:
        output.show(report)
        loaders = "from_pretrained or prunus.load" if plain else "prunus.load"
        output.show(f"Saved in {out}. Load it with {loaders}.")
        output.show("To serve it, pass the loaded model to prunus.compile, or see prunus export.")
    if report_file:
        report.export(report_file, title=model)
