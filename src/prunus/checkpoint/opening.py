"""Open a model by any of its names: a factory, a folder that prunus saved, or a library's."""

from __future__ import annotations

import copy
import os
import re
from pathlib import Path

import torch
from torch import nn

from prunus.base.errors import PrunusError
from prunus.checkpoint.loading import load
from prunus.checkpoint.manifest import MANIFEST, Manifest
from prunus.libraries import opening
from prunus.libraries.factories import is_factory
from prunus.libraries.files import Location
from prunus.libraries.stock.casting import cast

FACTORY_AT_FOLDER = re.compile(r"(?P<factory>.+\.py:\w+)@(?P<folder>.+)")


def open_model(
    name: str,
    *,
    subfolder: str = "",
    device: str = "cpu",
    dtype: str | None = None,
    weights: opening.Weights = "stored",
    dense: nn.Module | None = None,
) -> opening.Opened:
    """A factory and a folder that prunus saved always come with their weights.

    With weights "none", a large model is on the meta device and a small one has random weights.
    A copy of ``dense`` takes the weights of a saved model that no library can rebuild.
    """
    target = opening.parse_device(device)
    precision = opening.parse_dtype(dtype) if dtype else None
    if precision is not None and not precision.is_floating_point:
        raise PrunusError(f"--dtype must be float32, bfloat16 or float16, not {dtype}.")
    torch.manual_seed(0)
    location, example = Location(os.path.expanduser(name), subfolder), None
    if match := FACTORY_AT_FOLDER.fullmatch(name):
        model, example = opening.from_factory(match["factory"])
        load(match["folder"], model)
    elif is_factory(name):
        model, example = opening.from_factory(name)
    elif folder := _saved_folder(location):
        rebuilds = Manifest.read(folder).dense is not None
        model = load(folder, None if rebuilds else copy.deepcopy(dense))
    else:
        model = opening.from_library(name, location, weights, precision)
        precision = None
    if precision:
        cast(model, precision)
    opened = opening.Opened(name, model.eval(), example)
    # diffusers' own ``to`` only adds a warning.
    nn.Module.to(model, device="meta" if opened.on_meta else target)
    return opened


def _saved_folder(location: Location) -> Path | None:
    """--subfolder is for a pipeline. A component that was saved by itself has no use for it."""
    folders = Path(location.name, location.subfolder), Path(location.name)
    saved = (folder for folder in folders if (folder / MANIFEST).is_file())
    return next(saved, None) if location.is_folder else None
