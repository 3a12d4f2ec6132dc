"""A YOLO stays pruned through Ultralytics' own training and export.

It runs in a process of its own, since importing Ultralytics changes torch for all that follows.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import prunus


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    if find_spec("ultralytics") is None:
        raise ModuleNotFoundError(name="ultralytics")
    folder = tmp_path_factory.mktemp("yolo")
    # Offline it sends and installs nothing. It would still download fonts, unless it finds some.
    (folder / "Ultralytics").mkdir()
    for font in "Arial.ttf", "Arial.Unicode.ttf":
        (folder / "Ultralytics" / font).touch()
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(folder)}
    source = {"PYTHONPATH": str(Path(prunus.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("yolo_trip.py")],
        cwd=folder,
        env=os.environ | offline | source,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((folder / "seen.json").read_text())


def test_training_and_export_keep_the_pruned_model(seen):
    assert seen["trained"] == seen["pruned"] < 0.5 * seen["dense"]
    assert seen["weights_kept"] and seen["exported"] < 1.1 * seen["pruned"]


def test_a_loaded_file_is_not_rebuilt_dense_unnoticed(seen):
    assert "keep_pruned" in seen["unprepared"]


def test_training_on_other_classes_keeps_the_cuts(seen):
    assert seen["other_classes"] == [3, 8]


def test_the_saved_average_follows_gradual_pruning(seen):
    assert seen["gradual"] == [seen["pruned"]] * 2


def test_the_example_ends_with_a_small_file(seen):
    parameters, file_bytes = seen["example"]
    assert parameters < 0.8 * seen["dense"] and file_bytes < 0.9 * 4 * seen["dense"]
