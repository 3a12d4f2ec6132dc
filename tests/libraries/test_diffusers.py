"""Whole pipelines: prompts as data, one folder, and LoRAs of the dense model."""

import copy
import json

import model_folders as folders
import pytest
import torch

import prunus
from prunus import PrunusError
from prunus.cli import main
from prunus.libraries.given import understand


def draw(pipe):
    options = {"num_inference_steps": 2, "output_type": "pt"}
    return pipe("a", generator=torch.Generator().manual_seed(0), **options).images


def test_prompts_become_the_denoisers_calls_across_its_timesteps():
    pipe = folders.text_to_image()
    network, _, batches = understand(pipe, None, ["a", "a a"])
    timesteps = sorted({int(batch.args[1]) for batch in batches})
    assert network is pipe.unet and len(batches) == 16
    assert len(timesteps) == 8 and timesteps[0] < 100 and timesteps[-1] > 800


@pytest.mark.parametrize("uniform", [False, True])
def test_a_pipeline_is_saved_and_loaded_whole(tmp_path, uniform):
    pipe = folders.text_to_image()
    prunus.prune(pipe.text_encoder if uniform else pipe, ratio=0.5, uniform=uniform)
    prunus.save(pipe, tmp_path)
    loaded = [prunus.load(tmp_path), prunus.load(tmp_path, folders.text_to_image())]
    loaded += [type(pipe).from_pretrained(tmp_path)] if uniform else []
    assert all(torch.equal(draw(each), draw(pipe)) for each in loaded)


def test_the_command_line_takes_prompts_for_a_denoiser(tmp_path):
    pipe = folders.text_to_image()
    pipe.save_pretrained(tmp_path / "dense")
    (tmp_path / "prompts.txt").write_text("a\n")
    options = f"--subfolder unet --ratio 0.5 --data {tmp_path}/prompts.txt --out {tmp_path}/out"
    with pytest.raises(SystemExit):
        main(["prune", str(tmp_path / "dense"), *options.split()])
    prunus.prune(pipe, ratio=0.5, data=["a"])
    torch.testing.assert_close(prunus.load(tmp_path / "out").state_dict(), pipe.unet.state_dict())


@pytest.mark.parametrize("change", [{"scheduler": ["planted", "A"]}, {"_class_name": ["a", "B"]}])
def test_a_folder_cannot_bring_code(tmp_path, change):
    prunus.save(folders.text_to_image(), tmp_path)
    index = tmp_path / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(PrunusError, match="yourself"):
        prunus.load(tmp_path)


@pytest.mark.parametrize("form", ["diffusers", "alpha", "kohya"])
def test_a_dense_lora_on_the_pruned_pipeline_equals_the_merged_one_pruned(tmp_path, form):
    import diffusers
    from safetensors.torch import load_file, save_file

    merged, small, file = (
        folders.text_to_image(),
        folders.text_to_image(),
        tmp_path / "a.safetensors",
    )
    folders.write_lora(merged, file, 2, ["to_q", "to_out.0", "net.2", "conv1", "conv2"])
    state = {key: value.clone() for key, value in load_file(file).items()}
    if form == "kohya":
        save_file(diffusers.utils.convert_state_dict_to_kohya(state), file)
    elif form == "alpha":
        targets = sorted({key[5:].rsplit(".", 2)[0] for key in state})
        settings = {"unet.r": 2, "unet.lora_alpha": 6, "unet.target_modules": targets}
        save_file(state, file, {"lora_adapter_metadata": json.dumps(settings)})
    plan = prunus.prune(small, ratio=0.5, only=["*attentions*"]).plan
    bare = draw(small)
    small.load_lora_weights(prunus.convert_lora(small, file))
    merged.load_lora_weights(tmp_path, weight_name=file.name)
    merged.fuse_lora()
    merged.unload_lora_weights()
    plan.apply(merged)
    torch.testing.assert_close(draw(small), draw(merged), atol=1e-4, rtol=0)
    assert (draw(small) - bare).abs().max() > 1e-2


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_a_lora_of_peft_follows_cuts_and_dropped_layers(name):
    import peft

    small = folders.transformer(name)
    example = folders.example_of(small)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(copy.deepcopy(small), copy.deepcopy(config))
    lora = copy.deepcopy(peft.get_peft_model_state_dict(tuned))
    report = prunus.prune(small, example, ratio=0.5)
    first = prunus.analyze(small, example).blocks[0].layer
    plan = report.then(prunus.drop_blocks(small, example, names=[first])).plan
    with pytest.warns(UserWarning, match=f"{first}.*no such layer"):
        state = prunus.convert_lora(small, lora)
    with pytest.raises(PrunusError, match="dense layer"):
        prunus.convert_lora(folders.transformer(name), state)
    small = peft.get_peft_model(small, config)
    assert not peft.set_peft_model_state_dict(small, state).unexpected_keys
    merged = tuned.merge_and_unload()
    plan.apply(merged)
    torch.testing.assert_close(small(**example).logits, merged(**example).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"x.lora_A.weight": torch.ones(2, 2)}, "None of these"),
        ("a.bin", "no safetensors"),
        (3, "dict"),
    ],
)
def test_what_is_no_lora_of_this_model(lora, message):
    with pytest.raises(PrunusError, match=message):
        prunus.convert_lora(torch.nn.Sequential(torch.nn.Linear(2, 2)), lora)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_pipeline_without_prompts_or_subfolders_takes_images(tmp_path, channels):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [16], "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DModel(12, channels, channels, **blocks, **sizes)
    dense = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    for part in dense.components.values():
        part.save_pretrained(tmp_path / "flat")
    dense.save_config(tmp_path / "flat")
    pipe = prunus.load(tmp_path / "flat")
    photos = folders.write_images(tmp_path / "photos", ["red", "blue"] * 4)
    pipe.scheduler.set_timesteps(2)  # as a call of the pipeline leaves it
    _, _, (batch,) = understand(pipe, None, photos)
    assert batch.kwargs["sample"].shape == (8, channels, 12, 12)
    assert len(batch.kwargs["timestep"].unique()) > 4
    report = prunus.prune(pipe, ratio=0.5, data=photos)
    assert report.params_after < report.params_before
    prunus.save(pipe, tmp_path / "small")
    torch.testing.assert_close(batch(prunus.load(tmp_path / "small").unet), batch(pipe.unet))
