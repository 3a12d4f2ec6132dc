"""What a user has who installed the wheel and no extra."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from prunus.base import extras

ROOT = Path(__file__).parents[1]
USER = """
import contextlib, copy, io, json, sys
import numpy, torch
from torch import nn

before = set(sys.modules)
import prunus
imported = {name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
sys.modules |= dict.fromkeys(sys.argv[1:])  # importing these now fails

model, x = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3)), torch.randn(32, 4)
teacher = copy.deepcopy(model)
report = prunus.prune(model, x, ratio=0.5, data=[x])
prunus.save(model, "small")
report.export("report.html")

def failure(action, *arguments, **options):
    try:
        action(*arguments, **options)
    except prunus.PrunusError as error:
        return str(error)

def command(*arguments):
    from prunus.cli import main
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        with contextlib.suppress(SystemExit):
            main(arguments)
    return printed.getvalue()

print(json.dumps({
    "file": prunus.__file__,
    "imported": sorted(imported),
    "width": model[0].out_features,
    "help": command("--help"),
    "vision": command("inspect", "timm:resnet18"),
    "transformers": command("inspect", "someone/model"),
    "lightning": failure(__import__, "prunus.lightning"),
    "distill": failure(prunus.distill, model, x, teacher=teacher, data=[x], steps=1),
}))
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The unpacked wheel. It is built from a copy, since setuptools writes beside its input."""
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "src" / "prunus", source / "src" / "prunus")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    target = tmp_path_factory.mktemp("site")
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(target)
    return target


@pytest.fixture(scope="module")
def seen(installed, tmp_path_factory):
    done = subprocess.run(
        [sys.executable, "-c", USER, *extras.EXTRAS, *extras.EXTRA_OF, "pytorch_lightning"],
        cwd=tmp_path_factory.mktemp("user"),
        env=os.environ | {"PYTHONPATH": str(installed)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_wheel_holds_every_file_of_the_package(installed):
    def files(root):
        found = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
        return {path for path in found if path.suffix != ".pyc"}

    assert files(installed / "prunus") == files(ROOT / "src" / "prunus")


def test_a_plain_module_is_pruned_and_the_command_line_starts(installed, seen):
    assert Path(seen["file"]).is_relative_to(installed)
    assert seen["width"] == 8 and "inspect" in seen["help"]


def test_importing_loads_no_optional_package(seen):
    optional = {*extras.EXTRAS, *extras.EXTRA_OF, "peft", "pandas", "typer"}
    assert "prunus" in seen["imported"] and optional.isdisjoint(seen["imported"])


@pytest.mark.parametrize("extra", ["vision", "transformers", "lightning", "distill"])
def test_a_missing_extra_is_named_with_its_packages(seen, extra):
    message, _, packages = seen[extra].partition("Run: pip install ")
    assert f"{extra!r} extra" in message
    assert set(shlex.split(packages)) >= set(extras.EXTRAS[extra])


def test_the_advice_matches_the_declared_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = {name: tuple(needs) for name, needs in project["optional-dependencies"].items()}
    assert {k: v for k, v in declared.items() if k not in ("benchmarks", "dev")} == extras.EXTRAS
