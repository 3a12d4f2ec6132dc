"""prunus.save and prunus.load."""

import copy
import json
import os
import shutil
import socket
from pathlib import Path

import model_folders as folders
import pytest
import torch
from torch import nn

import prunus
from prunus import PrunusError
from prunus.base.extras import require
from prunus.checkpoint import tensors
from prunus.libraries import empty

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"


def mlp(hidden=8):
    return nn.Sequential(nn.Linear(4, hidden), nn.ReLU(), nn.Linear(hidden, 2))


class Awkward(nn.Module):
    """Tied weights, and tensors that a state dict leaves out."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 6), nn.Linear(6, 10)
        self.head.weight = self.embed.weight
        self.up, self.norm, self.down = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Linear(16, 6)
        self.register_buffer("gain", torch.rand(16), persistent=False)
        self.shift = torch.rand(16)
        self.last = None

    def forward(self, ids):
        self.last = ids
        hidden = self.norm(self.up(self.embed(ids))) * self.gain + self.shift
        return self.head(self.down(hidden.relu()))


@pytest.fixture
def saved(tmp_path):
    model = mlp()
    prunus.prune(model, torch.randn(3, 4), ratio=0.5)
    prunus.save(model, tmp_path / "saved")
    return tmp_path / "saved"


@pytest.fixture
def offline(monkeypatch):
    attempts = []

    def refuse(*address, **_):
        attempts.append(address)
        raise RuntimeError("this test has no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


def edit_manifest(folder, change):
    data = json.loads((folder / "prunus.json").read_text())
    change(data)
    (folder / "prunus.json").write_text(json.dumps(data))


def uneven(name):
    model = folders.transformer(name)
    example = folders.example_of(model)
    hidden = [g.name for g in prunus.analyze(model, example).groups if g.kind == "hidden"]
    prunus.prune(model, example, ratio={"heads": 0.5, hidden[0]: 0.5})
    return model, example


def test_ties_buffers_and_loose_tensors_survive_two_prunings(tmp_path):
    model, ids = Awkward(), torch.arange(10)
    model(ids)  # moves the running statistics, and leaves a tensor that a fresh model lacks
    for _ in range(2):
        prunus.prune(model.eval(), ids, ratio=0.5)
    prunus.save(model, tmp_path)
    fresh = Awkward().eval()
    weight = fresh.up.weight
    assert prunus.load(tmp_path, fresh) is fresh
    assert torch.equal(fresh(ids), model(ids)) and repr(fresh) == repr(model)
    assert fresh.head.weight is fresh.embed.weight and fresh.up.weight is weight
    assert fresh.gain.shape == (4,) and "gain" not in fresh.state_dict()


def test_a_loaded_model_is_pruned_and_saved_again(saved, tmp_path):
    model, x = prunus.load(saved, mlp()), torch.randn(3, 4)
    prunus.prune(model, x, ratio=0.5)
    prunus.save(model, tmp_path / "again")
    again = prunus.load(tmp_path / "again", mlp())
    assert again[0].out_features == 2 and torch.equal(again(x), model(x))


def test_each_tensor_keeps_its_dtype_and_a_meta_model_is_filled(tmp_path):
    model = mlp()
    prunus.prune(model, torch.randn(3, 4), ratio=0.5)
    model[0].bfloat16()
    prunus.save(model, tmp_path)
    for fresh in (mlp(), mlp().to("meta")):
        loaded = prunus.load(tmp_path, fresh)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert all(parameter.requires_grad for parameter in loaded.parameters())


def test_views_of_one_storage_and_wrappers_are_saved(tmp_path):
    model, flat = mlp(), torch.randn(40)
    model[0].weight.data, model[0].bias.data = flat[:32].view(4, 8).T, flat[32:]
    model[2].bias.data = flat[:2]
    prunus.save(nn.DataParallel(model), tmp_path)
    torch.testing.assert_close(prunus.load(tmp_path, mlp()).state_dict(), model.state_dict())


def test_format_version_1_still_loads():
    model = prunus.load(FORMAT_1, mlp())
    assert model[0].out_features == model[2].in_features == 4
    assert model(torch.ones(4)).tolist() == [456, 456]


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForSequenceClassification"])
def test_transformers_are_rebuilt_and_stock_loading_fails(tmp_path, name, offline):
    import transformers

    model, example = uneven(name)
    config, state = model.config.to_dict(), torch.get_rng_state()
    prunus.save(model, tmp_path)
    loaded = prunus.load(tmp_path)
    assert type(loaded) is type(model) and not loaded.training
    assert torch.equal(loaded(**example).logits, model(**example).logits)
    assert model.config.to_dict() == config and torch.equal(torch.get_rng_state(), state)
    for loader in (type(model), transformers.AutoModel):
        with pytest.raises((OSError, ValueError)):
            loader.from_pretrained(tmp_path)


def test_the_tokenizer_and_generation_config_travel_with_the_model(tmp_path):
    import transformers

    source = folders.transformer_folder(tmp_path / "dense", "GPT2LMHeadModel")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model.generation_config.max_new_tokens = 5
    ids = folders.example_of(model)["input_ids"]
    prunus.prune(model, ids, ratio=0.5)
    prunus.save(model, tmp_path / "first")
    shutil.rmtree(source)
    prunus.save(prunus.load(tmp_path / "first"), tmp_path / "second")
    loaded = prunus.load(tmp_path / "second")
    assert torch.equal(loaded.generate(ids), model.generate(ids))
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "second")
    assert tokenizer("a good film").input_ids == [3, 16, 5]


def test_diffusers_and_timm_are_rebuilt(tmp_path, offline):
    unet_inputs = torch.randn(1, 4, 8, 8), 3, torch.randn(1, 5, 12)
    cases = [(folders.unet(), unet_inputs), (folders.timm_model(), [torch.randn(1, 3, 32, 32)])]
    for index, (model, inputs) in enumerate(cases):
        prunus.prune(model, inputs, ratio=0.5)
        prunus.save(model, tmp_path / str(index))
        assert torch.equal(prunus.load(tmp_path / str(index))(*inputs)[0], model(*inputs)[0])


def test_a_library_model_that_was_altered_asks_for_a_fresh_one(tmp_path):
    def build():
        model = folders.timm_model()
        model.blocks[0].mlp.act = nn.Tanh()
        return model

    model, x = build(), torch.randn(1, 3, 32, 32)
    with pytest.warns(UserWarning, match="cannot rebuild"):
        prunus.save(model, tmp_path)
    with pytest.raises(PrunusError, match="model="):
        prunus.load(tmp_path)
    assert torch.equal(prunus.load(tmp_path, build())(x), model(x))


def test_nothing_is_overwritten(saved, tmp_path):
    before = {file: file.read_bytes() for file in saved.iterdir()}
    for target in (saved, saved / "prunus.json", saved / "prunus.json" / "below"):
        with pytest.raises(PrunusError, match=r"already exists|Cannot write"):
            prunus.save(mlp(), target)
    assert {file: file.read_bytes() for file in saved.iterdir()} == before


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_save_leaves_nothing(tmp_path, monkeypatch, exists, failure):
    def fail(_, path):
        path.write_bytes(b"half")
        raise failure

    monkeypatch.setattr(tensors, "write", fail)
    with pytest.raises(PrunusError if isinstance(failure, OSError) else KeyboardInterrupt):
        prunus.save(mlp(), tmp_path if exists else tmp_path / "new" / "deep")
    assert os.listdir(tmp_path) == []


def test_a_meta_model_is_not_saved(tmp_path):
    with pytest.raises(PrunusError, match="meta device"):
        prunus.save(mlp().to("meta"), tmp_path)


@pytest.mark.parametrize("name", ["prunus.json", "prunus.safetensors"])
def test_truncated_files(saved, name):
    (saved / name).write_bytes((saved / name).read_bytes()[:-9])
    with pytest.raises(PrunusError, match=f"{name}.*truncated"):
        prunus.load(saved, mlp())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "newer format"),
        ({"format": "other"}, "not written by prunus"),
        ({"edits": {"slices": 3}}, "damaged"),
        ({"files": ["../other.safetensors"]}, "damaged"),
        ({"library": "os", "dense": {}}, "builds models only with"),
        ({"dense": json.loads("[" * 70 + "]" * 70)}, "nested"),
    ],
)
def test_damaged_and_newer_manifests(saved, change, message):
    edit_manifest(saved, lambda data: data.update(change))
    with pytest.raises(PrunusError, match=message):
        prunus.load(saved)


def test_a_folder_that_prunus_did_not_write(tmp_path):
    with pytest.raises(PrunusError, match=r"holds no prunus\.json"):
        prunus.load(tmp_path)


@pytest.mark.parametrize(
    "build",
    [
        lambda: mlp(hidden=12),
        lambda: mlp(hidden=4),
        lambda: mlp().append(nn.Linear(2, 2)),
        lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)),
        lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2, bias=False)),
    ],
)
def test_another_model_is_refused_and_unchanged(saved, build):
    model = build()
    before = copy.deepcopy(model)
    with pytest.raises(PrunusError, match="another model"):
        prunus.load(saved, model)
    assert repr(model) == repr(before)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"auto_map": {"AutoModel": "planted.Model", "AutoConfig": "planted.Config"}},
        {"attn_implementation": "someone/kernel", "experts_implementation": "someone/kernel"},
        {"_attn_implementation_internal": "someone/kernel"},
        {"attribute_map": {"x": "_attn_implementation_internal"}, "x": "someone/kernel"},
    ],
)
def test_settings_that_name_code_are_ignored(tmp_path, settings, offline):
    model = folders.transformer("LlamaForCausalLM")
    prunus.save(model, tmp_path)
    (tmp_path / "planted.py").write_text("raise SystemExit('ran')")
    edit_manifest(tmp_path, lambda d: [d[k]["config"].update(settings) for k in ("dense", "plain")])
    loaded, example = prunus.load(tmp_path), folders.example_of(model)
    assert loaded.config._attn_implementation == "sdpa" and not hasattr(loaded.config, "auto_map")
    assert torch.equal(loaded(**example).logits, model(**example).logits)


def timm_recipe(name, **arguments):
    return "timm", {"name": name, "arguments": arguments, "settings": {}}


def hf_recipe(name, **config):
    return "transformers", {"class": name, "config": config}


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (hf_recipe("pipeline"), "no model class"),
        (hf_recipe("Trainer"), "no model class"),
        (hf_recipe("BertModel", quantization_config={"quant_method": "x"}), "quantised"),
        (hf_recipe("DetrModel", backbone="someone/model"), "timm's own"),
        (hf_recipe("TimmWrapperModel", architecture="hf-hub:someone/model"), "timm's own"),
        (hf_recipe("TimmWrapperModel", model_args={"checkpoint_path": "a.pth"}), "may not set"),
        (hf_recipe("BertModel", hidden_size=12, num_hidden_layers=10**9), "limit"),
        (("diffusers", {"class": "DiffusionPipeline", "config": {}}), "no model class"),
        (timm_recipe("hf-hub:someone/model"), "timm's own"),
        (timm_recipe("local-dir:."), "timm's own"),
        (timm_recipe("resnet18", checkpoint_path="a.pth"), "may not set"),
        (timm_recipe("resnet18", pretrained=True), "may not set"),
        (("torchvision", {"name": "get_model"}), "no model"),
    ],
)
def test_recipes_that_would_fetch_or_run_something(saved, recipe, message, offline, monkeypatch):
    require(recipe[0])
    monkeypatch.setattr(empty, "MAX_PARTS", 500)
    edit_manifest(saved, lambda data: data.update(library=recipe[0], dense=recipe[1]))
    with pytest.raises(PrunusError, match=message):
        prunus.load(saved)


@pytest.mark.parametrize("name", ["prunus.safetensors", "model.safetensors"])
def test_zeroed_weights_are_refused(saved, tmp_path, name):
    if name == "model.safetensors":
        saved = tmp_path / "plain"
        prunus.save(folders.transformer("GPT2LMHeadModel"), saved)
    (saved / name).write_bytes((saved / name).read_bytes()[:-20] + bytes(20))
    with pytest.raises(PrunusError, match=f"{name}.*digest"):
        prunus.load(saved, mlp())


def test_a_complex_buffer_is_saved(tmp_path):
    model, fresh = mlp(), mlp()
    for each in model, fresh:
        each.register_buffer("turns", torch.randn(3, dtype=torch.complex128), persistent=False)
    prunus.save(model, tmp_path)
    assert torch.equal(prunus.load(tmp_path, fresh).turns, model.turns)


@pytest.mark.parametrize("uniform", [False, True])
def test_a_head_that_the_config_ties_and_the_weights_do_not(tmp_path, uniform):
    from safetensors.torch import load_file, save_file

    dense = folders.transformer("T5ForConditionalGeneration", tie_word_embeddings=False)
    dense.save_pretrained(tmp_path / "dense")
    file = tmp_path / "dense" / "model.safetensors"
    head = {"lm_head.weight": torch.randn(folders.VOCAB, 32)}
    save_file({k: v.clone() for k, v in load_file(file).items()} | head, file, {"format": "pt"})
    model = type(dense).from_pretrained(tmp_path / "dense")
    ids = folders.example_of(model)["input_ids"]
    example = {"input_ids": ids, "decoder_input_ids": ids}
    prunus.prune(model, example, ratio=0.25, uniform=uniform)
    prunus.save(model, tmp_path / "small")
    for load in [prunus.load, type(model).from_pretrained][: 1 + uniform]:
        assert torch.equal(load(tmp_path / "small")(**example).logits, model(**example).logits)


@pytest.mark.parametrize("part", ["", "model.layers.1"])
def test_weights_that_were_cast_are_written_once(tmp_path, part):
    model = folders.transformer("LlamaForCausalLM", dtype="bfloat16")
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    model.get_submodule(part).float()
    prunus.save(model, tmp_path)
    assert not (tmp_path / "prunus.safetensors").exists()
    loaded = prunus.load(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
