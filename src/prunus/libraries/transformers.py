"""transformers: building, loading and saving. See also the two files beside this one."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.extras import require
from prunus.base.inputs import Inputs
from prunus.libraries import transformers_files, transformers_inputs
from prunus.libraries.base import Configured, Preprocessing, Recipe, check_complete
from prunus.libraries.files import Location
from prunus.libraries.timm import check_timm_arguments, check_timm_name

# Apart from the default and "eager", these import packages or fetch kernels by name.
IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
# Settings that name code or files, or that redirect other settings.
UNSAFE = {
    *IMPLEMENTATIONS,
    "attribute_map",
    "auto_map",
    "compile_config",
    "custom_pipelines",
    "extra_config_files",
    "extra_files",
    "fusion_config",
    "kernel_config",
    "name_or_path",
    "sub_configs",
    "sub_configs_defaults",
    "transformers_weights",
    "trust_remote_code",
    "use_kernels",
}
DATA_KEYS = ("id2label", "label2id")


class Transformers(Configured):
    name = "transformers"
    config_attribute = "config"
    base_class = "PreTrainedModel"

    def network(self, holder: Any) -> nn.Module | None:
        """That of a pipeline or a trainer."""
        model = None if isinstance(holder, nn.Module) else getattr(holder, "model", None)
        return model if isinstance(model, nn.Module) else None

    def recipe(self, model: Any) -> Recipe | None:
        if not self.is_stock(model):
            return None
        recipe: Recipe = {
            "class": type(model).__name__,
            "config": safe_settings(json.loads(model.config.to_json_string(use_diff=False))),
        }
        recipe["config"]["dtype"] = str(model.dtype).removeprefix("torch.")  # it may have been cast
        if untied := _untied(model):
            recipe["untied"] = untied
        eager = (k for k in IMPLEMENTATIONS if getattr(model.config, f"_{k}", None) == "eager")
        recipe["eager"] = list(eager)
        if generation := getattr(model, "generation_config", None):
            recipe["generation"] = safe_settings(json.loads(generation.to_json_string()))
        return recipe

    def recipe_from_config(self, config: dict[str, Any]) -> Recipe | None:
        if "model_type" not in config:
            return None
        bare = require("transformers.models.auto.modeling_auto").MODEL_MAPPING_NAMES
        names = config.get("architectures") or [bare.get(config["model_type"])]
        is_known = self.exported(names[0]) or "auto_map" in config
        return {"class": names[0] if is_known else _renamed(names[0], config), "config": config}

    def implied_settings(self, config: dict[str, Any]) -> dict[tuple[str | int, ...], int]:
        implied: dict[tuple[str | int, ...], int] = {}
        width, heads = config.get("hidden_size"), config.get("num_attention_heads")
        if isinstance(width, int) and isinstance(heads, int) and config.get("head_dim") is None:
            implied["head_dim",] = width // heads
        for key, part in config.items():
            if isinstance(part, dict):
                implied |= {(key, *path): n for path, n in self.implied_settings(part).items()}
        return implied

    def build(self, recipe: Recipe) -> Any:
        cls, config = self._class_and_config(recipe)
        for key in IMPLEMENTATIONS:
            if key in recipe.get("eager", ()):
                setattr(config, f"_{key}", "eager")
        model = cls._from_config(config)
        for name in model.all_tied_weights_keys.keys() & recipe.get("untied", ()):
            owner, _, key = name.rpartition(".")
            own = nn.Parameter(torch.empty_like(model.get_parameter(name)))
            model.get_submodule(owner).register_parameter(key, own)
            del model.all_tied_weights_keys[name]
        if "generation" in recipe:
            settings = safe_settings(recipe["generation"])
            model.generation_config = require("transformers").GenerationConfig(**settings)
        return model

    def pretrained(
        self, recipe: Recipe, location: Location | None, dtype: torch.dtype | None
    ) -> Any:
        assert location is not None
        cls, config = self._class_and_config(recipe)
        model, info = cls.from_pretrained(
            location.name,
            subfolder=location.subfolder,
            revision=location.revision or "main",
            variant=location.variant("model"),
            config=config,
            dtype=dtype or "auto",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if _lacks_its_head(model, set(info["missing_keys"])):
            bare = type(model.base_model).__name__
            warnings.warn(
                f"{location} holds no head of the {cls.__name__} that its config names, so it is "
                f"opened as a {bare}.",
                stacklevel=2,
            )
            return self.pretrained(recipe | {"class": bare}, location, dtype)
        check_complete(model, info, location, self)
        return model

    def kept_in_float32(self, model: Any, dtype: torch.dtype) -> list[str]:
        for_float16 = model._keep_in_fp32_modules if dtype == torch.float16 else None
        return [*(for_float16 or ()), *(model._keep_in_fp32_modules_strict or ())]

    def example(self, model: Any) -> Inputs | None:
        return transformers_inputs.example(model)

    def preprocessing(self, model: Any) -> Preprocessing:
        companions = transformers_files.companions_of(model, download=True)
        return transformers_inputs.preprocessing(self._model(model), companions)

    def use_tokenizer(self, model: Any, tokenizer: Any) -> None:
        vars(self._model(model))[transformers_files.TOKENIZER] = tokenizer
        if self.network(model) is not None:
            model.tokenizer = tokenizer

    def came_from(self, model: Any, location: Location) -> None:
        transformers_files.note_origin(model, location)

    def write_companions(self, model: Any, folder: Path) -> None:
        transformers_files.write_companions(model, folder)
        model = self._model(model)
        if generation := getattr(model, "generation_config", None):
            generation.to_json_file(folder / "generation_config.json")

    def write_plain(self, model: Any, folder: Path) -> bool:
        # save_pretrained writes these two into the model's config.
        before = model.config.dtype, model.config.architectures
        try:
            model.save_pretrained(folder)
        finally:
            model.config.dtype, model.config.architectures = before
        return True

    def read_plain(self, recipe: Recipe, weights: dict[str, Tensor]) -> Any:
        cls, config = self._class_and_config(recipe)
        model, info = cls.from_pretrained(
            None, config=config, state_dict=weights, output_loading_info=True
        )
        if missing := sorted(info["missing_keys"]):
            raise ValueError(f"its weights lack {missing[0]}")
        return model

    def _model(self, holder: Any) -> Any:
        network = self.network(holder)
        return holder if network is None else network

    def _class_and_config(self, recipe: Recipe) -> tuple[Any, Any]:
        cls = self.model_class(recipe)
        return cls, cls.config_class.from_dict(safe_settings(recipe["config"]))


def _untied(model: Any) -> list[str]:
    """Weights that the config ties, and that loading kept apart because their values differ."""
    own = dict(model.named_parameters(remove_duplicate=False))
    ties = model.get_expanded_tied_weights_keys(all_submodels=True).items()
    return [name for name, source in ties if name in own and own[name] is not own.get(source)]


def _lacks_its_head(model: Any, missing: set[str]) -> bool:
    """Some sentence encoders were saved bare, under the config of the model that they came from."""
    inner = {id(each) for each in model.base_model.parameters()}
    head = {name for name, each in model.named_parameters() if id(each) not in inner}
    return bool(head) and head <= missing


def _renamed(name: Any, config: dict[str, Any]) -> Any:
    """Old configs name classes that were renamed since. Find today's for the same task."""
    auto = require("transformers.models.auto.modeling_auto")
    tables = [table for key, table in vars(auto).items() if key.endswith("_MAPPING_NAMES")]
    classes = {table.get(config["model_type"]) for table in tables}
    _, marker, task = str(name).rpartition("For")
    same = [cls for cls in classes if marker and str(cls).endswith(marker + task)]
    return same[0] if len(same) == 1 else name


def safe_settings(settings: Any) -> Any:
    """A copy of a config without the settings that would make transformers fetch or run code."""
    if isinstance(settings, list):
        return [safe_settings(item) for item in settings]
    if not isinstance(settings, dict):
        return settings
    backbone = settings.get("backbone")
    if isinstance(backbone, str) and settings.get("backbone_config") is None:
        check_timm_name(backbone)
    if isinstance(name := settings.get("architecture"), str) and ":" in name:
        check_timm_name(name)
    for key in ("backbone_kwargs", "model_args", "timm_kwargs"):
        check_timm_arguments(settings.get(key))
    return {
        key: value if key in DATA_KEYS else safe_settings(value)
        for key, value in settings.items()
        if key not in UNSAFE and (key == "__float__" or not key.startswith("_"))
    }
