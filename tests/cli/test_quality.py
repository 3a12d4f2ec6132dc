"""Efforts, floors, the curve, and the measures of ``compare``."""

import json
import sys

import model_folders as folders
import numpy as np
import pytest
import torch

import prunus
from prunus.cli import main
from prunus.cli.speech import word_error_rate
from prunus.cuts.width import speed

FACTORIES = """
import torch
from torch import nn

class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)

def model():
    torch.manual_seed(0)
    blocks = [Block(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)) for _ in range(3)]
    return nn.Sequential(*blocks), torch.randn(2, 8)

def data():
    return list(torch.randn(8, 32, 8, generator=torch.Generator().manual_seed(1)))
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(speed, "SECONDS", 0)
    (tmp_path / "mine.py").write_text(FACTORIES)

    def run(line, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([*line.replace("MINE", "mine.py:model --data mine.py:data").split(), "--json"])
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return " ".join(err.split()) if status else json.loads(out)

    return run


def test_a_floor_on_the_agreement(run):
    found = run("prune MINE --min-agreement 95% --effort Quick --out small")
    assert found["quality"]["agreement"] >= 0.95 and found["macs_after"] < found["macs_before"]
    assert "such as 0.95" in run("prune MINE --min-agreement 95 --out other", status=1)
    later = run("prune MINE --min-agreement 95% --bits 4 --group-size 64 --out other", status=1)
    assert "would not hold" in later


def test_dropped_blocks_are_refitted_on_request(run):
    flags = ["", "--refit true", "--effort high"]
    found = [run(f"prune MINE --drop-blocks [1] {flag} --out {n}") for n, flag in enumerate(flags)]
    plain, refitted, tuned = (each["quality"]["after"] for each in found)
    assert plain > refitted > tuned


def test_two_steps_are_measured_against_the_dense_model(run):
    found = run("prune MINE --ratio 0.5 --drop-blocks 30% --out small")
    names = {}
    exec(FACTORIES, names)
    dense, held = names["model"]()[0], names["data"]()[4]
    small = prunus.load("small", names["model"]()[0])
    with torch.no_grad():
        error = (small(held) - dense(held)).norm() / dense(held).norm()
    assert found["quality"]["after"] == pytest.approx(float(error), rel=1e-4)


def test_trade_off(run, tmp_path):
    points = run("trade-off MINE --keep-macs 0.75,50% --plot curve.svg")["points"]
    assert [point["macs"] / points[0]["macs"] for point in points] == [1, 0.75, 0.5]
    assert "Relative error" in (tmp_path / "curve.svg").read_text()
    assert ".svg or .json" in run("trade-off MINE --plot curve.png", status=1)
    assert "Pass --data" in run("trade-off mine.py:model", status=1)


def test_compare_gives_embeddings_a_rank_correlation(run, tmp_path):
    folders.transformer_folder(tmp_path / "dense", "BertModel", **folders.TEXT)
    words = folders.WORDS.split()[3:]
    (tmp_path / "a.txt").write_text("\n".join(" ".join(words[i : 2 * i + 1]) for i in range(12)))
    run("prune dense --ratio 0.5 --out small")
    same, cut = (run(f"compare dense {o} --data a.txt --seconds 0") for o in ("dense", "small"))
    assert same["agreement"]["rank_correlation"] == pytest.approx(1)
    assert 0.5 < cut["agreement"]["rank_correlation"] < 1


def test_the_word_error_rate_counts_edits():
    said, heard = ["The cat sat down.", "It's warm"], ["the bat sat", "it's very WARM!"]
    assert word_error_rate(said, heard) == 3 / 6
    assert word_error_rate([""], ["noise"]) is None


def test_compare_gives_speech_a_word_error_rate(run, tmp_path):
    import soundfile
    import transformers

    sizes = folders.CONFIGS["Wav2Vec2ForSequenceClassification"]
    folders.transformer_folder(tmp_path / "dense", "Wav2Vec2ForCTC", **sizes, vocab_size=5)
    (tmp_path / "v.json").write_text(json.dumps({"<pad>": 0, "<unk>": 1, "|": 2, "A": 3, "B": 4}))
    transformers.Wav2Vec2CTCTokenizer("v.json").save_pretrained("dense")
    soundfile.write("0.wav", np.random.default_rng(0).normal(0, 0.1, 16000), 16000)
    (tmp_path / "clips.csv").write_text("audio,said\n0.wav,never\n")
    found = run("compare dense dense --data clips.csv --label-column said --seconds 0")
    assert found["agreement"]["word_error_rate"] == 0
    assert found["dense"]["word_error_rate"] == found["pruned"]["word_error_rate"] >= 1


def test_samples_counts_the_rows_of_a_function_s_batches(run):
    found = run("prune MINE --ratio 0.5 --samples 32 --effort quick --out small")
    assert found["quality"]["samples"] < 32


def test_contradictions_are_refused(run):
    for_llama = "prune MINE --ratio 0.5 --target Llama.CPP --bits 8 --out small"
    assert "quantiser of its own" in run(for_llama, status=1)
    unfitted = "prune MINE --drop-blocks 0.3 --effort high --refit false --out small"
    assert "refit" in run(unfitted, status=1)


def test_data_that_is_not_needed_is_pointed_out(run, capsys):
    line = "sparsify mine.py:model --data mine.py:data --importance l1 --sparsity 0.5 --out sparse"
    with pytest.raises(SystemExit):
        main(line.split())
    assert "is not read" in " ".join(capsys.readouterr().err.split())


def test_a_budget_of_bytes(run):
    pytest.importorskip("torchao")
    assert "needs --bits" in run("prune MINE --keep-bytes 0.3 --out small", status=1)
    found = run("prune MINE --keep-bytes 30% --bits 8 --out small")
    assert 0.2 < found["bytes_after"] / found["bytes_before"] <= 0.3
    assert found["params_after"] < found["params_before"]
