"""diffusers: its models, and example inputs read from their configs."""

from __future__ import annotations

import inspect
import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.extras import require
from prunus.base.inputs import Inputs
from prunus.libraries import diffusers_pipelines as pipelines
from prunus.libraries.base import Configured, Preprocessing, Recipe, check_complete
from prunus.libraries.empty import build_empty
from prunus.libraries.files import Location
from prunus.libraries.transformers import Transformers

PROMPT_WIDTHS = (
    "encoder_hid_dim",
    "caption_channels",
    "joint_attention_dim",
    "text_embed_dim",
    "text_dim",
    "cross_attention_dim",
)
TIME_IDS = 6
TRANSFORMERS = Transformers()


class Diffusers(Configured):
    name = "diffusers"
    config_attribute = "_internal_dict"
    base_class = "ModelMixin"
    index_file = pipelines.INDEX
    network_names = pipelines.DENOISERS

    def network(self, holder: Any) -> nn.Module | None:
        return pipelines.denoiser(holder) if pipelines.is_pipeline(holder) else None

    def recipe(self, model: Any) -> Recipe | None:
        if not self.is_stock(model):
            return None
        config = {key: value for key, value in model.config.items() if not key.startswith("_")}
        return {"class": type(model).__name__, "config": json.loads(json.dumps(config))}

    def recipe_from_config(self, config: dict[str, Any]) -> Recipe | None:
        if "_class_name" not in config:
            return None
        return {"class": config["_class_name"], "config": config}

    def build(self, recipe: Recipe) -> Any:
        config = {key: value for key, value in recipe["config"].items() if not key.startswith("_")}
        return self.model_class(recipe).from_config(config)

    def pretrained(
        self, recipe: Recipe, location: Location | None, dtype: torch.dtype | None
    ) -> Any:
        assert location is not None
        cls = self.model_class(recipe)
        model, info = cls.from_pretrained(
            location.name,
            subfolder=location.subfolder or None,
            revision=location.revision,
            variant=location.variant("diffusion_pytorch_model"),
            dtype=dtype,
            use_safetensors=True,
            output_loading_info=True,
        )
        check_complete(model, info, location, self)
        return model

    def kept_in_float32(self, model: Any, dtype: torch.dtype) -> list[str]:
        return list(model._keep_in_fp32_modules or ())

    def example(self, model: Any) -> Inputs | None:
        takes = inspect.signature(model.forward).parameters
        if "in_channels" not in model.config:
            return None
        known = _latents(model, takes) | _conditions(model.config)
        needed = [n for n, p in takes.items() if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        if "encoder_attention_mask" in needed:
            known["encoder_attention_mask"] = torch.ones(1, _prompt_length(model.config)).bool()
        inputs = {name: value for name, value in known.items() if name in takes}
        return Inputs(**inputs) if all(name in inputs for name in needed) else None

    def preprocessing(self, model: Any) -> Preprocessing:
        if pipelines.is_pipeline(model) and pipelines.draws_unprompted(model):
            height, width = _sides(model.unet.config)
            pixels = partial(_pixels, model.unet.config, height, width)
            return Preprocessing(images=lambda images: pipelines.noised(model, pixels(images)))
        if pipelines.is_pipeline(model):
            return Preprocessing(prompts=partial(pipelines.denoiser_calls, model))
        if not hasattr(model, "encode") or _has_3d_convolutions(model):
            return Preprocessing()
        side = min(_sides(model.config)[0], 256)
        pixels = partial(_pixels, model.config, side, side)
        return Preprocessing(images=lambda images: Inputs(sample=pixels(images)))

    def write_plain(self, model: Any, folder: Path) -> bool:
        model.save_pretrained(folder)
        return True

    def read_plain(self, recipe: Recipe, weights: dict[str, Tensor]) -> Any:
        model = build_empty(self, recipe)
        model.load_state_dict(weights, assign=True)
        return model

    def parts(self, holder: Any) -> dict[str, nn.Module]:
        components = holder.components if pipelines.is_pipeline(holder) else {}
        return {name: part for name, part in components.items() if self._is_part(part)}

    def write_rest(self, holder: Any, folder: Path) -> None:
        pipelines.write_rest(holder, self.parts(holder), folder)

    def part_names(self, location: Location) -> list[str]:
        libraries = {library.name: library for library in (self, TRANSFORMERS)}
        return [
            name
            for name, (library, cls) in pipelines.components(location).items()
            if library in libraries and libraries[library].exported(cls)
            # The earliest pipelines keep their one model at the root, where diffusers finds it.
            if location.child(name).has("config.json") or not location.has("config.json")
        ]

    def assemble(self, location: Location, parts: dict[str, nn.Module]) -> Any:
        return pipelines.assemble(location, parts)

    def _is_part(self, component: Any) -> bool:
        package = type(component).__module__.partition(".")[0]
        return any(
            package == each.name and each.is_stock(component) for each in (self, TRANSFORMERS)
        )


def _pixels(config: Any, height: int, width: int, images: list[Any]) -> Any:
    is_grey = config.get("in_channels") == 1
    processor = require("diffusers.image_processor").VaeImageProcessor(
        vae_scale_factor=1, do_convert_rgb=not is_grey, do_convert_grayscale=is_grey
    )
    return processor.preprocess(images, height, width, resize_mode="crop")


def _has_3d_convolutions(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv3d) for module in model.modules())


