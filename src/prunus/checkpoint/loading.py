"""Load one model from a folder that prunus saved."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.state import misfit, named_tensors, shapes_of
from prunus.base.support import require_supported, unwrap
from prunus.checkpoint import tensors
from prunus.checkpoint.manifest import MANIFEST, Manifest
from prunus.checkpoint.quantized import put_together
from prunus.libraries.base import Library, explaining
from prunus.libraries.empty import build_empty, transient_tensors
from prunus.libraries.files import Location
from prunus.libraries.registry import LIBRARIES, library_of
from prunus.libraries.stock.guard import guard_saving
from prunus.surgery import Quantize


def load_saved(location: Location, model: nn.Module | None = None) -> nn.Module:
    """A folder with a manifest. Without a dense ``model`` to resize, its library builds one."""
    path = fetch(location)
    manifest = Manifest.read(path)
    values = _read_values(path, manifest)
    quantized = put_together(values, manifest.quantized, path)
    if model is None:
        model = _rebuild(path, manifest)
    require_supported(unwrap(model))
    with _fitting(path, manifest), manifest.edits.replay(model) as surgery:
        shapes = {name: torch.empty(x.shape, device="meta") for name, x in quantized.items()}
        _require_match(surgery.model, values | shapes, manifest)
        surgery.apply(Quantize(name, parts) for name, parts in quantized.items())
        tensors.fill(surgery.model, values)
    guard_saving(unwrap(model))
    origin = Location(str(path.resolve())) if location.is_folder else location
    library_of(unwrap(model)).came_from(unwrap(model), origin)
    return model


def fetch(location: Location) -> Path:
    """The folder on this machine. Of a Hub repository, the manifest and the weights are there."""
    manifest = location.file(MANIFEST)
    if manifest is None:
        return Path(location.name, location.subfolder)
    listed = Manifest.read(manifest.parent)
    for name in listed.files + listed.plain_files:
        location.file(name)
    return manifest.parent


def _read_values(path: Path, manifest: Manifest) -> dict[str, Tensor]:
    manifest.require_intact(path)
    values = tensors.read(path / name for name in manifest.files)
    if manifest.plain is None:
        return values
    weights = tensors.read(path / name for name in manifest.plain_files)
    if manifest.quantized:
        return weights | values
    # A library may store weights under other names, and in other layouts, than its models use.
    with _building(path, manifest) as library:
        return tensors.as_stored(library.read_plain(manifest.plain, weights), weights) | values


def _rebuild(path: Path, manifest: Manifest) -> nn.Module:
    if manifest.dense is None:
        raise PrunusError(
            f"{path} holds a {manifest.model_class}, which prunus cannot build by itself. Build "
            "the dense model and call prunus.load(folder, model=...). "
            f"On the command line, write file.py:factory@{path}."
        )
    with _building(path, manifest) as library:
        return build_empty(library, manifest.dense)


@contextmanager
def _building(path: Path, manifest: Manifest) -> Iterator[Library]:
    if manifest.library not in LIBRARIES:
        raise PrunusError(
            f"{path} names {manifest.library!r}, and prunus builds models only with "
            f"{', '.join(LIBRARIES)}. Pass a freshly built model as model=."
        )
    advice = f". The folder is damaged, or needs another version of {manifest.library}."
    with explaining(f"{manifest.library} cannot build the model in {path}", advice):
        yield LIBRARIES[manifest.library]


@contextmanager
def _fitting(path: Path, manifest: Manifest) -> Iterator[None]:
    try:
        yield
    except (PrunusError, TypeError, RuntimeError) as error:
        raise PrunusError(
            f"{path} does not fit the model. {error}. It needs a freshly built, unpruned "
            f"{manifest.model_class} like the one that was pruned. Nothing was changed."
        ) from error


def _require_match(model: nn.Module, values: Mapping[str, Tensor], manifest: Manifest) -> None:
    own, may_differ = named_tensors(model), transient_tensors(model).union(manifest.transient)
    may_differ -= {name for name, tensor in own.items() if tensor.is_meta}
    names = [name for name in own | dict(values) if name not in may_differ]
    if problem := misfit(names, shapes_of(own), shapes_of(values)):
        raise PrunusError(f"This was made for another model: {problem} in the folder")
