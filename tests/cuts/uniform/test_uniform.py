"""uniform=True: checkpoints that stock from_pretrained loads."""

import copy

import model_folders as folders
import pytest
import torch
from torch import nn

import prunus
from prunus import PrunusError

HALF_DECODER = {"intermediate_size": 48, "num_attention_heads": 4}
HALF_OF = {
    "LlamaForCausalLM": HALF_DECODER,
    "Qwen2ForCausalLM": HALF_DECODER | {"head_dim": 8},
    "Qwen3ForCausalLM": HALF_DECODER,
    "MistralForCausalLM": HALF_DECODER,
    "GemmaForCausalLM": HALF_DECODER,
    "Gemma2ForCausalLM": HALF_DECODER,
    "GPT2LMHeadModel": {"n_inner": 64, "n_head": 4},
    "BertForSequenceClassification": {"intermediate_size": 48, "num_attention_heads": 8},
    "ViTForImageClassification": HALF_DECODER | {"head_dim": 8},
}


def stock_config(model, example, folder):
    """The config that stock loading finds, once every way of loading gives the same logits."""
    prunus.save(model, folder)
    stock, info = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    dense = folders.transformer(type(model).__name__)
    for loaded in (stock, prunus.load(folder), prunus.load(folder, dense)):
        torch.testing.assert_close(loaded(**example).logits, model(**example).logits)
    return stock.config.to_dict()


@pytest.mark.parametrize("name", HALF_OF)
def test_stock_loading_gives_the_pruned_model(tmp_path, name):
    model = folders.transformer(name)
    example = folders.example_of(model)
    prunus.prune(model, example, ratio=0.5, uniform=True)
    assert HALF_OF[name].items() <= stock_config(model, example, tmp_path).items()


def test_heads_that_divide_the_width_stay_whole_and_the_report_says_why():
    model = folders.transformer("BertForSequenceClassification")
    report = prunus.prune(model, folders.example_of(model), ratio=0.5, uniform=True)
    reasons = [why for name, why in report.left_alone.items() if name.endswith(":heads")]
    assert len(reasons) == 2 and all("num_attention_heads" in why for why in reasons)
    assert any("Left whole" in note for note in report.notes)


def test_such_heads_go_together_with_the_residual_stream(tmp_path):
    model = folders.transformer("BertForSequenceClassification")
    example = folders.example_of(model)
    prunus.prune(model, example, ratio=0.3, kinds=["hidden", "heads", "residual"], uniform=True)
    config = stock_config(model, example, tmp_path)
    assert (config["hidden_size"], config["num_attention_heads"]) == (48, 6)


def test_the_configs_own_rules_are_obeyed(tmp_path):
    model = folders.transformer("LlamaForCausalLM")
    example = folders.example_of(model)
    prunus.prune(model, example, ratio=0.35, uniform=True)  # 6 heads do not divide 64
    assert stock_config(model, example, tmp_path)["num_attention_heads"] == 4


def test_uneven_ratios_are_evened_out_and_pruning_again_stays_plain(tmp_path):
    model = folders.transformer("GPT2LMHeadModel")
    example = folders.example_of(model)
    prunus.prune(model, example, ratio={"*.0.mlp": 0.25, "*.1.mlp": 0.75}, uniform=True)
    assert model.config.n_inner == 64
    prunus.prune(model, example, ratio=0.5, uniform=True)
    assert stock_config(model, example, tmp_path)["n_inner"] == 32


def test_a_budget_is_met_with_plain_widths(tmp_path):
    model = folders.transformer("Qwen2ForCausalLM")
    example = folders.example_of(model)
    report = prunus.prune(model, example, keep_params=0.7, data=[example], uniform=True)
    assert 0.55 < report.params_after / report.params_before <= 0.7
    stock_config(model, example, tmp_path)


def test_save_pretrained_and_a_static_cache_work_directly(tmp_path):
    model = folders.transformer("Qwen2ForCausalLM")
    ids = folders.example_of(model)["input_ids"]
    prunus.prune(model, ids, ratio=0.5, uniform=True)
    model.save_pretrained(tmp_path)
    stock = type(model).from_pretrained(tmp_path)
    assert torch.equal(
        stock.generate(ids, max_new_tokens=4, cache_implementation="static"),
        model.generate(ids, max_new_tokens=4),
    )


def test_a_diffusers_model(tmp_path):
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 10, "freq_dim": 8}
    model = diffusers.WanTransformer3DModel(**sizes, ffn_dim=40, num_layers=2, in_channels=4).eval()
    inputs = torch.randn(1, 4, 2, 4, 4), torch.tensor([5]), torch.randn(1, 3, 10)
    prunus.prune(model, inputs, ratio=0.5, uniform=True)
    prunus.save(model, tmp_path)
    stock = type(model).from_pretrained(tmp_path)
    assert stock.config.ffn_dim == 20
    for loaded in (stock, prunus.load(tmp_path)):
        torch.testing.assert_close(loaded(*inputs).sample, model(*inputs).sample)


def test_what_no_config_can_state_is_refused():
    with pytest.raises(PrunusError, match="transformers or diffusers"):
        layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        prunus.prune(layers, torch.randn(2, 4), ratio=0.5, uniform=True)
    model = folders.transformer("LlamaForCausalLM")
    example = folders.example_of(model)
    with pytest.raises(PrunusError, match=r"intermediate_size.*layers\.1\.mlp.*not selected"):
        prunus.prune(model, example, ratio=0.5, only="*.0.mlp", uniform=True)
    prunus.prune(model, example, ratio=0.5, only="*.0.mlp")
    with pytest.raises(PrunusError, match="no longer describes"):
        prunus.prune(model, example, ratio=0.5, uniform=True)


def test_a_model_that_its_config_would_not_reproduce_is_left_as_it_was():
    model = folders.transformer("GPT2LMHeadModel")
    model.transformer.h[0].mlp.act = nn.Tanh()
    example, before = folders.example_of(model), copy.deepcopy(model)
    with pytest.raises(PrunusError, match="outputs differ"):
        prunus.prune(model, example, ratio=0.5, uniform=True)
    assert model.config.n_inner is None and repr(model) == repr(before)
    assert torch.equal(model(**example).logits, before(**example).logits)
