"""Tables in a terminal and a notebook, and the exports."""

import json
import shutil
import subprocess
from xml.etree import ElementTree

import model_folders as folders
import pytest
import torch
from display_support import MARKUP, Amended, Stack, X, quality, quantization, uncut_report

import prunus
from prunus.display import quantity
from prunus.display.overview import Curve
from prunus.display.rows import MAX_ROWS, fold, short


def words(shown):
    return [line.split() for line in str(shown).splitlines()]


def test_repeated_layers_take_one_row():
    lines = words(prunus.analyze(Stack(12), X))
    assert ["layers.*.mlp.0", "(x12)", "hidden", "16"] in lines
    assert ["layers.*.mlp", "(x12)", "feed_forward", "280", "512", "yes"] in lines
    assert len(lines) < 20


def test_a_report_says_which_layers_differ_and_which_went():
    model = Stack(8)
    lines = words(prunus.prune(model, X, ratio={"layers.*": 0.25, "layers.[37]": 0.5}, round_to=1))
    assert ["layers.{0-2,4-6}.mlp.0", "(x6)", "hidden", "16", "->", "12"] in lines
    assert ["layers.{3,7}.mlp.0", "(x2)", "hidden", "16", "->", "8"] in lines
    lines = words(prunus.drop_blocks(model, X, names="layers.[12]"))
    assert ["layers.{1-2}", "(x2)", "whole", "layer"] in lines


@pytest.mark.parametrize(
    ("measured", "expected"),
    [
        (quality(), "perplexity 29.2 -> 36.5 on 8 held-out samples"),
        (quality("top-1 agreement", 1, 0.875), "top-1 agreement 87.5% against the dense model"),
        (quality("rank correlation", 1, 0.9591), "rank correlation 0.959 against the dense model"),
        (quality("relative error", 0, 0.0123), "relative error 0.0123 against the dense model"),
        (
            quality(after=float("inf"), ruined=True),
            "perplexity 29.2 -> inf on 8 held-out samples. THE MODEL IS RUINED.",
        ),
    ],
)
def test_quality_follows_the_totals_in_a_terminal_and_a_notebook(measured, expected):
    report = Amended(uncut_report(1), quality=measured)
    line = str(report).splitlines()[2]
    assert line.startswith(f"Quality: {expected}")
    assert ("RUINED" in line) == measured["ruined"]
    assert ElementTree.fromstring(report._repr_html_())[2].text == line


def test_quantisation_shows_its_bytes_and_folds_its_layers():
    lines = [" ".join(line) for line in words(Amended(uncut_report(6), **quantization(6)))]
    assert lines[0] == "Bytes: 4MB -> 1.04MB (26%)"
    start = lines.index("head.weight 32 float too sensitive")
    assert lines[start + 1] == "layers.*.mlp.0.weight (x6) 8 static"
    assert "Frozen Why" not in lines


def test_many_different_widths_become_their_range():
    ratio = {f"layers.{index}": (index + 1) / 16 for index in range(6)}
    report = prunus.prune(Stack(6), X, ratio=ratio, round_to=1)
    assert ["layers.*.mlp.0", "(x6)", "hidden", "16", "->", "10", "to", "15"] in words(report)


def test_long_tables_say_what_they_leave_out():
    rows = fold(["Name"], [(f"layer{number}",) for number in range(MAX_ROWS + 5)]).rows
    assert rows[-2:] == [(f"layer{MAX_ROWS - 1}",), ("and 5 more rows",)]


def test_numbers_and_paths_are_short():
    assert list(map(quantity, (999, 1500, 999_900, 2e9))) == ["999", "1.5k", "1M", "2G"]
    assert short("(fc, /a b/lib/site-packages/timm/x.py:3)") == "(fc, timm/x.py:3)"
    assert short(r"(fc, C:\env\site-packages\timm\x.py:3)") == r"(fc, timm\x.py:3)"
    assert short("(fc, /home/me/model.py:3)") == "(fc, /home/me/model.py:3)"


def test_names_stay_text_in_a_notebook_and_a_terminal():
    model = Stack(2, MARKUP)
    for shown in (prunus.analyze(model, X), prunus.prune(model, X, ratio=0.5)):
        cells = [cell.text for cell in ElementTree.fromstring(shown._repr_html_()).iter("td")]
        assert f"layers.*.{MARKUP}.0 (x2)" in cells
        assert "[bold]" in str(shown)


def test_json_holds_the_blocks(tmp_path):
    analysis = prunus.analyze(Stack(2), X)
    analysis.export(tmp_path / "a.JSON")
    block = json.loads((tmp_path / "a.JSON").read_text())["blocks"][1]
    assert (block["name"], block["groups"]) == ("layers.1.mlp", ["layers.1.mlp.0"])


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_the_graph_with_names_intact(tmp_path):
    report = prunus.drop_blocks(Stack(3, MARKUP), X, names="layers.1")
    report.export(tmp_path / "graph.dot")
    drawn = subprocess.run(
        ["dot", "-Tsvg", tmp_path / "graph.dot"], capture_output=True, check=True
    )
    texts = [node.text for node in ElementTree.fromstring(drawn.stdout).iterfind(".//{*}text")]
    assert [f"layers.{index}.{MARKUP}" in texts for index in range(3)] == [True] * 3
    assert texts.count("dropped") == 1
    assert "stem (residual): 8" in texts


@pytest.mark.parametrize("name", ["page.pdf", "page", "folder.html", "file/page.html"])
def test_a_bad_path_is_refused(name, tmp_path):
    (tmp_path / "folder.html").mkdir(), (tmp_path / "file").touch()
    with pytest.raises(prunus.PrunusError, match=r"must end in|another path"):
        prunus.analyze(Stack(1), X).export(tmp_path / name)


def test_a_curve_shows_the_ranking_that_chose_the_units():
    model = Stack(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.layers[0].mlp[0].bias.copy_(torch.arange(16.0).roll(5) + 1)
    curve = prunus.prune(model, X, ratio=0.25, round_to=1).curves["layers.0.mlp.0"]
    assert curve.values == pytest.approx([rank / 16 for rank in range(16, 0, -1)], abs=1e-3)
    assert curve.kept == [1] * 12 + [0] * 4


def test_equal_scores_do_not_blur_the_cut_in_a_curve():
    assert Curve.of("Importance", torch.ones(6), keep=[1, 4, 5]).kept == [1, 1, 1, 0, 0, 0]


def test_query_heads_that_go_with_their_key_value_head_are_counted():
    model = folders.transformer("LlamaForCausalLM", num_hidden_layers=1)
    example = folders.example_of(model)
    plan = prunus.analyze(model, example).plan(ratio={"heads": 0.5, "kv_heads": 0.5})
    names = {group.kind: group.name for group in plan.widths.structure.groups}
    plan.keep = {names["kv_heads"]: [0], names["heads"]: [0, 1, 2, 4, 5, 6]}
    report = plan.apply(model, example)
    assert model.model.layers[0].self_attn.q_proj.out_features == 3 * 8
    assert {g["kind"]: g["kept"] for g in report.to_dict()["groups"]} == {"kv_heads": 1, "heads": 3}
