"""From --data to batches: ``sources`` finds the samples, ``batches`` prepares them for a model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from prunus.base.errors import PrunusError
from prunus.base.inputs import Call
from prunus.cli import output
from prunus.cli.data import batches, sources
from prunus.cli.data.batches import LabelledBatch
from prunus.cli.factories import call_factory, is_factory
from prunus.cli.models import Opened
from prunus.cli.options import DataOptions
from prunus.libraries.transformers_inputs import is_causal


def read_data(
    opened: Opened, example: Call, options: DataOptions, label_column: str | None = None
) -> list[LabelledBatch]:
    """The batches that ``options.path`` holds, ready for the model."""
    assert options.path is not None
    with _explaining(f"Could not prepare {options.path} for {opened.name}"):
        if is_factory(options.path):
            return batches.from_factory(opened, call_factory(options.path), example, options)
        samples = sources.read_samples(batches.media(opened, example), options)
        samples.label(label_column)
        return batches.prepare(opened, example, samples, options)


def calibration(
    opened: Opened, example: Call, options: DataOptions, progress: output.OnProgress
) -> list[Call] | None:
    """Batches to calibrate on. With no path, only a language model gets any: it writes them."""
    if options.path is not None:
        return [batch.call for batch in read_data(opened, example, options)]
    if not is_causal(opened.model):
        return None
    output.note("No --data was given, so the model writes its own calibration text.")
    with _explaining(f"{opened.name} could not write text, so it needs --data"):
        return [batch.call for batch in batches.sampled_text(opened, options, progress)]


@contextmanager
def _explaining(problem: str) -> Iterator[None]:
    """Processors, data loaders and ``generate`` raise whatever they like on data that is off."""
    try:
        yield
    except PrunusError:
        raise
    except Exception as error:
        raise PrunusError(f"{problem}: {type(error).__name__}: {error}") from error
