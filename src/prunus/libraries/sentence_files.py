"""What sentence-transformers adds to a transformers folder: pooling, prompts and their like."""

from __future__ import annotations

import json
from pathlib import Path

from prunus.libraries.base import explaining
from prunus.libraries.files import Location, is_file_name

INDEX = "modules.json"
SETTINGS = "config_sentence_transformers.json"
# The first module's settings, also under the names that old releases gave them.
FIRST = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "xlnet")]
WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def sentence_files(location: Location) -> dict[str, Path]:
    """By their names inside the folder. There are none for other models."""
    index = location.file(INDEX)
    if index is None:
        return {}
    with explaining(f"{INDEX} of {location} is damaged"):
        folders = [module["path"] for module in json.loads(index.read_bytes())]
    choices = [[INDEX], [SETTINGS], FIRST]
    for folder in filter(None, filter(is_file_name, folders)):
        choices += [[f"{folder}/config.json"], [f"{folder}/{name}" for name in WEIGHTS]]
    found = {}
    for names in choices:
        for name in names:
            if path := location.file(name):
                found[name] = path
                break
    return found
