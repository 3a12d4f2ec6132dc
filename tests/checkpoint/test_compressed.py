"""Folders for vLLM. They are loaded here by stock transformers, on inputs of other sizes."""

import json
import os
from dataclasses import replace

import model_folders as folders
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import prunus
from prunus import PrunusError
from prunus.checkpoint.exports import compressed
from prunus.cli import main

LAYER = "model.layers.0"
IDS = torch.arange(3, 17).view(2, 7)


def llama(name="LlamaForCausalLM", **changes):
    return folders.transformer(name, num_hidden_layers=1, **changes)


def stock_logits(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("options", "dtype", "key", "stored"),
    [
        ({"bits": 4}, torch.float32, "weight_packed", (torch.int32, (64, 12))),
        ({"bits": 4}, torch.float16, "weight_packed", (torch.int32, (64, 12))),
        ({"bits": 8}, torch.bfloat16, "weight_packed", (torch.int32, (64, 24))),
        ({"activations": "dynamic"}, torch.float32, "weight", (torch.int8, (64, 96))),
    ],
)
def test_the_integers_are_packed_and_transformers_agrees(tmp_path, options, dtype, key, stored):
    model = llama().to(dtype)
    prunus.quantize(model, **options)
    config = model.config.to_dict()
    result = prunus.export(model, tmp_path / "a-0.5B")
    tensors = load_file(result.path / "model.safetensors")
    weight = tensors[f"{LAYER}.mlp.down_proj.{key}"]
    assert (weight.dtype, weight.shape) == stored and "lm_head.weight" not in tensors
    (group,) = settings(result.path)["config_groups"].values()
    assert group["targets"] == ["Linear"] and settings(result.path)["ignore"] == ["lm_head"]
    assert bool(group["input_activations"]) == ("activations" in options)
    error = 1e-5 if dtype == torch.float32 and "activations" not in options else 2e-2
    torch.testing.assert_close(stock_logits(result.path), model(IDS).logits, atol=error, rtol=0)
    assert model.config.to_dict() == config


@pytest.mark.parametrize(
    ("options", "other", "shared"),
    [
        ({"bits": 4}, {"bits": 8}, (8, 32)),
        ({"activations": "dynamic"}, {"bits": 8}, (8, None)),
        ({"bits": 4}, None, None),
    ],
)
def test_layers_that_vllm_joins_share_a_scheme(tmp_path, options, other, shared):
    model, donor = llama(), llama()
    prunus.quantize(model, **options)
    if other:
        prunus.quantize(donor, **other)
    model.model.layers[0].self_attn.k_proj = donor.model.layers[0].self_attn.k_proj
    result = prunus.export(model, tmp_path)
    joined = [f"{LAYER}.self_attn.{name}_proj" for name in "qkv"]
    assert joined[0] in result.notes[1]
    named = [g for g in settings(tmp_path)["config_groups"].values() if g["targets"] != ["Linear"]]
    if shared:
        (group,) = named
        assert sorted(group["targets"]) == sorted(joined) and not group["input_activations"]
        assert (group["weights"]["num_bits"], group["weights"]["group_size"]) == shared
    else:
        assert not named and settings(tmp_path)["ignore"] == [*joined, "lm_head"]
    error = 1e-2 if "activations" in options else 1e-5
    torch.testing.assert_close(stock_logits(tmp_path), model(IDS).logits, atol=error, rtol=0)


def test_the_commands_prune_quantise_and_export(tmp_path, capsys):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 256}
    dense = folders.transformer_folder(tmp_path / "dense", "Qwen2ForCausalLM", **sizes)
    small, out = tmp_path / "small", tmp_path / "out"
    for line in (
        f"prune {dense} --ratio 0.5 --target vllm --bits 4 --no-calibration --out {small}",
        f"export {small} --out {out} --json",
    ):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            main(line.split())
    assert json.loads(capsys.readouterr().out)["difference"] < 1e-5
    assert (out / "tokenizer.json").is_file() and not (out / "prunus.json").exists()
    torch.testing.assert_close(stock_logits(out), prunus.load(small)(IDS).logits)


def test_a_sentence_model_keeps_its_pooling(tmp_path):
    import transformers

    model = folders.sentence_model(tmp_path / "dense")
    prunus.quantize(model, only="*encoder*")
    prunus.export(model, tmp_path / "out")
    # This library calls forward itself, past the hook that would unpack the weights.
    unpacking = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
    loaded = type(model)(str(tmp_path / "out"), model_kwargs=unpacking)
    torch.testing.assert_close(loaded.encode(["a good film"]), model.encode(["a good film"]))


@pytest.mark.parametrize(
    ("name", "pruning", "options", "message"),
    [
        ("LlamaForCausalLM", None, None, "quantise this one first"),
        ("GPT2LMHeadModel", None, {}, "nn.Linear, and .* Conv1D"),
        ("LlamaForCausalLM", None, {"bits": 4, "group_size": 16}, "groups of 16"),
        ("LlamaForCausalLM", None, {"bits": 4, "group_size": 64}, "rows of 96"),
        ("LlamaForCausalLM", None, {"only": "*q_proj"}, "no layer"),
        ("LlamaForCausalLM", {"only": "*layers.0*"}, {}, "does not describe"),
        ("Qwen2ForCausalLM", {"uniform": True}, {}, "lost some"),
    ],
)
def test_what_the_format_cannot_state(tmp_path, name, pruning, options, message):
    model = folders.transformer(name)
    if pruning:
        prunus.prune(model, ratio=0.5, **pruning)
    if options is not None:
        prunus.quantize(model, **options)
    with pytest.raises(PrunusError, match=message):
        prunus.export(model, tmp_path / "out")
    assert not os.listdir(tmp_path)


def test_a_head_of_ones_own_is_not_left_behind(tmp_path):
    with pytest.raises(PrunusError, match="only the LlamaForCausalLM"):
        prunus.export(nn.Sequential(llama(), nn.Linear(2, 2)), tmp_path)


def test_a_folder_that_differs_from_the_model_is_not_written(tmp_path, monkeypatch):
    model = llama()
    prunus.quantize(model)
    model.lm_head.register_forward_hook(lambda *given: given[2] + 1)
    with pytest.raises(PrunusError, match="from the model's"):
        prunus.export(model, tmp_path / "out")
    packed = compressed._packed
    monkeypatch.setattr(
        compressed, "_packed", lambda x, scheme: packed(replace(x, scale=x.scale * 1.01), scheme)
    )
    with pytest.raises(PrunusError, match="other values"):
        prunus.export(model, tmp_path / "out")
    assert not os.listdir(tmp_path)
