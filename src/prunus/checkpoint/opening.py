"""``prunus.load``: a model by any of its names, alone or in its library's object."""

from __future__ import annotations

import copy
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.stream.paging import paging
from prunus.base.stream.state import current_stream
from prunus.checkpoint.loading import fetch, load_saved
from prunus.checkpoint.manifest import MANIFEST, Manifest
from prunus.libraries import opening
from prunus.libraries.base import Library, explaining
from prunus.libraries.factories import is_factory
from prunus.libraries.files import HUB_ID, Location
from prunus.libraries.registry import LIBRARIES, library_of, network_of
from prunus.libraries.stock.casting import cast
from prunus.libraries.stock.guard import guard_saving
from prunus.surgery import Surgery

FACTORY_AT_FOLDER = re.compile(r"(?P<factory>.+\.py:\w+)@(?P<folder>.+)")
IN_ONE_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"


@contextmanager
def _paged() -> Iterator[None]:
    """transformers would convert weights in threads of its own, where nothing pages them."""
    with ExitStack() as stack:
        if current_stream() and IN_ONE_THREAD not in os.environ:
            os.environ[IN_ONE_THREAD] = "1"
            stack.callback(os.environ.pop, IN_ONE_THREAD)
        stack.enter_context(paging())
        yield


@_paged()
def load(folder: str | os.PathLike[str], model: Any = None) -> Any:
    """Load what ``prunus.save`` wrote, or a dense model. Nothing is unpickled, imported or run.

    A folder of sentence-transformers gives that library's model, and one of a pipeline a pipeline.

    Args:
        folder: A folder, a Hub id as ``owner/name`` or ``owner/name@revision``, ``timm:NAME`` or
            ``torchvision:NAME``.
        model: A freshly built dense model, which is resized in place and returned. Without it,
            the model's library rebuilds it, on the CPU and in evaluation mode.
    """
    name = os.fspath(folder)
    if model is None and opening.names_an_architecture(name):
        return opening.from_library(name, Location(name), "stored", None).eval()
    location = Location.parse(name)
    # A mistyped path must not become a request to the Hub.
    is_hub_id = isinstance(folder, str) and HUB_ID.fullmatch(location.name)
    if not location.is_folder and (not is_hub_id or Path(location.name).parent.exists()):
        raise PrunusError(f"{name} is not a folder. Pass a folder that prunus.save wrote.")
    if model is not None:
        _load_into(location, model)
        return model
    library = _library_of_folder(location)
    return _assemble(library, location, {}) if library else _open_part(location)


@_paged()
def open_model(
    name: str,
    *,
    subfolder: str = "",
    device: str = "cpu",
    dtype: str | None = None,
    weights: opening.Weights = "stored",
    dense: nn.Module | None = None,
) -> opening.Opened:
    """One network. A factory and a folder that prunus saved always come with their weights.

    With weights "none", a large model is on the meta device and a small one has random weights.
    A copy of ``dense`` takes the weights of a saved model that no library can rebuild.
    """
    target = opening.parse_device(device)
    precision = opening.parse_dtype(dtype) if dtype else None
    if precision is not None and not precision.is_floating_point:
        raise PrunusError(f"--dtype must be float32, bfloat16 or float16, not {dtype}.")
    torch.manual_seed(0)
    match = FACTORY_AT_FOLDER.fullmatch(name)
    if match or is_factory(name):
        if subfolder or weights == "random":
            warnings.warn(f"--subfolder and --random-weights do not apply to {name}.", stacklevel=2)
        opened = opening.from_factory(match["factory"] if match else name)
        opened.name = name
        if match:
            load(match["folder"], opened.model)
        if precision:
            cast(opened.model, precision)
    else:
        location = Location.parse(name, subfolder)
        # --subfolder is for a pipeline. A component that was saved by itself has no use for it.
        if subfolder and not location.has(MANIFEST) and location.root.has(MANIFEST):
            location = location.root
        opened = opening.Opened(name, _open_part(location, weights, precision, dense))
        opened.holder = partial(_holder, location, opened.model) if location.subfolder else None
    # diffusers' own ``to`` only adds a warning.
    nn.Module.to(opened.model.eval(), device="meta" if opened.on_meta else target)
    return opened


def _open_part(
    location: Location,
    weights: opening.Weights = "stored",
    dtype: torch.dtype | None = None,
    dense: nn.Module | None = None,
) -> Any:
    if not location.has(MANIFEST):
        name = location.name if opening.names_an_architecture(location.name) else str(location)
        return opening.from_library(name, location, weights, dtype).eval()
    if weights == "random":
        warnings.warn(f"--random-weights does not apply to {location}.", stacklevel=2)
    rebuilds = Manifest.read(fetch(location)).dense is not None
    model = load_saved(location, None if rebuilds else copy.deepcopy(dense))
    if dtype:
        cast(model, dtype)
    return model


def _library_of_folder(location: Location) -> Library | None:
    several = (library for library in LIBRARIES.values() if library.index_file)
    return next((library for library in several if location.has(library.index_file)), None)


def _assemble(library: Library, location: Location, given: dict[str, nn.Module]) -> Any:
    """The parts that are not given are loaded, in the dtype of those that are."""
    dtype = next((next(part.parameters()).dtype for part in given.values()), None)
    names = [name for name in library.part_names(location) if name not in given]
    parts = {name: _open_part(location.child(name), dtype=dtype) for name in names}
    with explaining(f"{library.name} could not load {location}"):
        holder = library.assemble(location, parts | given)
    if isinstance(holder, nn.Module):
        guard_saving(holder)
    return holder


def _holder(location: Location, model: nn.Module) -> Any:
    """The pipeline around a component, if that is the network which the pipeline's data is for."""
    library = _library_of_folder(location.root)
    if library is None or location.subfolder not in library.network_names:
        return None
    holder = _assemble(library, location.root, {location.subfolder: model})
    return holder.to(next(model.parameters()).device) if network_of(holder) is model else None


def _load_into(location: Location, holder: Any) -> None:
    library = library_of(holder)
    parts = library.parts(holder)
    if not parts or not location.has(library.index_file):
        load_saved(location, network_of(holder))
        return
    with ExitStack() as transactions:  # if one part does not fit, none changes
        for name, part in parts.items():
            transactions.enter_context(Surgery(part))
            load_saved(location.child(name), part)
        with explaining(f"{location} does not fit the model"):
            library.fill_rest(holder, location)
