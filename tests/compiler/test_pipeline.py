import copy
import inspect
import warnings

import numpy as np
import pytest
import torch

import prunus

diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

UNET = {
    "block_out_channels": (8,),
    "down_block_types": ("CrossAttnDownBlock2D",),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "cross_attention_dim": 8,
    "attention_head_dim": 2,
    "mid_block_type": "UNetMidBlock2D",
}


def tiny_pipeline():
    letters = [letter + end for letter in "abc" for end in ("", "</w>")]
    vocabulary = {word: n for n, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    text = transformers.CLIPTextConfig(
        vocab_size=8,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    controlnet = diffusers.ControlNetModel(**UNET, conditioning_embedding_out_channels=(4,))
    for weight in controlnet.parameters():
        weight.normal_(0, 0.2)
    pipeline = diffusers.StableDiffusionControlNetPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval(),
        text_encoder=transformers.CLIPTextModel(text).eval(),
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=6),
        unet=diffusers.UNet2DConditionModel(
            **UNET, up_block_types=("CrossAttnUpBlock2D",), sample_size=8
        ).eval(),
        controlnet=controlnet.eval(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def lora_file(pipeline, rank, unet, text_encoder):
    weights = {}
    for part, targets in {"unet": unet, "text_encoder": text_encoder}.items():
        model = copy.deepcopy(getattr(pipeline, part))
        config = peft.LoraConfig(r=rank, target_modules=targets, init_lora_weights=False)
        model.add_adapter(config)
        weights |= {f"{part}.{k}": v for k, v in peft.get_peft_model_state_dict(model).items()}
    return weights


def draw(pipeline, **options):
    control, generator = torch.linspace(0, 1, 192).view(1, 3, 8, 8), torch.manual_seed(0)
    options |= {"num_inference_steps": 2, "generator": generator, "output_type": "np"}
    return pipeline("a b", image=control, **options).images


def test_a_pipeline_draws_the_eager_image_across_lora_swaps():
    eager = tiny_pipeline()
    fast = copy.deepcopy(eager)
    first = lora_file(eager, 2, ["to_q", "to_v", "conv1"], ["q_proj"])
    second = lora_file(
        eager, 5, ["to_k", "to_out.0", "time_emb_proj", "proj_in"], ["k_proj", "fc1"]
    )
    halved = {key: value / 2 for key, value in eager.unet.state_dict().items()}
    assert prunus.compile(fast, codegen=False) is fast
    assert type(fast.unet) is diffusers.UNet2DConditionModel
    assert "timestep" in inspect.signature(fast.unet.forward).parameters
    seen = []

    def check(change, **options):
        for pipeline in eager, fast:
            change(pipeline)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message="prunus")
            np.testing.assert_allclose(
                draw(fast, **options), want := draw(eager, **options), atol=5e-4
            )
        assert not seen or np.abs(want - seen[-1]).max() > 2e-3, "the change must show"
        assert fast.compilations == 4
        seen.append(want)

    check(lambda p: None)
    check(lambda p: p.load_lora_weights(dict(first), adapter_name="first"))
    check(lambda p: p.load_lora_weights(dict(second), adapter_name="second"))
    check(lambda p: p.set_adapters(["first", "second"], [0.7, -0.5]))
    check(lambda p: None, cross_attention_kwargs={"scale": 0.3})
    check(lambda p: p.disable_lora())
    check(lambda p: p.enable_lora())
    check(lambda p: p.delete_adapters("first"))
    check(lambda p: p.fuse_lora(lora_scale=2.0))
    check(lambda p: (p.unfuse_lora(), p.unload_lora_weights()))
    check(lambda p: (p.unet.load_state_dict(halved), p.refresh() if p is fast else None))


def test_an_autoencoder_returns_its_distribution_and_a_copy_has_its_own_weights():
    pipeline, x = tiny_pipeline(), torch.randn(1, 3, 8, 8)
    want = pipeline.vae.encode(x).latent_dist
    vae = prunus.compile(pipeline, codegen=False).vae
    torch.testing.assert_close(vae.encode(x).latent_dist.std, want.std)
    assert pipeline.compilations == 1
    twin = copy.deepcopy(vae)
    vae.quant_conv.bias.add_(1)
    torch.testing.assert_close(twin.encode(x).latent_dist.mean, want.mean)
    torch.testing.assert_close(vae.encode(x).latent_dist.mean, want.mean + 1)
