"""Dropped models in their own libraries: caches, configs, checkpoints and the command line."""

import copy
import inspect
import json

import model_folders as folders
import pytest
import torch
import transformers
from corpus import CASES
from identities import gap, outputs

import prunus
from prunus.cli import main
from prunus.cli.depth import parse_depth

IDS = torch.arange(18).view(2, 9) % 11 + 3
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "vocab_size": 20}
SIZES |= {"num_key_value_heads": 2, "num_hidden_layers": 4, "initializer_range": 0.3}
TYPES = ["sliding_attention", "full_attention"] * 2
SEQ2SEQ = {"d_model": 32, "vocab_size": 20, "decoder_start_token_id": 1}
BART = {"encoder_layers": 3, "decoder_layers": 3, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}


def zeroed(model, *names):
    model = copy.deepcopy(model)
    for name in names:
        for parameter in model.get_submodule(name).parameters():
            parameter.data.zero_()
    return model


def assert_generates_alike(model, want, **options):
    mask = torch.ones_like(IDS)
    mask[0, :2] = 0
    options |= {"attention_mask": mask, "min_new_tokens": 5, "max_new_tokens": 5}
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    ours, theirs = (m.generate(IDS, do_sample=False, **options) for m in (model, want))
    assert gap(list(ours.logits), list(theirs.logits)) < 1e-4


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_generate_is_right_after_single_branches_went_one_by_one(options):
    model = folders.transformer("LlamaForCausalLM", **SIZES)
    gone = ["0.self_attn", "1.self_attn", "1.mlp", "3.mlp"]
    want = zeroed(model, *(f"model.layers.{name}" for name in gone))
    for name in reversed(gone):
        prunus.drop_blocks(model, IDS, names=f"model.layers.{name}")
    assert not any(key.startswith("model.layers.0.input") for key in model.state_dict())
    assert len(model.model.layers) == model.config.num_hidden_layers == 3
    assert_generates_alike(model, want, **options)


def test_a_cache_slot_goes_to_a_layer_of_its_own_type():
    settings = SIZES | {"sliding_window": 3, "head_dim": 8, "layer_types": TYPES}
    model = folders.transformer("Gemma2ForCausalLM", **settings)
    want = zeroed(model, "model.layers.0.self_attn")
    prunus.drop_blocks(model, IDS, names="model.layers.0.self_attn")
    assert [layer.self_attn.layer_idx for layer in model.model.layers[1:]] == [1, 0, 3]
    assert_generates_alike(model, want)
    with pytest.raises(prunus.PrunusError, match="first slot of the cache"):
        prunus.drop_blocks(model, IDS, names="model.layers.2.self_attn")


def test_without_whole_layers_stock_loading_works(tmp_path):
    settings = SIZES | {"sliding_window": 3, "head_dim": 8, "layer_types": TYPES}
    model = folders.transformer("Gemma2ForCausalLM", **settings)
    config, want = model.config, zeroed(model, "model.layers.0", "model.layers.3")
    prunus.drop_blocks(model, IDS, names="model.layers.3")
    prunus.drop_blocks(model, IDS, names="model.layers.0")
    assert model.config.layer_types == ["full_attention", "sliding_attention"]
    assert (config.num_hidden_layers, config.layer_types) == (4, TYPES)  # others may share it
    prunus.save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_generates_alike(prunus.load(tmp_path / "ours"), want)
    for folder in ("ours", "theirs"):
        assert_generates_alike(type(model).from_pretrained(tmp_path / folder), want)


@pytest.mark.parametrize(
    ("name", "settings", "layer", "counts"),
    [
        (
            "BartForConditionalGeneration",
            BART,
            "model.decoder.layers.0",
            {"encoder_layers": 3, "decoder_layers": 2},
        ),
        (
            "T5ForConditionalGeneration",
            {"num_layers": 3, "num_decoder_layers": 2},
            "encoder.block.1",
            {"num_layers": 2, "num_decoder_layers": 2},
        ),
        (
            "T5ForConditionalGeneration",
            {"num_layers": 3},
            "decoder.block.1",
            {"num_layers": 3, "num_decoder_layers": 2},
        ),
    ],
)
def test_each_stack_of_an_encoder_decoder_keeps_its_own_count(
    name, settings, layer, counts, tmp_path
):
    model = folders.transformer(name, **SEQ2SEQ, **settings)
    want = copy.deepcopy(model)
    want.get_submodule(layer).register_forward_hook(
        lambda _, args, out: (args[0], *out[1:]) if isinstance(out, tuple) else args[0]
    )
    prunus.drop_blocks(model, {"input_ids": IDS, "decoder_input_ids": IDS[:, :4]}, names=layer)
    assert {key: getattr(model.config, key) for key in counts} == counts
    prunus.save(model, tmp_path)
    assert_generates_alike(model, want)
    assert_generates_alike(type(model).from_pretrained(tmp_path), want)


