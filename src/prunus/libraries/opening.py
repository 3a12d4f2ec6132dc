"""From a model's name to the model in memory, by way of its library."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.inputs import Call, Inputs
from prunus.base.state import count_parameters
from prunus.libraries.base import Library, Preprocessing, Recipe, explaining
from prunus.libraries.empty import skeleton
from prunus.libraries.factories import call_factory
from prunus.libraries.files import Location, read_json
from prunus.libraries.registry import LIBRARIES, library_of, network_of
from prunus.libraries.stock.casting import cast

Weights = Literal["stored", "random", "none"]

SMALL_MODEL = 150_000_000
MODEL_FORMS = (
    "A Hub id[@REVISION] or folder (transformers, diffusers, timm, or saved by prunus), "
    "torchvision:NAME, timm:NAME or file.py:factory."
)
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass
class Opened:
    """A model in evaluation mode, and what came with it."""

    name: str
    model: nn.Module
    own_example: Any = None
    """What a factory returned beside the model."""
    holder: Callable[[], Any] | None = None
    """Gives the object that holds the model and knows how its data is prepared, or None."""

    @cached_property
    def preprocessing(self) -> Preprocessing:
        with explaining(f"Could not load the tokenizer or processor of {self.name}"):
            holder = self.holder() if self.holder else None
            holder = self.model if holder is None else holder
            return library_of(holder).preprocessing(holder)

    @property
    def on_meta(self) -> bool:
        return any(parameter.is_meta for parameter in self.model.parameters())

    def place(self, call: Call) -> Call:
        """The call with its inputs on the model's device, and floats in the model's dtype."""
        floats = (p for p in self.model.parameters() if p.is_floating_point())
        weight = next(floats, torch.empty(0))

        def move(tensor: Tensor) -> Tensor:
            return tensor.to(weight) if tensor.is_floating_point() else tensor.to(weight.device)

        return call.map(move) if isinstance(call, Inputs) else call


def parse_device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text.lower()).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PrunusError(f"Cannot use --device {text}: {error}") from error


def parse_dtype(text: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    dtype = vars(torch).get(DTYPES.get(name, name))
    if not isinstance(dtype, torch.dtype):
        raise PrunusError(f"{text!r} is no dtype. Use float32, bfloat16, float16, int64 or bool.")
    return dtype


def from_factory(name: str) -> Opened:
    made = call_factory(name)
    model, example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(network_of(model), nn.Module):
        raise PrunusError(
            f"{name} returned a {type(model).__name__}. "
            "It must return a torch.nn.Module, or a pair of a module and an example."
        )
    return Opened(name, network_of(model), example, lambda: model)


def names_an_architecture(name: str) -> bool:
    return name.lower().startswith(("torchvision:", "timm:"))


def from_library(name: str, location: Location, weights: Weights, dtype: torch.dtype | None) -> Any:
    prefix, _, rest = name.partition(":")
    source: Location | None = None
    if names_an_architecture(name):
        library = LIBRARIES[prefix.lower()]
        recipe: Recipe = {"name": rest.lower(), "arguments": {}, "settings": {}}
    else:
        source = location
        library, recipe = _identify(location)
    with explaining(f"{library.name} could not load {name}"):
        if weights == "stored":
            model = library.pretrained(recipe, source, dtype)
        else:
            model = _untrained(library, recipe, weights)
            if dtype:
                cast(model, dtype)
    if source:
        library.came_from(model, replace(source, download=weights == "stored"))
    return model


def _untrained(library: Library, recipe: Recipe, weights: Weights) -> Any:
    if weights == "none":
        model = skeleton(library, recipe)
        if count_parameters(model) > SMALL_MODEL:
            return model
    return library.build(recipe)


def _identify(location: Location) -> tuple[Library, Recipe]:
    if path := location.file("config.json"):
        config = read_json(path)
        for library in LIBRARIES.values():
            if recipe := library.recipe_from_config(config):
                return library, recipe
        raise PrunusError(
            f"The config.json of {location} is not one of transformers, diffusers or timm. "
            "Build the model in a Python file, and pass file.py:factory."
        )
    if index := location.root.file("model_index.json"):
        parts = (name for name in read_json(index) if not name.startswith("_"))
        names = [name for name in parts if location.child(name).has("config.json")]
        raise PrunusError(
            f"{location.name} is a pipeline. Pick a model with --subfolder: {', '.join(names)}."
        )
    if location.is_folder:
        raise PrunusError(
            f"{location} holds no prunus.json and no config.json. MODEL is: {MODEL_FORMS}"
        )
    raise PrunusError(
        f"{location} is no folder, and no Hub model that can be reached from here (check the "
        f"name, the connection and your access). MODEL is: {MODEL_FORMS}"
    )
