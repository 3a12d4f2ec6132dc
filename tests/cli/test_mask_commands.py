"""prunus sparsify and prunus shrink."""

import json

import model_folders
import pytest
import torch
from torch import nn

import prunus
from prunus.cli import main

FACTORY = """
from torch import nn

def mlp():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
"""


@pytest.fixture
def prunus_says(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(FACTORY)

    def says(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        result = capsys.readouterr()
        assert stop.value.code == status, result.err
        return result

    return says


def test_a_language_model_is_masked_and_then_shrunk(prunus_says, tmp_path):
    model_folders.transformer_folder(tmp_path / "dense", "LlamaForCausalLM")
    prunus_says("sparsify dense --sparsity 50% --pattern channel --out masked")
    from_zeros = json.loads(prunus_says("shrink masked --out small --json").out)
    prunus_says("shrink dense --masks masked/masks.safetensors --out same")
    assert from_zeros["params_after"] < from_zeros["params_before"]
    ids = torch.arange(8)[None]
    masked, small, same = (prunus.load(name)(ids).logits for name in ("masked", "small", "same"))
    torch.testing.assert_close(small, masked)
    assert torch.equal(small, same)


def test_no_folder_is_left_without_its_masks(prunus_says, tmp_path, monkeypatch):
    def full(*_):
        raise OSError("no space left")

    monkeypatch.setattr(prunus, "save_masks", full)
    assert "no space" in prunus_says("sparsify net.py:mlp --sparsity 0.5 --out masked", 1).err
    assert not list(tmp_path.glob("*masked*")) + list(tmp_path.glob(".prunus*"))


def test_sparsegpt_on_text_that_the_model_writes(prunus_says, tmp_path):
    model_folders.transformer_folder(tmp_path / "dense", "GPT2LMHeadModel")
    options = "--pattern 2:4 --importance SparseGPT --samples 2 --length 8 --out masked --json"
    result = json.loads(prunus_says(f"sparsify dense {options}").out)
    assert set(result["sparsity"].values()) == {0.5}


def test_a_config_needs_no_example_and_shrink_explains(prunus_says, tmp_path):
    (tmp_path / "c.yaml").write_text("- op_names: [0]\n  sparsity: 0.25\n")
    assert "Zeroed 16 of" in prunus_says("sparsify net.py:mlp --config c.yaml --out masked").out
    model = prunus.load("masked", nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3)))
    assert model[0].weight.count_nonzero() == 48
    assert "unstructured" in prunus_says("shrink net.py:mlp@masked --input 1x4 --out small").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sparsify net.py:mlp --sparsity half", "--sparsity 'half'"),
        ("sparsify net.py:mlp --sparsity 0.5 --pattern channel", "--input"),
        ("sparsify net.py:mlp --sparsity 0.5 --importance wanda --input 1x4", "needs data"),
        ("shrink net.py:mlp --masks net.py --input 1x4", "net.py"),
    ],
)
def test_errors_write_nothing(prunus_says, tmp_path, line, message):
    assert message in prunus_says(f"{line} --out result", status=1).err
    assert not (tmp_path / "result").exists()
