"""inspect, prune and compare, from arguments to printed results."""

import json
import math
import subprocess
import sys
from urllib.error import URLError

import model_folders as folders
import pytest
import torch

import prunus
from prunus.checkpoint.opening import open_model
from prunus.cli import main
from prunus.cli.budgets import parse_shares
from prunus.libraries import opening
from prunus.libraries.meta import MetaValues

FACTORIES = """
import torch
from torch import nn

def mlp():
    print("chatter")
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))

def with_example():
    return mlp(), torch.randn(2, 4)

def batches():
    x = torch.randn(40, 4)
    labels = mlp()(x).argmax(1)
    labels[:10] = (labels[:10] + 1) % 3
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, labels), 8)

def cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 3))

def broken():
    return 1 / 0

def failing():
    yield 1 / 0
"""


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert exit_.value.code == status, err
        return err if status else json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture
def code(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(FACTORIES)
    return tmp_path / "mine.py"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return folders.transformer_folder(tmp_path_factory.mktemp("llama"), "LlamaForCausalLM")


def test_inspect_a_factory(run, code):
    found = run("inspect", f"{code}:mlp", "--input", "2x4", "--json")
    assert (found["params"], found["macs"]) == (131, 2 * (4 * 16 + 16 * 3))
    assert [(group["kind"], group["size"]) for group in found["groups"]] == [("hidden", 16)]
    assert "hidden" in run("inspect", f"{code}:with_example")


@pytest.mark.parametrize("option", [{"weights": "random"}, {"subfolder": "unet"}])
def test_a_factory_says_which_options_it_cannot_follow(code, option):
    with pytest.warns(UserWarning, match="do not apply"):
        open_model(f"{code}:mlp", **option)


@pytest.mark.parametrize("spec", ["2,4", "2X4", "(2, 4)", "[2 4]", "input=2x4:FP32"])
def test_shapes_as_people_type_them(run, code, spec):
    assert [*run("inspect", f"{code}:mlp", "--input", spec, "--json")["example"].values()] == [
        [2, 4]
    ]


def test_a_large_model_is_inspected_from_its_config_on_the_meta_device(run, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_key_value_heads": 8}))
    found = run("inspect", tmp_path, "--json")
    assert [group["size"] for group in found["groups"] if group["kind"] == "kv_heads"] == [8, 8]
    assert "meta device" in found["notes"][0]
    error = run("prune", tmp_path, "--ratio", 0.5, "--out", tmp_path / "out", status=1)
    assert "no model.safetensors" in error


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 64}
READ_VALUES = {
    "opt": SMALL | {"model_type": "opt", "ffn_dim": 48, "word_embed_proj_dim": 32},
    "deberta": SMALL | {"model_type": "deberta-v2", "relative_attention": True},
    "t5": {"model_type": "t5", "d_model": 32, "d_ff": 48, "num_layers": 1, "vocab_size": 64},
    "mochi": {"_class_name": "MochiTransformer3DModel", "in_channels": 4, "num_layers": 2}
    | {"num_attention_heads": 2, "attention_head_dim": 8, "pooled_projection_dim": 16}
    | {"text_embed_dim": 16, "time_embed_dim": 4},
}


@pytest.mark.parametrize("name", READ_VALUES)
def test_models_that_read_masks_and_positions_run_on_meta_too(run, tmp_path, monkeypatch, name):
    (tmp_path / "config.json").write_text(json.dumps(READ_VALUES[name]))
    real = run("inspect", tmp_path, "--json")
    monkeypatch.setattr(opening, "SMALL_MODEL", 0)
    meta = run("inspect", tmp_path, "--json")
    assert "meta device" in meta["notes"][0] and meta["macs"] == real["macs"]
    found, wanted = ([(g["name"], g["size"]) for g in each["groups"]] for each in (meta, real))
    assert found == wanted != []


def test_values_on_meta_follow_views_and_writes_until_a_weight_joins_them():
    with MetaValues().following():
        x = torch.arange(6, device="meta")
        x.view(2, 3)[1] *= torch.tensor([0, 1, 0], device="meta")
        assert x.nonzero().flatten().tolist() == [1, 2, 4]
        x[:1] += torch.empty(1, dtype=torch.long, device="meta")
        with pytest.raises(RuntimeError, match="meta"):
            x.sum().item()


def test_a_language_model_calibrates_itself_and_the_result_is_a_model_too(run, llama, tmp_path):
    out = tmp_path / "out"
    report = run("prune", llama, "--ratio", "50%", "--samples", 4, "--out", out, "--json")
    assert (
        report["params_after"] == run("inspect", out, "--json")["params"] < report["params_before"]
    )
    run("prune", llama, "--ratio", 0.5, "--no-calibration", "--out", tmp_path / "sliced")
    dense, refitted, sliced = (
        open_model(str(folder)).model.model.layers[0].mlp.down_proj.weight
        for folder in (llama, out, tmp_path / "sliced")
    )
    assert torch.isin(sliced, dense).all() and not torch.isin(refitted, dense).all()


def test_uniform_with_text_loads_as_a_stock_pipeline(run, llama, tmp_path):
    import transformers

    (tmp_path / "a.csv").write_text("Body\n" + "a good film and never too long\n" * 20)
    data = "--data", tmp_path / "a.csv", "--column", "body"
    printed = run("prune", llama, "--ratio", 0.5, *data, "--uniform", "--out", tmp_path / "out")
    assert "from_pretrained" in printed
    generator = transformers.pipeline("text-generation", tmp_path / "out")
    assert generator.model.config.intermediate_size == 48
    assert generator("a good", max_new_tokens=2)[0]["generated_text"].startswith("a good")


def test_timm_with_images(run, tmp_path):
    dense, out = folders.timm_folder(tmp_path / "dense"), tmp_path / "out"
    images = folders.write_images(tmp_path / "images")
    run("prune", dense, "--ratio", 0.5, "--kinds", "Hidden", "--data", images, "--out", out)
    block = prunus.load(out).blocks[0]
    assert (block.mlp.fc1.out_features, block.attn.num_heads) == (64, 4)


def test_one_component_of_a_pipeline(run, tmp_path):
    pipeline, out = folders.pipeline_folder(tmp_path / "pipeline"), tmp_path / "out"
    assert "--subfolder: unet." in run("inspect", pipeline, status=1)
    report = run("prune", pipeline, "--subfolder", "unet", "--ratio", 0.5, "--out", out, "--json")
    assert sum(p.numel() for p in prunus.load(out).parameters()) == report["params_after"]


def test_torchvision_without_a_connection(run, tmp_path, monkeypatch):
    import torchvision

    def fetch(*_, **__):
        raise URLError("no route")

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", fetch)
    arguments = "prune", "torchvision:squeezenet1_1", "--ratio", 0.5, "--input", "1x3x32x32"
    assert "--random-weights" in run(*arguments, "--out", tmp_path / "out", status=1)
    report = run(*arguments, "--out", tmp_path / "out", "--random-weights", "--json")
    assert run("inspect", tmp_path / "out", "--json")["params"] == report["params_after"]


def test_a_factorys_model_is_saved_reopened_and_compared(run, code, tmp_path):
    model, out, data = f"{code}:with_example", tmp_path / "out", f"{code}:batches"
    run("prune", model, "--ratio", 0.5, "--data", data, "--out", out)
    assert "file.py:factory@" in run("inspect", out, status=1)
    assert run("inspect", f"{model}@{out}", "--json")["params"] == 67
    result = run("compare", model, out, "--data", data, "--seconds", 0, "--json")
    dense, pruned = result["dense"], result["pruned"]
    assert (dense["weight_bytes"], pruned["weight_bytes"]) == (4 * 131, 4 * 67)
    # The input, and the hidden layer before and after its activation.
    assert (dense["activation_bytes"], pruned["activation_bytes"]) == (8 * 36, 8 * 20)
    assert dense["accuracy"] == 0.75 and 0 < result["agreement"]["relative_error"] < 1
    assert "Accuracy" in run("compare", model, out, "--data", data, "--seconds", 0)


def test_a_plain_image_model_gets_a_standard_transform(run, code, tmp_path):
    images = folders.write_images(tmp_path / "images")
    options = "--input", "1x3x12x16", "--data", images, "--out", tmp_path / "out", "--json"
    assert run("prune", f"{code}:cnn", "--ratio", 0.5, *options)["groups"][0]["kept"] == 4


def test_a_model_saved_in_another_dtype_is_compared(run, code, tmp_path):
    model, out = f"{code}:with_example", tmp_path / "out"
    run("prune", model, "--ratio", 0.5, "--dtype", "bf16", "--out", out)
    result = run("compare", model, out, "--data", f"{code}:batches", "--seconds", 0, "--json")
    assert result["pruned"]["weight_bytes"] == 2 * 67


def test_a_loader_that_fails_midway_is_named(run, code, tmp_path):
    options = "--ratio", 0.5, "--data", f"{code}:failing", "--out", tmp_path / "out"
    assert "ZeroDivisionError" in run("prune", f"{code}:with_example", *options, status=1)


def test_compare_reports_the_models_own_perplexity(run, llama, tmp_path):
    (tmp_path / "a.txt").write_text("a good film and never too long")
    result = run("compare", llama, llama, "--data", tmp_path / "a.txt", "--seconds", 0, "--json")
    ids = torch.tensor([[3, 16, 5, 11, 14, 12, 10]])
    loss = folders.transformer("LlamaForCausalLM")(ids, labels=ids).loss.item()
    assert result["pruned"]["perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert result["agreement"] == {"relative_error": 0, "top1": 1}


@pytest.mark.parametrize(
    ("labels", "accuracy"),
    [(("good", "1.00", "Bad", ""), 2 / 3), (("good", "1", "bad", "great"), None)],
)
def test_labels_are_names_or_indices(run, tmp_path, labels, accuracy):
    folder = folders.transformer_folder(tmp_path / "model", "BertForSequenceClassification")
    model = open_model(str(folder)).model
    model.classifier.bias.data = torch.tensor([0.0, 9.0])
    prunus.save(model, tmp_path / "kind")
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"a film,{x}\n" for x in labels))
    options = "--data", tmp_path / "a.csv", "--seconds", 0, "--json"
    assert run("compare", folder, tmp_path / "kind", *options)["pruned"].get("accuracy") == accuracy


