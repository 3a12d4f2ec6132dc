"""prunus.export. The ONNX files are run here too, on inputs that the export never saw."""

import json
import os
from collections import Counter

import model_folders as folders
import pytest
import torch
from torch import nn

import prunus
from prunus import PrunusError
from prunus.cli import main

CONVERTER = """
import json, pathlib, sys
config = json.loads(pathlib.Path(sys.argv[1], "config.json").read_text())
pathlib.Path(sys.argv[3]).write_text(str(config["intermediate_size"]))
sys.exit("no such architecture" if config["model_type"] == "mistral" else 0)
"""


def run(path, **inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return torch.tensor(session.run(None, {k: x.numpy() for k, x in inputs.items()})[0])


def cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 32))


def test_a_pruned_cnn_takes_other_sizes_and_keeps_its_mode(tmp_path):
    model, x = cnn(), torch.randn(1, 3, 8, 8)
    prunus.prune(model, x, ratio=0.5)
    result = prunus.export(model, tmp_path / "a.onnx", x)
    assert model.training and os.listdir(tmp_path) == ["a.onnx"]
    assert result.inputs == {"input": ["batch", 3, "height", "width"]}
    assert result.bytes == result.path.stat().st_size and result.difference < 1e-5
    other = torch.randn(5, 3, 11, 7)
    torch.testing.assert_close(run(result.path, input=other), model.eval()(other))


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "LlamaForCausalLM"])
def test_the_command_exports_a_text_model_with_its_mask(tmp_path, capsys, name):
    model = folders.transformer(name, num_hidden_layers=1)
    prunus.prune(model, ratio=0.5)
    prunus.save(model, tmp_path / "small")
    with pytest.raises(SystemExit):
        main(["export", str(tmp_path / "small"), "--out", str(tmp_path / "a.onnx"), "--json"])
    shapes = json.loads(capsys.readouterr().out)["inputs"]
    assert shapes["input_ids"] == shapes["attention_mask"] == ["batch", "sequence"]
    texts = ["a good film", "bad", "too long"]
    batch = folders.tokenizer()(
        texts, padding=True, return_tensors="pt", return_token_type_ids=True
    )
    batch = {key: batch[key] for key in shapes}
    torch.testing.assert_close(run(tmp_path / "a.onnx", **batch), model(**batch).logits)


class Branching(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[1] < 5 else x * 3


def test_a_size_on_which_the_code_branches_is_fixed(tmp_path):
    result = prunus.export(Branching(), tmp_path / "a.onnx", torch.randn(2, 4))
    assert result.inputs == {"x": ["batch", 4]} and "sequence" in result.notes[0]


class TwoFaced(nn.Module):
    def forward(self, x):
        return x + 1 if torch.compiler.is_exporting() else x + 2


def test_a_file_that_differs_from_the_model_replaces_nothing(tmp_path):
    pytest.importorskip("onnxruntime")
    (tmp_path / "a.onnx").write_text("older")
    with pytest.raises(PrunusError, match="from the model's"):
        prunus.export(TwoFaced(), tmp_path / "a.onnx", torch.randn(2))
    assert os.listdir(tmp_path) == ["a.onnx"] and (tmp_path / "a.onnx").read_text() == "older"


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_weights_stay_integers(tmp_path, bits):
    import onnx

    model, x = cnn().eval(), torch.randn(16, 3, 8, 8)
    floats = sum(weight.nbytes for weight in model.parameters())
    prunus.quantize(model, x, bits=bits, data=[x])
    result = prunus.export(model, tmp_path / "a.onnx", x)
    graph = onnx.load(result.path).graph
    operators = Counter(node.op_type for node in graph.node)
    assert operators["DequantizeLinear"] > operators["QuantizeLinear"] >= (bits == 8)
    assert sum(len(tensor.raw_data) for tensor in graph.initializer) < 0.4 * floats
    torch.testing.assert_close(run(result.path, input=x), model(x), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("LlamaForCausalLM", {"target": "llama.cpp"}, None),
        ("LlamaForCausalLM", {"only": ["*layers.0*"]}, "does not describe"),
        ("Qwen2ForCausalLM", {"uniform": True}, "lost some"),
        ("MistralForCausalLM", {"uniform": True}, "no such architecture"),
    ],
)
def test_gguf_goes_through_the_converter(tmp_path, name, options, message):
    model = prunus.load(folders.transformer_folder(tmp_path / "dense", name))
    (tmp_path / "dense" / "convert_hf_to_gguf.py").write_text(CONVERTER)
    prunus.prune(model, ratio=0.6, **options)
    if message:
        with pytest.raises(PrunusError, match=message):
            prunus.export(model, tmp_path / "a.gguf", converter=tmp_path / "dense")
    else:
        prunus.export(model, tmp_path / "a.gguf", converter=tmp_path / "dense")
        assert (tmp_path / "a.gguf").read_text() == "32"
    assert len(os.listdir(tmp_path)) == (1 if message else 2)


@pytest.mark.parametrize("name", ["a.onnx", "a-Q8_0"])
def test_a_converter_needs_the_name_of_a_gguf_file(tmp_path, name):
    with pytest.raises(PrunusError, match=r"does not end in \.gguf"):
        prunus.export(torch.nn.Linear(2, 2), tmp_path / name, torch.ones(1, 2), converter=tmp_path)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("name", "example", "message"),
    [
        ("a.pt", torch.ones(2), r"\.onnx or \.gguf"),
        ("a.gguf", None, "llama.cpp's source"),
        ("a.onnx", None, "Pass an example"),
        ("a.onnx", torch.ones(3), "rejects the example"),
        ("a.onnx", lambda model: model(torch.ones(2)), "not a function"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, name, example, message):
    pytest.importorskip("onnxruntime")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(PrunusError, match=message):
        prunus.export(nn.Linear(2, 2), tmp_path / name, example)
    assert not os.listdir(tmp_path)


def test_outputs_under_the_same_key_of_two_dicts_are_both_exported(tmp_path):
    import onnxruntime

    class Heads(nn.Linear):
        def forward(self, x):
            return {"intent": {"logits": super().forward(x)}, "slots": {"logits": x * 2}}

    prunus.export(Heads(4, 3), tmp_path / "a.onnx", torch.randn(2, 4))
    outputs = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_outputs()
    assert [each.name for each in outputs] == ["intent_logits", "slots_logits"]
