"""torchvision: models by name, and their image transforms."""

from __future__ import annotations

import difflib
import inspect
from typing import Any

import torch
from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.base.inputs import Inputs
from prunus.libraries.base import Library, Preprocessing, Recipe
from prunus.libraries.files import Location
from prunus.libraries.patches import torchvision_without_download

# A torchvision model does not know its own name, so the recipe that built it stays on it.
RECIPE = "_prunus_recipe"


class Torchvision(Library):
    name = "torchvision"

    def owns(self, model: nn.Module) -> bool:
        return hasattr(model, RECIPE)

    def recipe(self, model: nn.Module) -> Recipe | None:
        return dict(getattr(model, RECIPE))

    def build(self, recipe: Recipe) -> Any:
        builder = _builder(recipe["name"])
        if recipe.get("pretrained"):
            with torchvision_without_download():
                model = builder(weights="DEFAULT")
        else:
            # Detectors and segmenters download their backbone's weights unless told not to.
            takes = inspect.signature(builder).parameters
            model = builder(**{name: None for name in takes if name.startswith("weights")})
        setattr(model, RECIPE, recipe)
        return model

    def pretrained(
        self, recipe: Recipe, location: Location | None, dtype: torch.dtype | None
    ) -> Any:
        try:
            model = _builder(recipe["name"])(weights="DEFAULT", progress=False)
        except OSError as error:
            raise PrunusError(
                f"Could not download the weights of torchvision:{recipe['name']} ({error}). "
                "Check the connection, or pass --random-weights to go on without them."
            ) from error
        setattr(model, RECIPE, recipe | {"pretrained": True})
        return model.to(dtype=dtype)

    def example(self, model: nn.Module) -> Inputs | None:
        task = type(model).__module__.split(".")[2]
        size = getattr(_weights(model).transforms(), "crop_size", [224])[0]
        if task == "detection":
            return Inputs([torch.rand(3, 320, 320)])
        if task == "optical_flow":
            return Inputs(torch.randn(1, 3, 128, 128), torch.randn(1, 3, 128, 128))
        frames = [16] if task == "video" else []
        return Inputs(torch.randn(1, 3, *frames, size, size))

    def preprocessing(self, model: nn.Module) -> Preprocessing:
        task, weights = type(model).__module__.split(".")[2], _weights(model)
        if task in ("video", "optical_flow"):
            return Preprocessing()
        transform = weights.transforms()

        def images(batch: list[Any]) -> Inputs:
            if task == "segmentation":  # its transform keeps each picture's proportions
                batch = [require("PIL.ImageOps").fit(i, transform.resize_size * 2) for i in batch]
            tensors = [transform(image.convert("RGB")) for image in batch]
            return Inputs(tensors if task == "detection" else torch.stack(tensors))

        names = weights.meta.get("categories", [])
        return Preprocessing(images=images, labels={n.lower(): i for i, n in enumerate(names)})


def _builder(name: str) -> Any:
    models = require("torchvision.models")
    names = [known for known in models.list_models() if not known.startswith("quantized_")]
    if name not in names:
        near = ", ".join(difflib.get_close_matches(name, names, cutoff=0))
        raise PrunusError(f"torchvision has no model {name!r}. The nearest names are: {near}.")
    return models.get_model_builder(name)


def _weights(model: nn.Module) -> Any:
    return require("torchvision.models").get_model_weights(getattr(model, RECIPE)["name"]).DEFAULT
