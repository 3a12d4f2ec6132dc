"""Ultralytics: the network in a ``YOLO``, and training that keeps it pruned.

Its trainers build every model anew from a yaml, which cannot state the widths of a pruned one.
"""

from __future__ import annotations

import copy
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from prunus.base.attributes import Attribute
from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.base.holders import holders_of, instances_of
from prunus.base.inputs import Inputs
from prunus.base.state import named_tensors
from prunus.base.support import unwrap
from prunus.libraries.base import Library, Preprocessing, explaining
from prunus.surgery import History, SetAttribute, Surgery, history
from prunus.surgery.checks import outputs

# Building from the yaml fails on this name of a layer, and the error shows it.
NO_SUCH_LAYER = (
    "This model was pruned, and training would build the dense one again. "
    "Call prunus.keep_pruned(model) before model.train()"
)
DENSE_YAML = "prunus_dense"
PADDING = (114, 114, 114)


class Ultralytics(Library):
    name = "ultralytics"

    def owns(self, model: nn.Module) -> bool:
        return isinstance(model, require("ultralytics.nn.tasks").BaseModel)

    def network(self, holder: Any) -> nn.Module | None:
        if not _is_wrapper(holder):
            return None
        if not isinstance(holder.model, nn.Module):
            raise PrunusError(f"{holder.model} is an exported model. Load the .pt file instead.")
        return holder.model

    def example(self, model: Any) -> Inputs | None:
        return Inputs(torch.rand(1, model.yaml.get("channels", 3), *_image_size(model)))

    def preprocessing(self, model: Any) -> Preprocessing:
        network = model.model if _is_wrapper(model) else model
        names = dict(getattr(network, "names", {}))
        labels = {str(name).lower(): index for index, name in names.items()}
        return Preprocessing(images=partial(_batch, network), labels=labels)

    def follow_cut(self, model: nn.Module) -> None:
        for network in filter(self.owns, model.modules()):
            _mend_halves(network)
            _refuse_rebuilding(network)
            for wrapper in filter(_is_wrapper, holders_of(network)):
                keep_pruned(wrapper)

    def averages(self, model: nn.Module) -> list[Any]:
        if not self.owns(model):
            return []
        trainers = instances_of(require("ultralytics.engine.trainer").BaseTrainer)
        running = [each for each in trainers if getattr(each, "ema", None)]
        return [each.ema for each in running if unwrap(each.model) is model]


def keep_pruned(model: Any) -> None:
    """Have ``model.train`` train the pruned network, and not a dense one built from its yaml.

    Pruning does this by itself. Call it on a pruned model that was loaded from a ``.pt`` file.

    Args:
        model: A ``YOLO``, or another of Ultralytics' models.
    """
    if not _is_wrapper(model):
        raise PrunusError(f"keep_pruned takes a YOLO, not a {type(model).__name__}.")
    vars(model)["train"] = _PrunedTraining(model)
    model.predictor = None  # it holds a copy of the network as it was


class _PrunedTraining:
    """``YOLO.train``, with a trainer that cuts the model it builds."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper

    def __call__(self, trainer: Any = None, **options: Any) -> Any:
        wrapper = self.wrapper
        if isinstance(trainer, bool):  # as a parent module calls it, to set the mode
            wrapper.model.train(trainer)
            return wrapper
        if history(wrapper.model) != History():
            trainer = _cutting(trainer or wrapper.task_map[wrapper.task]["trainer"], wrapper.model)
        return type(wrapper).train(wrapper, trainer, **options)


def _cutting(trainer: Any, pruned: Any) -> type:
    class PrunedTrainer(trainer):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            if self.world_size > 1:
                raise PrunusError(
                    "For several GPUs, Ultralytics starts processes that build the dense model. "
                    "Train a pruned model on one device."
                )

        def get_model(self, cfg: Any = None, weights: Any = None, verbose: bool = True) -> Any:
            # Weights from elsewhere, such as those of a run that is resumed, bring their cuts.
            source = weights if weights is not None and history(weights) != History() else pruned
            dense = source.yaml.get(DENSE_YAML, source.yaml)
            model = super().get_model(copy.deepcopy(dense), None, False)
            with explaining("The pruned model cannot be trained. Prune one that was not fused"):
                _cut_alike(model, history(source))
            if self.args.pretrained is not False:
                model.load(source, verbose)
            _refuse_rebuilding(model)
            return model

    return PrunedTrainer


def _cut_alike(model: Any, edits: History) -> None:
    """Widths that follow the number of classes stay whole, where the data has another number."""
    with Surgery(model) as surgery:
        surgery.apply(edits.restructurings)
        shapes = {name: tensor.shape for name, tensor in named_tensors(model).items()}
        slices = [edit for edit in edits.slices if edit.tensor not in edits.optional]
        surgery.apply(edit for edit in slices if shapes[edit.tensor][edit.dim] == edit.size)
        for edit in edits.attributes:
            with suppress(PrunusError):
                surgery.apply([edit])
        side = 2 * int(model.stride.max())
        outputs(model, Inputs(torch.zeros(1, model.yaml.get("channels", 3), side, side)))


def _mend_halves(network: nn.Module) -> None:
    """The exporter switches these blocks to code that reads ``c``, which no other run reads."""
    with Surgery(network) as surgery:
        for name, module in network.named_modules():
            block: Any = module
            if hasattr(block, "forward_split") and hasattr(block, "c"):
                half = len(block.cv1.conv.weight) // 2
                if half != block.c:
                    surgery.apply([SetAttribute(Attribute(name, ("c",)), block.c, half)])


def _refuse_rebuilding(network: Any) -> None:
    """A ``.pt`` file may be trained where nobody calls ``keep_pruned``. That must not pass."""
    if DENSE_YAML not in network.yaml and history(network) != History():
        yaml = copy.deepcopy(network.yaml)
        yaml["backbone"][0][2] = NO_SUCH_LAYER
        network.yaml = yaml | {DENSE_YAML: network.yaml}


def _is_wrapper(item: Any) -> bool:
    return isinstance(item, require("ultralytics.engine.model").Model)


def _image_size(network: Any) -> tuple[int, int]:
    settings = getattr(network, "args", {})
    size = (settings if isinstance(settings, dict) else vars(settings)).get("imgsz", 640)
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def _batch(network: Any, images: list[Any]) -> Inputs:
    """As the library's predictors do: a classifier gets a crop, the others a padded picture."""
    operations, size = require("PIL.ImageOps"), _image_size(network)[::-1]
    if getattr(network, "task", None) == "classify":
        fitted = [operations.fit(image, size) for image in images]
    else:
        fitted = [operations.pad(image, size, color=PADDING) for image in images]
    mode = "L" if network.yaml.get("channels") == 1 else "RGB"
    pixels = np.stack([np.atleast_3d(image.convert(mode)) for image in fitted])
    return Inputs(torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255)
