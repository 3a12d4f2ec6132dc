"""sentence-transformers: a transformers model, and the pooling and prompts around it.

A saved folder is that of the transformers model, with the library's own files added.
"""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.base.inputs import Inputs
from prunus.libraries.base import Library, Preprocessing
from prunus.libraries.dense import dense_settings
from prunus.libraries.files import Location, read_json
from prunus.libraries.sentence_files import INDEX, SETTINGS, sentence_files
from prunus.libraries.transformers import Transformers, safe_settings
from prunus.libraries.transformers_files import ORIGIN, read_companions
from prunus.surgery import History, history

CLASSES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder")
EXAMPLE_TEXT = "A sentence of eight or so plain words. " * 14
ACTIVATION = re.compile(r"torch\.nn\.(modules\.[a-z]+\.)?[A-Z]\w*")
TRANSFORMERS = Transformers()


class SentenceTransformers(Library):
    name = "sentence_transformers"
    index_file = INDEX

    def owns(self, model: nn.Module) -> bool:
        return isinstance(model, nn.Sequential) and hasattr(model, "preprocess")

    def example(self, model: Any) -> Inputs | None:
        return _batch(model, [(EXAMPLE_TEXT,) * 2 if _takes_pairs(model) else EXAMPLE_TEXT])

    def preprocessing(self, model: Any) -> Preprocessing:
        tokenizer = getattr(model[0], "tokenizer", None)
        return Preprocessing(tokenizer, texts=partial(_batch, model), pairs=_takes_pairs(model))

    def use_tokenizer(self, model: Any, tokenizer: Any) -> None:
        model[0].processor = tokenizer

    def parts(self, holder: Any) -> dict[str, nn.Module]:
        core = _core(holder)
        # The other modules' own files could not state a cut.
        if core is None or any(history(module) != History() for module in [*holder][1:]):
            return {}
        return {"": core} if type(holder).__name__ in CLASSES else {}

    def write_rest(self, holder: Any, folder: Path) -> None:
        core = vars(holder[0].model)
        own = core.pop("save_pretrained", None)
        core["save_pretrained"] = lambda *_, **__: None  # it is written, and save cannot skip it
        try:
            type(holder).save(holder, str(folder), create_model_card=False)
        finally:
            del core["save_pretrained"]
            core.update({"save_pretrained": own} if own else {})

    def part_names(self, location: Location) -> list[str]:
        return [""]

    def assemble(self, location: Location, parts: dict[str, nn.Module]) -> Any:
        library, core = require(self.name), parts[""]
        settings = location.file(SETTINGS)
        kind = read_json(settings).get("model_type", CLASSES[0]) if settings else CLASSES[0]
        if kind not in CLASSES:
            raise PrunusError(f"{location} holds a {kind!r}. prunus knows {', '.join(CLASSES)}.")
        # The library builds its modules only from a folder, and that must load as it is.
        with tempfile.TemporaryDirectory() as folder, _quiet():
            _write_stand_in(location, core, Path(folder))
            whole = getattr(library, kind)(folder, device="cpu", local_files_only=True)
        whole[0].model = core
        for module in [*whole][1:]:
            module.to(next(core.parameters()).dtype)
        vars(core).pop(ORIGIN, None)
        return whole.eval()

    def fill_rest(self, holder: Any, location: Location) -> None:
        for index, module in enumerate(holder):
            if file := location.file(f"{index}_{type(module).__name__}/model.safetensors"):
                module.load_state_dict(load_file(file))


def _core(model: Any) -> nn.Module | None:
    core: Any = getattr(model[0], "model", None)
    is_usual = type(model[0]).__name__ == "Transformer" and TRANSFORMERS.owns(core)
    return core if is_usual and TRANSFORMERS.is_stock(core) else None


def _takes_pairs(model: Any) -> bool:
    return bool(model.model_type == "CrossEncoder")


def _batch(model: Any, texts: list[Any], length: int = 0) -> Inputs:
    """With the default prompt, and cut at the model's own length, as ``encode`` does."""
    if _takes_pairs(model) and any(isinstance(text, str) for text in texts):
        raise PrunusError("A cross-encoder reads pairs. Pass data=[(query, passage), ...].")
    prompt = model.prompts.get(model.default_prompt_name)
    return Inputs(dict(model.preprocess(texts, prompt=prompt)))


def _write_stand_in(location: Location, core: Any, folder: Path) -> None:
    """The model's files, with the dense config and no weights, and nothing that names code."""
    for companion in read_companions(location):
        companion.save_pretrained(folder)
    for name, path in sentence_files(location).items():
        (folder / name).parent.mkdir(exist_ok=True)
        if name.endswith(".safetensors") or name == INDEX:
            shutil.copyfile(path, folder / name)
        elif name.endswith(".json"):
            _write_settings(read_json(path), folder / name)
    with dense_settings(core, history(core)):
        config = json.loads(core.config.to_json_string())
    _write_settings(config | {"architectures": [type(core).__name__]}, folder / "config.json")
    save_file({}, folder / "model.safetensors", {"format": "pt"})


def _write_settings(settings: dict[str, Any], path: Path) -> None:
    settings.pop("tokenizer_name_or_path", None)
    # The library calls whatever such a setting names inside torch.
    for owner in settings, settings.get("sentence_transformers") or {}:
        for key, value in owner.items():
            is_called = "activation" in key and str(value).startswith("torch.")
            if is_called and not ACTIVATION.fullmatch(value):
                raise PrunusError(f"{path.name} names {value!r}, which is no layer of torch.nn.")
    prompts = {key: settings[key] for key in ("prompts",) if key in settings}
    path.write_text(json.dumps(safe_settings(settings) | prompts), encoding="utf-8")


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers would list each weight that the stand-in lacks."""
    logging = require("transformers").logging
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)
