"""The source reads plainly: ``help()`` is complete, and no two classes share a name."""

import ast
import inspect
import re
from collections import Counter
from pathlib import Path

import pytest

import prunus

RESULTS = {"Analysis", "Group", "Member", "Frozen", "Block", "Plan", "Report", "PrunusError"}
METHODS = "Analysis.plan Analysis.plan_without Plan.apply Plan.from_json Report.export"


def assert_explained(function):
    parameters = inspect.signature(function).parameters.values()
    text = inspect.getdoc(function) or ""
    if inspect.isclass(function):
        text += inspect.getdoc(function.__init__) or ""
    explained = re.findall(r"^\s+\**(\w+):", text, re.M)
    assert [p.name for p in parameters if p.name not in ("self", *explained)] == []
    assert function is prunus.Inputs or all(p.kind != p.VAR_KEYWORD for p in parameters)


@pytest.mark.parametrize("name", sorted(set(prunus.__all__) - RESULTS))
def test_functions_explain_every_parameter(name):
    assert_explained(getattr(prunus, name))


@pytest.mark.parametrize("name", METHODS.split())
def test_methods_explain_every_parameter(name):
    owner, method = name.split(".")
    assert_explained(getattr(getattr(prunus, owner), method))


def test_callbacks_explain_every_parameter():
    import prunus.lightning
    import prunus.transformers

    for module in prunus.lightning, prunus.transformers:
        for name in module.__all__:
            assert_explained(getattr(module, name))


def test_no_two_classes_share_a_name():
    files = Path(prunus.__file__).parent.rglob("*.py")
    nodes = (node for file in files for node in ast.parse(file.read_bytes()).body)
    counts = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []
