"""Pooling, normalisation and prompts come through every way of saving."""

import json

import model_folders as folders
import pytest
import torch

import prunus
from prunus import PrunusError
from prunus.cli import main

TEXTS = ["a good film", "bad", "far too long and dull"]


@pytest.fixture
def model(tmp_path):
    return folders.sentence_model(tmp_path / "bert")


def embed(model):
    return model.encode(TEXTS, convert_to_tensor=True)


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    assert stop.value.code == 0


def test_uniform_gives_folders_that_the_library_loads(model, tmp_path):
    prunus.prune(model, ratio=0.5, data=TEXTS, uniform=True)
    assert model[0].model.config.intermediate_size == 48
    model.save(str(tmp_path / "own"))
    prunus.save(model, tmp_path / "ours")
    for name in "own", "ours":
        torch.testing.assert_close(embed(type(model)(str(tmp_path / name))), embed(model))


@pytest.mark.parametrize("inner", [False, True])
def test_uneven_widths_stop_the_librarys_save_and_load_with_prunus(model, tmp_path, inner):
    prunus.prune(model[0].model if inner else model, ratio=0.5)
    for save in model.save, model.save_pretrained:
        with pytest.raises(PrunusError, match=r"prunus\.save"):
            save(str(tmp_path / "own"))
    assert not (tmp_path / "own").exists()
    model[2].linear.bias.data += 1
    prunus.save(model, tmp_path / "ours")
    for fresh in None, folders.sentence_model(tmp_path / "bert"):
        loaded = prunus.load(tmp_path / "ours", fresh)
        assert type(loaded) is type(model) and torch.equal(embed(loaded), embed(model))


@pytest.mark.parametrize("uniform", [["--uniform"], []])
def test_the_command_line_keeps_the_other_modules(model, tmp_path, uniform):
    dense, out = tmp_path / "dense", tmp_path / "out"
    model.save(str(dense))
    run("prune", dense, "--ratio", 0.5, *uniform, "--out", out)
    prunus.prune(model, ratio=0.5, uniform=bool(uniform))
    loaded = type(model)(str(out)) if uniform else prunus.load(out)
    torch.testing.assert_close(embed(loaded), embed(model))


def test_a_cross_encoder_reads_pairs(tmp_path):
    from sentence_transformers import CrossEncoder

    name, labels = "BertForSequenceClassification", {0: "score"}
    dense = folders.transformer_folder(tmp_path / "dense", name, id2label=labels)
    model, pairs = CrossEncoder(str(dense)), [("a film", text) for text in TEXTS]
    with pytest.raises(PrunusError, match="pairs"):
        prunus.prune(model, ratio=0.5, data=TEXTS)
    prunus.prune(model, ratio=0.5, data=pairs)
    prunus.save(model, tmp_path / "small")
    assert (prunus.load(tmp_path / "small").predict(pairs) == model.predict(pairs)).all()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("2_Dense/config.json", {"activation_function": "torch.hub.get_dir"}, "no layer"),
        ("config_sentence_transformers.json", {"model_type": "util"}, "prunus knows"),
    ],
)
def test_settings_cannot_name_code(model, tmp_path, file, change, message):
    prunus.save(model, tmp_path / "out")
    path = tmp_path / "out" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(PrunusError, match=message):
        prunus.load(tmp_path / "out")
