"""From MODEL on the command line to a model in memory."""

from __future__ import annotations

import copy
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from prunus import checkpoint
from prunus.base.errors import PrunusError
from prunus.base.inputs import Call, Inputs
from prunus.base.state import count_parameters
from prunus.cli.factories import call_factory, is_factory
from prunus.cli.options import MODEL_FORMS, ModelOptions
from prunus.libraries.base import Library, Preprocessing, Recipe
from prunus.libraries.empty import skeleton
from prunus.libraries.files import Location, read_json
from prunus.libraries.registry import LIBRARIES, library_of

Weights = Literal["stored", "random", "none"]

SMALL_MODEL = 150_000_000
FACTORY_AT_FOLDER = re.compile(r"(?P<factory>.+\.py:\w+)@(?P<folder>.+)")
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass
class Opened:
    """A model in evaluation mode, and what came with it."""

    name: str
    model: nn.Module
    own_example: Any = None
    """What a factory returned beside the model."""

    @cached_property
    def preprocessing(self) -> Preprocessing:
        try:
            return library_of(self.model).preprocessing(self.model)
        except PrunusError:
            raise
        except Exception as error:
            raise PrunusError(
                f"Could not load the tokenizer or processor of {self.name}: {error}"
            ) from error

    @property
    def on_meta(self) -> bool:
        return any(parameter.is_meta for parameter in self.model.parameters())

    def place(self, inputs: Inputs) -> Inputs:
        """The inputs on the model's device and, where they are floats, in its dtype."""
        floats = (p for p in self.model.parameters() if p.is_floating_point())
        weight = next(floats, torch.empty(0))

        def move(tensor: Tensor) -> Tensor:
            return tensor.to(weight) if tensor.is_floating_point() else tensor.to(weight.device)

        return inputs.map(move)

    def adopt(self, call: Call) -> Call:
        """``place``, for a call that may be a function instead."""
        return self.place(call) if isinstance(call, Inputs) else call


def open_model(
    name: str,
    options: ModelOptions | None = None,
    *,
    config_only: bool = False,
    dense: nn.Module | None = None,
) -> Opened:
    """Load MODEL. A factory and a folder that prunus saved always come with their weights.

    ``config_only`` builds a large model on the meta device, and gives a small one random weights.
    A copy of ``dense`` takes the weights of a saved model that no library can rebuild.
    """
    options = options or ModelOptions()
    target = parse_device(options.device)
    precision = parse_dtype(options.dtype) if options.dtype else None
    if precision is not None and not precision.is_floating_point:
        raise PrunusError(f"--dtype must be float32, bfloat16 or float16, not {options.dtype}.")
    weights: Weights = "random" if options.random_weights else "none" if config_only else "stored"
    torch.manual_seed(0)
    location, example = Location(os.path.expanduser(name), options.subfolder), None
    if match := FACTORY_AT_FOLDER.fullmatch(name):
        model, example = _from_factory(match["factory"])
        checkpoint.load(match["folder"], model)
    elif is_factory(name):
        model, example = _from_factory(name)
    elif folder := _saved_folder(location):
        rebuilds = checkpoint.Manifest.read(folder).dense is not None
        model = checkpoint.load(folder, None if rebuilds else copy.deepcopy(dense))
    else:
        model = _from_library(name, location, weights)
    opened = Opened(name, model.eval(), example)
    # diffusers' own ``to`` only adds a warning.
    nn.Module.to(model, device="meta" if opened.on_meta else target, dtype=precision)
    return opened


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


def _saved_folder(location: Location) -> Path | None:
    """--subfolder is for a pipeline. A component that was saved by itself has no use for it."""
    folders = Path(location.name, location.subfolder), Path(location.name)
    saved = (folder for folder in folders if (folder / checkpoint.MANIFEST).is_file())
    return next(saved, None) if location.is_folder else None


def _from_factory(name: str) -> tuple[nn.Module, Any]:
    made = call_factory(name)
    model, example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise PrunusError(
            f"{name} returned a {type(model).__name__}. "
            "It must return a torch.nn.Module, or a pair of a module and an example."
        )
    return model, example


def _from_library(name: str, location: Location, weights: Weights) -> Any:
    prefix, colon, rest = name.partition(":")
    source: Location | None = None
    if colon and prefix.lower() in ("torchvision", "timm"):
        library = LIBRARIES[prefix.lower()]
        recipe: Recipe = {"name": rest.lower(), "arguments": {}, "settings": {}}
    else:
        source = location
        library, recipe = _identify(location)
    try:
        model = _instantiate(library, recipe, source, weights)
    except PrunusError:
        raise
    except Exception as error:
        raise PrunusError(
            f"{library.name} could not load {name}: {type(error).__name__}: {error}"
        ) from error
    if source:
        library.came_from(model, source)
    return model


def _instantiate(
    library: Library, recipe: Recipe, source: Location | None, weights: Weights
) -> Any:
    if weights == "stored":
        return library.pretrained(recipe, source)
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
    if index := Location(location.name).file("model_index.json"):
        parts = (name for name in read_json(index) if not name.startswith("_"))
        names = [name for name in parts if Location(location.name, name).has("config.json")]
        raise PrunusError(
            f"{location.name} is a pipeline. Pick a model with --subfolder: {', '.join(names)}."
        )
    if location.is_folder:
        raise PrunusError(f"{location} holds no config.json. MODEL is: {MODEL_FORMS}")
    raise PrunusError(
        f"{location} is no folder, and no Hub model that can be reached from here (check the "
        f"name, the connection and your access). MODEL is: {MODEL_FORMS}"
    )
