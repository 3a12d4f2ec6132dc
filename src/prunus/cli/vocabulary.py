"""``--vocabulary``, before any other cut."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated

from typer import Option

import prunus
from prunus.api.trim_vocabulary import MAX_TEXTS
from prunus.base.errors import PrunusError
from prunus.base.inputs import Call
from prunus.base.state import count_parameters
from prunus.cli.options import DataOptions, ModelOptions
from prunus.libraries.data.sources import DataSource, read_samples
from prunus.libraries.examples import make_example
from prunus.libraries.files import read_json
from prunus.libraries.opening import Opened
from prunus.libraries.sentence_files import SETTINGS
from prunus.libraries.transformers_files import origin_of
from prunus.libraries.vocabulary.rows import vocabulary_size

Vocabulary = Annotated[
    str | None,
    Option(metavar="FILE", help="First keep only the tokens that this text needs."),
]


@dataclass(frozen=True)
class Trimmed:
    params_before: int
    macs_before: int
    note: str

    def reported(
        self, report: prunus.Report | None, opened: Opened, example: Call
    ) -> prunus.Report:
        """The report of the later cuts, if there were any, as one that starts from the whole."""
        if report is None:
            plan = prunus.analyze(opened.model, example).plan_for({}, ())
            report = replace(plan.apply(opened.model), left_alone={})
        report = replace(report, params_before=self.params_before, macs_before=self.macs_before)
        is_judged = report.quality is not None
        return report.noting(self.note + " Quality is relative to that model." * is_judged)


def trim(
    opened: Opened, example: Call, path: str, data: DataOptions, loading: ModelOptions
) -> tuple[Trimmed, Call]:
    """Also gives a new example, since the old one may hold ids that are gone."""
    tokenizer = opened.preprocessing.tokenizer
    if tokenizer is None:
        raise PrunusError(f"--vocabulary needs a tokenizer, and {opened.name} has none beside it.")
    texts: str | list[object] = path
    settings = origin_of(opened.model, download=True).file(SETTINGS)
    prompts = list(read_json(settings).get("prompts", {}).values()) if settings else []
    column = data.column if data.path in (None, path) else None
    if any(prompts) or column:
        texts = read_samples("text", DataSource(path, column, samples=MAX_TEXTS)).items
        texts += [p + text for p in prompts if p for text in texts if isinstance(text, str)]
    params, tokens = count_parameters(opened.model), vocabulary_size(opened.model)
    macs = prunus.analyze(opened.model, example).macs
    prunus.trim_vocabulary(opened.model, tokenizer, texts)
    del opened.preprocessing
    note = f"The vocabulary went from {tokens:,} to {vocabulary_size(opened.model):,} tokens."
    return Trimmed(params, macs, note), make_example(opened, loading.inputs)