def test_generate_is_part_of_the_check_for_an_encoder_decoder():
    """T5 sizes its decoder's cache by the encoder's depth, which a plain call does not show."""
    model = folders.transformer("T5ForConditionalGeneration", **SEQ2SEQ, num_layers=3)
    want = zeroed(model, "encoder.block.1")
    example = {"input_ids": IDS, "decoder_input_ids": IDS[:, :4]}
    prunus.drop_blocks(model, example, names="encoder.block.1")
    assert_generates_alike(model, want)


def test_the_norms_of_a_post_norm_layer_go_only_with_the_whole_layer():
    model = folders.transformer("BertForSequenceClassification")
    whole, layer = copy.deepcopy(model), "bert.encoder.layer.0"
    want = zeroed(model, f"{layer}.attention.output.dense", f"{layer}.output.dense")
    prunus.drop_blocks(model, IDS, names=prunus.analyze(model, IDS).blocks[:2])
    torch.testing.assert_close(model(IDS).logits, want(IDS).logits)
    prunus.drop_blocks(whole, IDS, names=layer)
    assert (model.config.num_hidden_layers, whole.config.num_hidden_layers) == (2, 1)


@pytest.mark.parametrize(
    ("name", "block", "last"),
    [
        ("transformers/bloom", "transformer.h.0.self_attention", "dense"),  # adds inside itself
        ("transformers/falcon", "transformer.h.1.mlp", "dense_4h_to_h"),  # parallel, in place
        ("transformers/mamba", "backbone.layers.0.mixer", "out_proj"),
        ("timm/swin_tiny_patch4_window7_224", "layers.0.blocks.1.attn", "proj"),
        ("diffusers/cogvideox", "transformer_blocks.0.attn1", "to_out"),
        ("diffusers/cogvideox", "transformer_blocks.1.ff", "net.2"),
        ("diffusers/unet2d", "mid_block.attentions.0", "to_out"),
    ],
)
def test_a_dropped_branch_equals_a_zeroed_one_on_other_inputs_and_reloads(
    name, block, last, tmp_path
):
    case = CASES[name]()
    other = prunus.Inputs(*case.other_args, **case.other_kwargs)
    dense, want = copy.deepcopy(case.model), outputs(zeroed(case.model, f"{block}.{last}"), other)
    assert gap(outputs(dense, other), want) > 1e-3
    weights = sum(p.numel() for p in dense.get_submodule(block).parameters())
    report = prunus.drop_blocks(case.model, prunus.Inputs(*case.args, **case.kwargs), names=block)
    prunus.save(case.model, tmp_path)
    for model in (case.model, prunus.load(tmp_path, dense)):
        assert gap(outputs(model, other), want) < 1e-5
        assert sum(p.numel() for p in model.parameters()) == report.params_after
    assert report.params_before - report.params_after >= weights


def test_a_diffusion_transformer_loses_a_layer_and_loads_plainly(tmp_path):
    case = CASES["diffusers/cogvideox"]()
    call = prunus.Inputs(*case.args, **case.kwargs)
    prunus.drop_blocks(case.model, call, ratio=0.5, whole_layers=True, data=[call])
    prunus.save(case.model, tmp_path)
    loaded = type(case.model).from_pretrained(tmp_path)
    assert len(loaded.transformer_blocks) == 1
    assert gap(outputs(loaded, call), outputs(case.model, call)) < 1e-5


@pytest.mark.parametrize("way", ["as it is", "copied", "loaded"])
def test_save_pretrained_without_a_single_block_gives_no_wrong_model(way, tmp_path):
    model = folders.transformer("LlamaForCausalLM", **SIZES)
    prunus.drop_blocks(model, IDS, names="model.layers.1.mlp")
    if way == "loaded":
        prunus.save(model, tmp_path / "ours")
        model = prunus.load(tmp_path / "ours")
    model = copy.deepcopy(model) if way == "copied" else model
    with pytest.warns(UserWarning, match="will refuse the folder"):
        model.save_pretrained(tmp_path / "theirs")
    with pytest.raises(OSError, match=r"prunus\.save"):
        type(model).from_pretrained(tmp_path / "theirs")
    prunus.drop_blocks(model, IDS, names="model.layers.1.self_attn")  # now a whole layer is gone
    model.save_pretrained(tmp_path / "whole")
    assert_generates_alike(type(model).from_pretrained(tmp_path / "whole"), model)