def _sides(config: Any) -> list[int]:
    if "sample_height" in config:
        return [config["sample_height"], config["sample_width"]]
    size = config.get("sample_size") or 32
    return [size, size] if isinstance(size, int) else list(size)


def _latents(model: Any, takes: Any) -> dict[str, Any]:
    """The noisy input in the layout that the model wants, and the positions that go with it."""
    config = model.config
    channels, (height, width) = config["in_channels"], _sides(config)
    inputs: dict[str, Any] = {}
    shape = [channels, height, width]
    if hasattr(model, "encode"):
        frames, limit = ([5], 64) if _has_3d_convolutions(model) else ([], 256)
        shape = [channels, *frames, min(height, limit), min(width, limit)]
    elif "img_ids" in takes:
        shape = [height * width, channels]
        inputs["img_ids"] = torch.rand(height * width, 3) * height
        inputs["txt_ids"] = torch.zeros(_prompt_length(config), 3)
    elif "num_frames" in takes and "height" in takes:
        shape = [2 * height * width, channels]
        inputs |= {"num_frames": 2, "height": height, "width": width}
    elif "sample_frames" in config:
        frames_in_patch = config.get("patch_size_t") or 1
        count = (config["sample_frames"] - 1) // config["temporal_compression_ratio"] + 1
        patches = math.ceil(count / frames_in_patch)
        shape = [patches * frames_in_patch, channels, height, width]
        if config.get("use_rotary_positional_embeddings"):
            tokens = patches * (height // config["patch_size"]) * (width // config["patch_size"])
            angles = torch.rand(tokens, config["attention_head_dim"] // 2).repeat_interleave(2, 1)
            inputs["image_rotary_emb"] = angles.cos(), angles.sin()
    elif "3D" in type(model).__name__ or _has_3d_convolutions(model):
        shape = [channels, 2, height, width]
    if hints := config.get("conditioning_embedding_out_channels"):
        scale = 2 ** (len(hints) - 1)
        size = config["conditioning_channels"], height * scale, width * scale
        inputs["controlnet_cond"] = torch.rand(1, *size)
    latents = torch.randn(1, *shape)
    return inputs | {"sample": latents, "hidden_states": latents}


def _prompt_length(config: Any) -> int:
    return int(config.get("max_text_seq_length", 77))


def _conditions(config: Any) -> dict[str, Any]:
    inputs: dict[str, Any] = {"timestep": torch.tensor([500])}
    if width := next((config[key] for key in PROMPT_WIDTHS if config.get(key)), None):
        width = width if isinstance(width, int) else width[0]
        inputs["encoder_hidden_states"] = torch.randn(1, _prompt_length(config), width)
    if pooled := config.get("pooled_projection_dim"):
        inputs["pooled_projections"] = torch.randn(1, pooled)
    if config.get("guidance_embeds"):
        inputs["guidance"] = torch.tensor([3.5])
    if config.get("ofs_embed_dim"):
        inputs["ofs"] = torch.tensor([2.0])
    if config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero":
        inputs["class_labels"] = torch.tensor([0])
    if config.get("addition_embed_type") == "text_time":
        times = TIME_IDS * config["addition_time_embed_dim"]
        texts = config["projection_class_embeddings_input_dim"] - times
        inputs["added_cond_kwargs"] = {
            "text_embeds": torch.randn(1, texts),
            "time_ids": torch.rand(1, TIME_IDS),
        }
    return inputs
