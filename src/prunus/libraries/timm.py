"""timm: models by name and arguments, and their image transforms."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import torch
from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.base.inputs import Inputs
from prunus.libraries.base import Library, Preprocessing, Recipe
from prunus.libraries.files import Location

# Arguments and settings that would make timm fetch or read a file.
SOURCE_ARGUMENTS = ("pretrained", "checkpoint", "cache_dir", "model_name", "model_cls")
SOURCE_SETTINGS = {"url", "file", "state_dict", "hf_hub_id", "hf_hub_filename", "source"}


def check_timm_name(name: Any) -> None:
    """Refuse names such as ``hf-hub:...``, which send timm elsewhere for the model."""
    if not isinstance(name, str) or {":", "/"} & set(name) or not require("timm").is_model(name):
        raise PrunusError(
            f"{name!r} is not one of timm's own architectures. Check the name, or upgrade timm."
        )


def check_timm_arguments(arguments: Any) -> None:
    for key in arguments or ():
        if key.startswith(SOURCE_ARGUMENTS):
            raise PrunusError(f"A file may not set timm's argument {key!r}. Remove it.")


class Timm(Library):
    name = "timm"

    def owns(self, model: nn.Module) -> bool:
        return "architecture" in getattr(model, "pretrained_cfg", {})

    def recipe(self, model: Any) -> Recipe | None:
        # Older releases of timm do not record the arguments of create_model.
        recorded = getattr(require("timm.models"), "get_model_args", None)
        arguments = recorded(model) if recorded else {"num_classes": model.num_classes}
        settings = {k: v for k, v in model.pretrained_cfg.items() if k not in SOURCE_SETTINGS}
        recipe = {"name": settings["architecture"], "arguments": arguments, "settings": settings}
        try:
            return dict(json.loads(json.dumps(recipe)))
        except TypeError:  # an argument is a class or a function
            return None

    def recipe_from_config(self, config: dict[str, Any]) -> Recipe | None:
        if "architecture" not in config or "model_type" in config:
            return None
        arguments = {key: config[key] for key in ("num_classes",) if key in config}
        labels = {key: config[key] for key in ("label_names",) if key in config}
        return {
            "name": config["architecture"],
            "arguments": arguments | (config.get("model_args") or {}),
            "settings": config.get("pretrained_cfg", config) | labels,
        }

    def build(self, recipe: Recipe) -> Any:
        return _create(recipe, pretrained=False)

    def pretrained(
        self, recipe: Recipe, location: Location | None, dtype: torch.dtype | None
    ) -> Any:
        if location is None:
            return _create(recipe, pretrained=True).to(dtype=dtype)
        variant = location.variant("model")
        file = str(
            location.file(f"model.{variant}.safetensors" if variant else "model.safetensors")
        )
        return _create(recipe, pretrained=True, file=file, custom_load=False).to(dtype=dtype)

    def example(self, model: Any) -> Inputs | None:
        return Inputs(torch.randn(1, *_data_config(model)["input_size"]))

    def preprocessing(self, model: Any) -> Preprocessing:
        config = _data_config(model)
        transform = require("timm.data").create_transform(**config)
        mode = "L" if config["input_size"][0] == 1 else "RGB"
        names = model.pretrained_cfg.get("label_names")
        names = names if isinstance(names, list | tuple) else ()
        return Preprocessing(
            images=lambda images: Inputs(torch.stack([transform(i.convert(mode)) for i in images])),
            labels={str(name).lower(): index for index, name in enumerate(names)},
        )


def _create(recipe: Recipe, pretrained: bool, **source: Any) -> Any:
    timm = require("timm")
    check_timm_name(recipe["name"])
    check_timm_arguments(recipe["arguments"])
    known = {f.name for f in dataclasses.fields(timm.models.PretrainedCfg)} - SOURCE_SETTINGS
    settings = {k: _tuples(v) for k, v in recipe["settings"].items() if k in known} | source
    arguments = {key: _tuples(value) for key, value in recipe["arguments"].items()}
    return timm.create_model(recipe["name"], pretrained, settings or None, **arguments)


def _data_config(model: nn.Module) -> dict[str, Any]:
    data = require("timm.data")
    resolve = getattr(data, "resolve_input_data_config", data.resolve_model_data_config)
    return dict(resolve(model))


def _tuples(value: Any) -> Any:
    """JSON has no tuples, and timm's models expect them."""
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
