"""diffusers: whole pipelines, their folders, and what they ask of their denoiser."""

from __future__ import annotations

import inspect
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.base.inputs import Inputs
from prunus.libraries.files import Location, is_file_name, read_json
from prunus.surgery import History, history

INDEX = "model_index.json"
DENOISERS = ("unet", "transformer", "prior", "decoder")
STEPS = 8
"""The most for one prompt. The scheduler spreads them over all of its timesteps."""


def is_pipeline(item: Any) -> bool:
    return not isinstance(item, nn.Module) and hasattr(type(item), "components")


def denoiser(pipeline: Any) -> nn.Module | None:
    found = (getattr(pipeline, name, None) for name in DENOISERS)
    return next((each for each in found if isinstance(each, nn.Module)), None)


def draws_unprompted(pipeline: Any) -> bool:
    """Whether it is only a denoiser of pixels and its scheduler, and so takes no conditions."""
    scheduler = getattr(pipeline, "scheduler", None)
    return set(pipeline.components) == {"unet", "scheduler"} and hasattr(scheduler, "add_noise")


def noised(pipeline: Any, pixels: Tensor) -> Inputs:
    """The denoiser's arguments for these pictures, each at a timestep of its own."""
    generator = torch.Generator().manual_seed(int(pixels.abs().sum() * 1000))
    scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config)  # with all steps
    places = torch.randint(len(scheduler.timesteps), pixels.shape[:1], generator=generator)
    steps = scheduler.timesteps[places]
    noisy = scheduler.add_noise(pixels, torch.randn(pixels.shape, generator=generator), steps)
    return Inputs(sample=noisy, timestep=steps)


def denoiser_calls(pipeline: Any, prompts: list[str]) -> list[Inputs]:
    """Run the pipeline, and keep the denoiser's arguments at each step."""
    takes, network = inspect.signature(pipeline.__call__).parameters, denoiser(pipeline)
    assert network is not None
    if "prompt" not in takes:
        raise PrunusError(f"{type(pipeline).__name__} takes no prompts. Pass batches as the data.")
    steps = takes["num_inference_steps"].default if "num_inference_steps" in takes else None
    wanted = {
        "prompt": prompts,
        "num_inference_steps": min(steps or STEPS, STEPS),
        "output_type": "latent",
        "generator": torch.Generator().manual_seed(sum("".join(prompts).encode())),
    }
    calls = []

    def keep(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(Inputs(*args, **kwargs).map(torch.clone))

    with network.register_forward_pre_hook(keep, with_kwargs=True):
        pipeline(**{name: value for name, value in wanted.items() if name in takes})
    return calls


def write_rest(pipeline: Any, written: Collection[str], folder: Path) -> None:
    for name, component in pipeline.components.items():
        if component is None or name in written:
            continue
        if isinstance(component, nn.Module) and history(component) != History():
            raise PrunusError(
                f"{name} was pruned, and no library can build its class. Save it by itself."
            )
        component.save_pretrained(folder / name)
    index = json.loads(pipeline.to_json_string())
    index.pop("_name_or_path", None)
    (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def components(location: Location) -> dict[str, tuple[str, str]]:
    """The library and the class of each. Code that comes with the folder is refused."""
    found = {}
    for name, entry in _index(location).items():
        if name.startswith("_") or not isinstance(entry, list) or len(entry) != 2 or not entry[0]:
            continue
        library, cls = map(str, entry)
        is_own = library in ("diffusers", "transformers") or _is_pipelines_package(library)
        if not is_file_name(name) or not is_own or location.child(name).has(f"{library}.py"):
            raise PrunusError(
                f"The component {name!r} of {location} comes from {library!r}, and prunus runs no "
                "code that comes with a model. Load the pipeline yourself."
            )
        found[name] = library, cls
    return found


def assemble(location: Location, parts: dict[str, nn.Module]) -> Any:
    diffusers, name = require("diffusers"), _index(location).get("_class_name")
    cls = getattr(diffusers, name, None) if isinstance(name, str) else None
    if not isinstance(cls, type) or not issubclass(cls, diffusers.DiffusionPipeline):
        raise PrunusError(f"diffusers has no pipeline {name!r}. Upgrade it, or load it yourself.")
    dtypes = [part.dtype for key, part in parts.items() if key in DENOISERS]
    return getattr(diffusers, str(name)).from_pretrained(
        location.name,
        revision=location.revision,
        dtype=dtypes[0] if dtypes else None,
        use_safetensors=True,
        **parts,
    )


def _index(location: Location) -> dict[str, Any]:
    file = location.file(INDEX)
    return read_json(file) if file else {}


def _is_pipelines_package(name: str) -> bool:
    """A pipeline's own components, such as a safety checker, are named by its package."""
    return name.isidentifier() and Path(require("diffusers.pipelines").__path__[0], name).is_dir()
