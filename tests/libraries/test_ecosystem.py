"""Models as users hold them, and pruned models in the tools that come next."""

import collections
import copy
from types import SimpleNamespace

import identities
import pytest
import torch
import torch.distributed as dist
from corpus import CASES
from torch import nn

import prunus
from prunus.base.state import count_parameters

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", ["transformers/llama_eager", "transformers/gpt2"])
@pytest.mark.parametrize("even", [True, False])
def test_generates_with_beams_and_static_caches(name, even):
    case = CASES[name]()
    model, ids = case.model, case.kwargs["input_ids"]
    model.set_attn_implementation("sdpa")
    analysis = prunus.analyze(model, {"input_ids": ids, "use_cache": True})
    plan = analysis.plan(ratio=0.5, only=None if even else "*.1.*")
    assert any("heads" in group for group in plan.keep)
    zeroed = identities.zeroed(model, analysis.groups, plan.keep)
    plan.apply(model)
    static = {"cache_implementation": "static"}
    for options in ({"num_beams": 3}, static, static | {"prefill_chunk_size": 4}):
        options = options | dict(max_new_tokens=4, do_sample=False, use_cache=True)
        got, want = (m.generate(**case.other_kwargs, **options) for m in (model, zeroed))
        assert torch.equal(got, want)


@torch.no_grad()
def test_a_lora_is_pruned_with_its_layer_and_a_new_one_fits():
    from peft import LoraConfig, get_peft_model

    case = CASES["transformers/llama"]()
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(case.model, config).eval()
    analysis = prunus.analyze(model, case.kwargs)
    assert not [g.name for g in analysis.groups if "lora" in g.name]
    assert [g.kind for g in analysis.groups if g.size == 160] == ["hidden"] * 2
    analysis.plan(ratio=0.5).apply(model)
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    assert (layer.in_features, layer.out_features) == (128, 64)
    assert layer.lora_B["default"].weight.shape == (64, 4)
    want = model(**case.other_kwargs).logits
    model.add_adapter("new", LoraConfig(r=2, target_modules=["q_proj", "o_proj", "down_proj"]))
    merged = model.merge_and_unload(adapter_names=["default", "new"])
    assert identities.gap([merged(**case.other_kwargs).logits], [want]) < 1e-4


def test_gradient_checkpointing_and_a_device_map(tmp_path):
    case = CASES["transformers/llama"]()
    case.model.save_pretrained(tmp_path)
    model = type(case.model).from_pretrained(
        tmp_path, device_map={"model": "cpu", "lm_head": "cpu"}
    )
    model.gradient_checkpointing_enable()
    report = prunus.prune(model.train(), case.kwargs, ratio=0.5)
    model(**case.kwargs, labels=case.kwargs["input_ids"]).loss.backward()
    assert sum(p.grad.numel() for p in model.parameters()) == report.params_after


def test_channels_last_stays():
    case = CASES["pattern/c2f_chunk"]()
    model = case.model.to(memory_format=torch.channels_last)
    prunus.prune(model, case.args, ratio=0.5)
    weight = model.stem[2].weight
    assert weight.shape[:2] == (16, 16)
    assert weight.is_contiguous(memory_format=torch.channels_last)


def test_a_compiled_wrapper_follows_the_cut():
    case = CASES["pattern/glu_chunk"]()
    compiled = torch.compile(case.model, backend="eager")
    dense = compiled(*case.args)
    prunus.prune(compiled, case.args, ratio=0.5, ignore=[compiled.down])
    assert not torch.equal(compiled(*case.args), dense)
    assert torch.equal(compiled(*case.args), case.model(*case.args))


def test_a_ddp_wrapper_goes_on_training(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        case = CASES["pattern/glu_chunk"]()
        model = nn.parallel.DistributedDataParallel(case.model)
        for _ in range(2):
            model(*case.args).sum().backward()
            prunus.prune(model, case.args, ratio=0.5)
        model(*case.args).sum().backward()
        assert case.model.up.weight.grad.shape == (16, 8)
    finally:
        dist.destroy_process_group()


def test_a_pipeline_runs_with_its_unet_and_decoder_pruned():
    from diffusers import DDIMScheduler, StableDiffusionPipeline

    unet, vae = CASES["diffusers/unet_sd"](), CASES["diffusers/autoencoder_kl"]().model
    absent = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    pipe = StableDiffusionPipeline(vae=vae, unet=unet.model, scheduler=DDIMScheduler(), **absent)
    encoder = count_parameters(vae.encoder)
    with pytest.raises(prunus.PrunusError, match=r"one of its parts: .*unet"):
        prunus.prune(SimpleNamespace(**pipe.components), unet.kwargs, ratio=0.5)
    latents = torch.randn(1, 4, 8, 8)
    for model, example in ((pipe.unet, unet.kwargs), (pipe.vae, lambda m: m.decode(latents))):
        report = prunus.prune(model, example, ratio=0.5, kinds=identities.WIDTHS)
        assert report.params_after < 0.6 * report.params_before
    options = dict(height=16, width=16, num_inference_steps=2, guidance_scale=1, output_type="pt")
    images = pipe(prompt_embeds=torch.randn(1, 7, 48), **options).images
    assert images.shape == (1, 3, 16, 16)
    assert images.isfinite().all()
    assert count_parameters(vae.encoder) == encoder
    assert vae.encode(images).latent_dist.mean.shape == latents.shape


def through_export(model, x, _):
    return torch.export.export(model, (x,)).module()(x)


def through_onnx(model, x, folder):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    torch.onnx.export(model, (x,), folder / "model.onnx", input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession(
        folder / "model.onnx", providers=["CPUExecutionProvider"]
    )
    return torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def through_compile(model, x, _):
    return torch.compile(model, fullgraph=True)(x)


def through_int8(model, x, _):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())
    assert any(type(p).__module__.startswith("torchao") for p in model.parameters())
    return model(x)


@pytest.mark.parametrize("name", ["pattern/c2f_chunk", "torchvision/vit"])
@pytest.mark.parametrize("tool", [through_export, through_onnx, through_compile, through_int8])
@torch.no_grad()
def test_pruned_models_pass_through(tool, name, tmp_path):
    case = CASES[name]()
    prunus.prune(case.model, case.args, ratio=0.4)
    got = tool(copy.deepcopy(case.model), *case.args, tmp_path)
    assert identities.gap([got], [case.model(*case.args)]) < (
        0.05 if tool is through_int8 else 1e-4
    )


def test_a_module_whose_parameters_another_library_stores_is_refused():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    model[0]._parameters = collections.UserDict(model[0]._parameters)
    with pytest.raises(prunus.PrunusError, match="0 keeps its tensors in a UserDict"):
        prunus.prune(model, torch.ones(1, 4), ratio=0.5)
