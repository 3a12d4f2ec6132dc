"""target= gives only widths that the runtime takes."""

import model_folders as folders
import pytest
from torch import nn

import prunus
from prunus import PrunusError


def llama(**changes):
    return folders.transformer("LlamaForCausalLM", num_hidden_layers=1, **changes)


@pytest.mark.parametrize(
    ("dense", "options", "kept"),
    [
        (1536, {"uniform": True}, 1088),
        (1536, {"uniform": True, "round_to": 16}, 1072),
        (1536, {"target": "llama.cpp"}, 1088),
        (1000, {"target": "llama.cpp"}, 704),
        (2048, {"target": "llama.cpp"}, 1536),
        (1536, {"target": "vllm"}, 1024),
        (1536, {"target": "onnx"}, 1072),
    ],
)
def test_the_width_of_the_mlp(dense, options, kept):
    model = llama(intermediate_size=dense)
    prunus.prune(model, ratio=0.3, kinds="hidden", **options)
    assert model.model.layers[0].mlp.down_proj.in_features == kept


def test_a_budget_keeps_to_the_multiples():
    model = llama(intermediate_size=1536)
    report = prunus.prune(model, keep_params=0.6, target="vllm")
    assert model.config.intermediate_size % 128 == 0
    assert report.params_after <= 0.6 * report.params_before


@pytest.mark.parametrize(("name", "heads"), [("LlamaForCausalLM", 4), ("Qwen2ForCausalLM", 8)])
def test_heads_go_only_where_the_runtime_reads_their_size(name, heads):
    model = folders.transformer(name)
    report = prunus.prune(model, ratio=0.6, target="llama.cpp")
    assert (model.config.num_attention_heads, model.config.intermediate_size) == (heads, 32)
    assert heads == 4 or any("llama.cpp accepts no" in note for note in report.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "llama"}, "Did you mean 'llama.cpp'"),
        ({"target": "vllm", "round_to": 48}, "multiples of 128"),
        ({"target": "vllm"}, "Nothing can be pruned for vllm"),
        ({"target": "vllm", "steps": 2}, "one step"),
    ],
)
def test_what_cannot_be_met_is_refused_before_calibration(options, message):
    model, stages = llama(), set()
    data = [folders.example_of(model)]
    with pytest.raises(PrunusError, match=message):
        prunus.prune(model, ratio=0.5, data=data, progress=lambda s, *_: stages.add(s), **options)
    assert stages <= {"Analysing"}


def test_a_model_without_a_config_is_refused():
    with pytest.raises(PrunusError, match="no stock model"):
        prunus.prune(nn.Linear(2, 2), ratio=0.5, target="llama.cpp")