@pytest.mark.parametrize("name", ["layers.1.mlp", "layers.1"])
def test_save_pretrained_knows_of_a_drop_through_a_part_of_the_model(name, tmp_path):
    model = folders.transformer("LlamaForCausalLM", **SIZES)
    other = type(model)(model.config)
    prunus.drop_blocks(model.model, IDS, names=name)
    with pytest.warns(UserWarning, match="will refuse the folder"):
        model.save_pretrained(tmp_path / "theirs")
    with pytest.raises(OSError, match=r"prunus\.save"):
        type(model).from_pretrained(tmp_path / "theirs")
    prunus.save(model, tmp_path / "ours")
    assert_generates_alike(prunus.load(tmp_path / "ours"), model)
    assert "save_pretrained" not in vars(other)


def test_save_pretrained_knows_that_a_layers_form_follows_its_position(tmp_path):
    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [3], "num_heads": [2]}
    config = transformers.SwinConfig(**sizes, window_size=4, drop_path_rate=0.0)
    model = transformers.SwinForImageClassification(config).eval()
    prunus.drop_blocks(model, torch.randn(1, 3, 16, 16), names="swin.encoder.layers.0.blocks.0")
    with pytest.warns(UserWarning, match="will refuse the folder"):
        model.save_pretrained(tmp_path)


def test_diffusers_saves_nothing_that_would_load_wrong(tmp_path):
    case = CASES["diffusers/cogvideox"]()
    model, call = case.model, prunus.Inputs(*case.args, **case.kwargs)
    signature = inspect.signature(model.save_pretrained)
    prunus.drop_blocks(model, call, names="transformer_blocks.1.ff")
    assert inspect.signature(model.save_pretrained) == signature
    with pytest.raises(prunus.PrunusError, match=r"prunus\.save"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_kind_selects_blocks_wherever_a_selector_is_taken():
    model = folders.transformer("LlamaForCausalLM", **SIZES)
    dropped = prunus.drop_blocks(model, IDS, ratio=0.5, only="feed_forward").plan.dropped
    assert len(dropped) == 2 and all(name.endswith(".mlp") for name in dropped)


def test_the_block_that_makes_a_shared_position_bias_is_left_alone():
    model = folders.transformer("T5ForConditionalGeneration", num_layers=2)
    example = {"input_ids": IDS, "decoder_input_ids": IDS[:, :4]}
    report = prunus.drop_blocks(model, example, ratio=0.5, only="encoder", kinds="attention")
    assert report.plan.dropped == ["encoder.block.1.layer.0.SelfAttention"]
    why = report.left_alone["encoder.block.0.layer.0.SelfAttention"]
    assert "that encoder.block.1.layer.0.SelfAttention needs" in why


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_:
        main([str(argument) for argument in arguments])
    out, err = capsys.readouterr()
    return exit_.value.code, out if exit_.value.code == 0 else err


def test_the_command_narrows_then_drops_and_reports_both(tmp_path, capsys):
    folder = folders.transformer_folder(tmp_path / "in", "LlamaForCausalLM", num_hidden_layers=4)
    out, page = tmp_path / "out", tmp_path / "new" / "page.HTML"
    flags = ["--ratio", "0.5", "--drop-blocks", "50%", "--whole-layers", "--no-calibration"]
    flags += ["--ignore", "model.layers.[0-2]", "--report", page, "--json"]
    status, text = command(capsys, "prune", folder, "--out", out, *flags)
    assert status == 0, text
    result, model = json.loads(text), prunus.load(out)
    assert result["dropped_layers"] == ["model.layers.3"]
    assert result["groups"]
    assert result["params_after"] == sum(parameter.numel() for parameter in model.parameters())
    assert "model.layers.3.mlp" in page.read_text(encoding="utf-8")


def test_the_command_drops_what_inspect_names(tmp_path, capsys):
    folder = folders.transformer_folder(tmp_path / "in", "GPT2LMHeadModel")
    assert command(capsys, "inspect", folder, "--report", tmp_path / "found.json")[0] == 0
    name = json.loads((tmp_path / "found.json").read_text())["blocks"][1]["name"]
    status, text = command(capsys, "prune", folder, "--out", tmp_path / "a", "--drop-blocks", name)
    assert status == 0
    assert "transformer.h.0.mlp  feed_forward" in text
    flags = ["--drop-blocks", name, "--report", tmp_path / "page.pdf"]
    status, text = command(capsys, "prune", folder, "--out", tmp_path / "b", *flags)
    assert "must end in .html" in text
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("text", ["0.25", ".25", "0,25", " 25% ", "25 %"])
def test_shares_as_people_type_them(text):
    assert parse_depth([text], False)["ratio"] == 0.25


def test_names_are_repeated_or_separated_by_commas():
    assert parse_depth(["a.0, a.1,", "3.1"], False) == {"names": ["a.0", "a.1", "3.1"]}
    for texts in (["100%"], ["-0.1"], ["1.2.3%"]):
        with pytest.raises(prunus.PrunusError, match="--drop-blocks"):
            parse_depth(texts, False)
