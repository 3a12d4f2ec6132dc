"""What the commands say while they load a model, its example and its data."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from prunus.base.errors import PrunusError
from prunus.base.inputs import Call, Inputs
from prunus.base.stream.state import current_stream
from prunus.cli.options import DataOptions, ModelOptions
from prunus.cli.output import OnProgress, note
from prunus.libraries.data.batches import read_data, sampled_text
from prunus.libraries.examples import FORM, make_example
from prunus.libraries.opening import Opened
from prunus.libraries.transformers_inputs import is_causal
from prunus.surgery.checks import outputs


def open_with_example(
    name: str, options: ModelOptions, progress: OnProgress, config_only: bool = False
) -> tuple[Opened, Call]:
    progress("Loading", 0, 1)
    opened = options.open(name, config_only=config_only)
    example = make_example(opened, options.inputs)
    progress("Loading", 1, 1)
    return opened, example


def calibration(
    opened: Opened, example: Call, options: DataOptions, progress: OnProgress
) -> list[Call] | None:
    """Batches to calibrate on. With no path, only a language model gets any: it writes them."""
    if options.path is not None:
        return [batch.call for batch in read_data(opened, example, options)]
    if not is_causal(opened.model):
        return None
    if current_stream():  # each token would read the whole model
        raise PrunusError("--stream needs --data, or else --no-calibration.")
    note("No --data was given, so the model writes its own calibration text.")
    return [batch.call for batch in sampled_text(opened, options, progress)]


def describe(example: Call) -> dict[str, list[int]]:
    """The shape of each tensor argument, by name or position."""
    if not isinstance(example, Inputs):
        return {}
    arguments = {str(index): value for index, value in enumerate(example.args)} | example.kwargs
    return {name: list(x.shape) for name, x in arguments.items() if isinstance(x, Tensor)}


@contextmanager
def with_input_advice(opened: Opened, example: Call) -> Iterator[None]:
    """If the block fails and the model itself rejects the example, say how to give another one."""
    try:
        yield
    except PrunusError as error:
        try:
            outputs(opened.model, example)
        except Exception:
            advice = f"The example was {describe(example)}. Give another with --input, {FORM}."
            if opened.on_meta:
                advice += " If it cannot run on meta, pass --weights or --random-weights."
            raise PrunusError(f"{error}\n{advice}") from error
        raise


def shapes_text(described: dict[str, list[int]]) -> str:
    return ", ".join("x".join(map(str, shape)) for shape in described.values())