def test_class_folders_count_in_order_only_if_every_class_has_one(run, tmp_path):
    model = folders.timm_folder(tmp_path / "model")
    arguments = "compare", model, model, "--data", tmp_path / "images", "--seconds", 0, "--json"
    for name in ("ant", "bee"):
        folders.write_images(tmp_path / "images" / name, ["red"])
    assert "accuracy" not in run(*arguments)["dense"]
    folders.write_images(tmp_path / "images" / "cat", ["red"])
    assert run(*arguments)["dense"]["accuracy"] == 1 / 3


def test_ratios_by_selector_come_after_the_general_one():
    assert [*parse_shares(["heads=0,5", "25 %"], "--ratio").items()] == [
        ("*", 0.25),
        ("heads", 0.5),
    ]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (":mlp", ["--ratio", "0.5"], "--input"),
        (":mlp", ["--ratio", "0.5", "--input", "2x5"], "Give another with --input"),
        (":mlp", ["--ratio", "0.5", "--input", "2xfour"], "Cannot read --input"),
        (":mlp", ["--ratio", "0.5", "--input", "99999x99999"], "limit"),
        (":with_example", ["--ratio", "30"], "not including 1"),
        (":with_example", ["--ratio", "half"], "not a share"),
        (":with_example", [], "--ratio"),
        (":with_example", ["--drop-blocks", "0.5", "--round-to", "8"], "pruning widths"),
        (":with_example", ["--drop-blocks", "0.5", "--reestimate-bn"], "pruning widths"),
        (":mlp", ["--ratio", "0.5", "--input", "a.py:x", "--input", "2x4"], "Give it alone"),
        (
            ":with_example",
            ["--ratio", "0.5", "--only", "[red]x[/red]"],
            "'[red]x[/red]' matches no",
        ),
        (":with_example", ["--ratio", "0.5", "--kinds", "heads"], "Nothing is selected"),
        (":with_example", ["--ratio", "0.5", "--device", "abacus"], "--device"),
        (":with_example", ["--ratio", "0.5", "--data", "a.txt"], "file.py:function"),
        (":absent", ["--ratio", "0.5"], "It defines: mlp, with_example"),
        (":broken", ["--ratio", "0.5"], "line 23: ZeroDivisionError"),
        (":batches", ["--ratio", "0.5"], "returned a DataLoader"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(run, code, tmp_path, model, options, message):
    assert message in run("prune", f"{code}{model}", *options, "--out", tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists()


def test_weights_that_do_not_fill_the_model_are_refused(run, tmp_path):
    folders.transformer_folder(tmp_path, "GPT2LMHeadModel")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_layer": 3}))
    assert "lacks 12 of the model's weights" in run("inspect", tmp_path, "--weights", status=1)


def test_the_program_refuses_a_full_folder_without_a_traceback(code):
    arguments = ["prune", f"{code}:with_example", "--ratio", "0.5", "--out", str(code.parent)]
    done = subprocess.run([sys.executable, "-m", "prunus.cli", *arguments], capture_output=True)
    assert done.returncode == 1 and not done.stdout
    assert b"already exists" in done.stderr and b"Traceback" not in done.stderr


def test_other_errors_get_no_advice_on_the_input(run, code, tmp_path):
    options = "--ratio", 0.5, "--kinds", "heads", "--out", tmp_path / "out"
    assert "--input" not in run("prune", f"{code}:with_example", *options, status=1)


def test_a_bare_encoder_under_the_config_of_a_model_with_a_head(run, tmp_path):
    folder = folders.transformer_folder(tmp_path / "dense", "BertModel", **folders.TEXT)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["BertForMaskedLM"]}))
    run("prune", folder, "--ratio", "0.5", "--out", tmp_path / "small")
    assert type(prunus.load(tmp_path / "small")).__name__ == "BertModel"
