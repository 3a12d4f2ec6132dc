"""transformers: the tokenizer, processors and other files that go with a model."""

from __future__ import annotations

import filecmp
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.libraries.files import HUB_ID, Location, read_json
from prunus.libraries.sentence_files import sentence_files

VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json")
PIPELINE_PARTS = ("tokenizer", "processor", "image_processor", "feature_extractor")
# Attributes of a model: where prunus loaded it from, and the tokenizer of a trimmed vocabulary.
ORIGIN, TOKENIZER = "_prunus_origin", "_prunus_tokenizer"


def note_origin(model: Any, location: Location) -> None:
    model.name_or_path = model.config.name_or_path = location.name
    vars(model)[ORIGIN] = location.name, location.subfolder, location.revision
    vars(model).pop(TOKENIZER, None)
    if location.download and not location.is_folder:
        # Saving downloads nothing, so fetch them now. Whatever needs them reports a failure.
        with suppress(Exception):
            read_companions(location)
            sentence_files(location)


def companions_of(model: Any, download: bool) -> list[Any]:
    """Those that a pipeline holds, or else those of the place that the model came from."""
    if not isinstance(model, nn.Module):
        held = [getattr(model, name, None) for name in PIPELINE_PARTS]
        return [part for part in held if part is not None] or companions_of(model.model, download)
    if TOKENIZER not in vars(model):
        return read_companions(origin_of(model, download))
    trimmed, stored = vars(model)[TOKENIZER], []
    with suppress(PrunusError):  # the place may be gone
        stored = read_companions(origin_of(model, download))
    processors = [each for each in stored if not hasattr(each, "get_vocab")]
    for processor in processors:
        if hasattr(processor, "tokenizer"):
            processor.tokenizer = trimmed
    return [trimmed, *processors]


def write_companions(model: Any, folder: Path) -> None:
    for companion in companions_of(model, download=False):
        companion.save_pretrained(folder)
    if ORIGIN in vars(model):  # it was opened by name, so it stands for all of that folder
        for name, path in sentence_files(origin_of(model, download=False)).items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)


def read_companions(location: Location) -> list[Any]:
    """The tokenizer and the processors that are stored with a model."""
    transformers, found = require("transformers"), []
    if not location.name:
        return []

    def load(auto: str) -> None:
        options = {"subfolder": location.subfolder} if location.subfolder else {}
        found.append(
            getattr(transformers, auto).from_pretrained(
                location.name,
                revision=location.revision or "main",
                trust_remote_code=False,
                local_files_only=not location.download,
                **options,
            )
        )

    # Without its files, a tokenizer loads with an empty vocabulary instead of failing.
    if location.has("tokenizer_config.json", *VOCABULARY_FILES):
        load("AutoTokenizer")
    if location.has("processor_config.json"):
        load("AutoProcessor")
    elif path := location.file("preprocessor_config.json"):
        load("AutoFeatureExtractor" if "sampling_rate" in read_json(path) else "AutoImageProcessor")
    return found


def origin_of(model: Any, download: bool) -> Location:
    if ORIGIN in vars(model):
        name, subfolder, revision = vars(model)[ORIGIN]
        return Location(name, subfolder, download, revision)
    location = Location(str(model.name_or_path), download=download)
    if location.is_folder or not location.name:  # one built from a config has no name
        return location
    if not HUB_ID.fullmatch(location.name):
        raise PrunusError(f"The model came from the folder {location}, which is no longer there.")
    return _cached_revision(location)


def _cached_revision(location: Location) -> Location:
    """A model does not record its revision. Any cached one will do, if their tokens agree."""
    hub = require("huggingface_hub")
    repository = hub.file_download.repo_folder_name(repo_id=location.name, repo_type="model")
    snapshots = Path(hub.constants.HF_HUB_CACHE, repository, "snapshots")
    used = sorted(file.parent for file in snapshots.glob("*/config.json"))
    for name in VOCABULARY_FILES:
        files = [snapshot / name for snapshot in used if (snapshot / name).is_file()]
        if not all(filecmp.cmp(files[0], file, shallow=False) for file in files):
            raise PrunusError(
                f"The cached revisions of {location} have different tokenizers, and the model does "
                f"not say which is its own. Load it with prunus.load('{location}@REVISION')."
            )
    if not used or replace(location, download=False).has("config.json"):
        return location
    return replace(location, revision=used[0].name)
