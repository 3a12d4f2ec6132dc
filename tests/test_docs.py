"""The samples in the README and in docs/ run, and their links and command lines are right.

Every ``python`` block runs by itself, in a scratch folder, with ``torch`` and ``prunus`` imported.
A block that uses names which it does not define says where they come from, on the line above it:

    <!-- given: classifier -->

That names a function in ``doc_contexts.py``, which returns the names with tiny models behind them.
It may write files, and may ``yield`` the names in order to check or clean up afterwards. Nothing is
downloaded: ``given: hub`` puts tiny models in folders named as the Hub's are.

Every line of an ``sh`` block that starts with ``prunus`` is parsed against the real options.
"""

import inspect
import re
import shlex
from contextlib import contextmanager, nullcontext
from pathlib import Path

import doc_contexts
import pytest
import torch
import typer.main

import prunus
from prunus.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"^(?:<!-- given: (?P<given>\w+) -->\n+)?```(?P<language>\w*)\n(?P<code>.*?)^```", re.M | re.S
)
COMMANDS = typer.main.get_command(app).commands


def blocks(language, pages):
    for page in pages:
        text = page.read_text(encoding="utf-8")
        for block in BLOCK.finditer(text):
            if block["language"] == language:
                line = text.count("\n", 0, block.start("code"))
                yield pytest.param(page, line, block, id=f"{page.name}:{line}")


def context(name):
    make = getattr(doc_contexts, name) if name else dict
    return contextmanager(make)() if inspect.isgeneratorfunction(make) else nullcontext(make())


@pytest.mark.parametrize(("page", "line", "block"), [*blocks("python", PAGES)])
def test_python_samples_run(page, line, block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    code = compile("\n" * line + block["code"], page, "exec")
    with context(block["given"]) as names:
        exec(code, {"__name__": "sample", "torch": torch, "prunus": prunus, **names})


@pytest.mark.parametrize(("page", "line", "block"), [*blocks("sh", PAGES)])
def test_command_lines_parse_and_scripts_exist(page, line, block):
    for text in re.split(r"\n|&&", block["code"].replace("\\\n", " ")):
        words = shlex.split(text, comments=True)
        if words[:1] == ["prunus"]:
            COMMANDS[words[1]].make_context(words[1], words[2:])
        for word in words:
            assert not word.startswith(("benchmarks/", "examples/")) or (ROOT / word).exists()


def test_the_page_on_the_command_line_names_real_options():
    options = (option for command in COMMANDS.values() for option in command.params)
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    text = (ROOT / "docs" / "command-line.md").read_text(encoding="utf-8")
    assert set(re.findall(r"--[a-z][a-z-]*", text)) - flags <= {"--help"}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"
