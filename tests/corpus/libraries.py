"""Small versions of library models, with random weights and no downloads.

``CASES[name]()`` builds a seeded float32 model in eval mode with two valid inputs.
A model library is imported only when one of its cases is built.
"""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, randn

from corpus.patterns import Case

CASES: dict[str, Callable[[], Case]] = {}

Factory = Callable[[], nn.Module]
Inputs = Callable[[int, int], "tuple | dict"]  # (batch, variant 0 or 1) -> args or kwargs
VOCAB, CLASSES = 99, 10
_AFFINE = (nn.Linear, nn.modules.conv._ConvNd)


# ------------------------------------------------------------------------------- construction


def _randomise(model: nn.Module) -> None:
    """Replace constant and tiny initial values so that they cannot hide a wrong slice."""
    for module in model.modules():
        for name, p in module.named_parameters(recurse=False):
            low, high = p.min().item(), p.max().item()
            is_vector = p.squeeze().ndim <= 1
            if isinstance(module, _AFFINE) and name == "weight":
                p.normal_(0, p[0].numel() ** -0.5)
            elif is_vector and "bias" in name:
                p.normal_(0, 0.1)
            elif low == high and abs(high) >= 0.05:  # norm weights, temperatures
                p.mul_(torch.empty_like(p).uniform_(0.75, 1.25))
            elif low == high and is_vector:  # layer scales, zero-initialised norms
                p.uniform_(0.25, 0.75)
            elif max(-low, high) < 0.2:  # embeddings, tokens, bias tables, stacked experts
                p.normal_(0, p.shape[-1] ** -0.5 if p.ndim else 0.5)
        if getattr(module, "running_var", None) is not None:
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.75, 1.25)
            if module.weight is not None and not isinstance(module.weight, nn.Parameter):  # frozen
                module.weight.uniform_(0.75, 1.25)
                module.bias.normal_(0, 0.1)


def _calibrate(model: nn.Module, args: tuple, kwargs: dict, max_gain: float) -> None:
    """Rescale each linear and convolution, in execution order, towards outputs of unit RMS."""

    def rescale(module: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Tensor:
        hooks.pop(module).remove()
        gain = output.square().mean().rsqrt().clamp(max=max_gain)
        for name, p in module.named_parameters(recurse=False):
            p.mul_(gain if name == "weight" else gain.clamp(max=1))
        return module.forward(*args, **kwargs)

    layers = [m for m in model.modules() if isinstance(m, _AFFINE)]
    hooks = {m: m.register_forward_hook(rescale, with_kwargs=True) for m in layers}
    model(*args, **kwargs)
    for hook in hooks.values():
        hook.remove()


def _assemble(factory: Factory, inputs: Inputs) -> Case:
    model = factory().eval()
    first, other = (
        (x, {}) if isinstance(x, tuple) else ((), x) for x in (inputs(2, 0), inputs(3, 1))
    )
    return Case(model, *first, *other)


def _small(factory: Factory, inputs: Inputs) -> Case:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        case = _assemble(factory, inputs)
        _randomise(case.model)
        _calibrate(case.model, case.args, case.kwargs, max_gain=4.0)
        _calibrate(case.model, case.other_args, case.other_kwargs, max_gain=1.0)
    return case


def _register(library: str, table: dict[str, tuple[Factory, Inputs]]) -> None:
    CASES.update({f"{library}/{name}": partial(_small, *row) for name, row in table.items()})


# ------------------------------------------------------------------------------------- inputs


def image(
    size: int = 64, other: int | None = None, frames: tuple[int, ...] = (), n: int = 1
) -> Inputs:
    """``n`` positional images or clips; omit ``other`` if the resolution is fixed."""
    return lambda b, v: tuple(
        randn(b, 3, *frames, *[(size, other or size)[v]] * 2) for _ in range(n)
    )


def image_list(b: int, v: int) -> tuple:
    return (list(torch.rand(b, 3, 64 + 32 * v, 64).unbind()),)


def pixels(size: int = 32, other: int | None = None) -> Inputs:
    return lambda b, v: {"pixel_values": image(size, other)(b, v)[0]}


def ids(b: int, length: int) -> Tensor:
    return torch.randint(3, VOCAB - 1, (b, length))


def padding_mask(b: int, length: int) -> Tensor:
    mask = torch.ones(b, length, dtype=torch.long)
    mask[-1, -2:] = 0
    return mask


def text(b: int, v: int) -> dict:
    return {"input_ids": ids(b, 11 + 6 * v), "attention_mask": padding_mask(b, 11 + 6 * v)}


def decoder_text(b: int, v: int) -> dict:
    return {"decoder_input_ids": ids(b, 7 + 2 * v)}


def waveform(b: int, v: int) -> dict:
    return {"input_values": randn(b, 400 + 200 * v)}


def llava_prompt(b: int, v: int) -> dict:
    return {"input_ids": torch.cat([torch.full((b, 16), VOCAB - 1), ids(b, 5 + 4 * v)], dim=1)}


def merge(*parts: Inputs) -> Inputs:
    return lambda b, v: {key: x for part in parts for key, x in part(b, v).items()}


def normal(**shapes: tuple) -> Inputs:
    """Batched Gaussian keyword inputs; a pair in a shape gives that axis for the two variants."""
    return lambda b, v: {
        key: randn(b, *(n[v] if isinstance(n, tuple) else n for n in shape))
        for key, shape in shapes.items()
    }


def denoise(**shapes: tuple) -> Inputs:
    return merge(normal(**shapes), lambda b, v: {"timestep": torch.randint(1, 999, (b,))})


# -------------------------------------------------------------------------------- torchvision


def _lookup(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def _models(path: str) -> Any:
    return _lookup(f"torchvision.models.{path}")


def tv(path: str, **config: Any) -> Factory:
    return lambda: _models(path)(**{"num_classes": CLASSES} | copy.deepcopy(config))


def _resnet(block: str, **config: Any) -> nn.Module:
    return _models("ResNet")(_models(f"resnet.{block}"), [2, 1, 1, 1], CLASSES, **config)


def _convnext() -> nn.Module:
    stages = [(32, 64, 1), (64, 96, 1), (96, 128, 2), (128, None, 1)]
    return _models("ConvNeXt")(
        [_models("convnext.CNBlockConfig")(*s) for s in stages], num_classes=CLASSES
    )


def _vgg() -> nn.Module:
    features = _models("vgg.make_layers")([16, "M", 32, "M", 32, 32, "M"], batch_norm=True)
    with torch.device("meta"):  # never allocate the stock 120M-parameter classifier
        model = _models("VGG")(features, CLASSES, init_weights=False)
    for index, widths in {0: (32 * 7 * 7, 128), 3: (128, 128), 6: (128, CLASSES)}.items():
        model.classifier[index] = nn.Linear(*widths)
    return model


def _swin_v2() -> nn.Module:
    block, merging = (
        _models(f"swin_transformer.{n}V2") for n in ("SwinTransformerBlock", "PatchMerging")
    )
    return tv("SwinTransformer", **_SWIN, block=block, downsample_layer=merging)()


def _fcn() -> nn.Module:
    body = _models("_utils.IntermediateLayerGetter")(
        _resnet("BasicBlock"), {"layer2": "aux", "layer3": "out"}
    )
    head = _models("segmentation.fcn.FCNHead")
    return _models("segmentation.FCN")(body, head(256, CLASSES), head(128, CLASSES))


def _detector(name: str, **config: Any) -> nn.Module:
    fpn = _models("detection.backbone_utils.BackboneWithFPN")
    backbone = fpn(
        _resnet("BasicBlock"), {f"layer{i + 1}": str(i) for i in range(4)}, [64, 128, 256, 512], 32
    )
    return _models(f"detection.{name}")(backbone, num_classes=5, min_size=64, max_size=96, **config)


def _r3d() -> nn.Module:
    block, conv, stem = (
        _models(f"video.resnet.{n}") for n in ("BasicBlock", "Conv3DSimple", "BasicStem")
    )
    return _models("video.VideoResNet")(block, [conv] * 4, [1] * 4, stem, CLASSES)


def _mvit() -> nn.Module:
    block, kernel = _models("video.mvit.MSBlockConfig"), [3, 3, 3]
    blocks = [
        block(4, 64, 64, kernel, kernel, [1, 1, 1], [1, 2, 2]),
        block(8, 64, 128, kernel, kernel, [1, 2, 2], [1, 1, 1]),
        block(8, 128, 128, [], [], [], []),
    ]
    flags = dict(
        residual_pool=True, residual_with_cls_embed=False, rel_pos_embed=True, proj_after_attn=True
    )
    return _models("video.MViT")((32, 32), 4, blocks, num_classes=CLASSES, **flags)


_SWIN = dict(patch_size=[4, 4], embed_dim=32, depths=[2, 2], num_heads=[4, 8], window_size=[4, 4])
_ANY = image(64, 96)

_register(
    "torchvision",
    {
        "resnet18": (partial(_resnet, "BasicBlock"), _ANY),
        "resnet50": (partial(_resnet, "Bottleneck", width_per_group=16), _ANY),
        "resnext50": (partial(_resnet, "Bottleneck", groups=8, width_per_group=4), _ANY),
        "densenet": (
            tv("DenseNet", growth_rate=16, block_config=(2, 4, 2), num_init_features=32),
            _ANY,
        ),
        "inception_v3": (tv("Inception3", aux_logits=False, init_weights=False), image(80, 112)),
        "googlenet": (tv("GoogLeNet", aux_logits=False, init_weights=False), _ANY),
        "shufflenet_v2": (
            tv(
                "ShuffleNetV2", stages_repeats=[2, 3, 2], stages_out_channels=[16, 32, 64, 128, 256]
            ),
            _ANY,
        ),
        "mobilenet_v2": (tv("mobilenet_v2"), _ANY),
        "mobilenet_v3_small": (tv("mobilenet_v3_small"), _ANY),
        "efficientnet_b0": (tv("efficientnet_b0"), _ANY),
        "regnet_y_400mf": (tv("regnet_y_400mf"), _ANY),
        "convnext_tiny": (_convnext, _ANY),
        "squeezenet1_1": (tv("squeezenet1_1"), _ANY),
        "vgg_bn": (_vgg, _ANY),
        "vit": (
            tv(
                "VisionTransformer",
                image_size=32,
                patch_size=8,
                num_layers=2,
                num_heads=4,
                hidden_dim=64,
                mlp_dim=128,
            ),
            image(32),
        ),
        "swin": (tv("SwinTransformer", **_SWIN), _ANY),
        "swin_v2": (_swin_v2, _ANY),
        "maxvit": (
            tv(
                "MaxVit",
                input_size=(64, 64),
                stem_channels=32,
                partition_size=4,
                block_channels=[32, 64],
                block_layers=[1, 1],
                head_dim=8,
                stochastic_depth_prob=0.0,
            ),
            image(),
        ),
        "deeplabv3_mobilenet": (
            tv("segmentation.deeplabv3_mobilenet_v3_large", weights_backbone=None),
            _ANY,
        ),
        "fcn": (_fcn, _ANY),
        "lraspp": (tv("segmentation.lraspp_mobilenet_v3_large", weights_backbone=None), _ANY),
        "fasterrcnn": (
            partial(
                _detector,
                "FasterRCNN",
                rpn_post_nms_top_n_test=32,
                box_score_thresh=0.0,
                box_detections_per_img=4,
            ),
            image_list,
        ),
        "retinanet": (
            partial(_detector, "RetinaNet", score_thresh=0.0, topk_candidates=2, nms_thresh=1.0),
            image_list,
        ),
        "ssdlite": (
            tv(
                "detection.ssdlite320_mobilenet_v3_large",
                weights_backbone=None,
                score_thresh=0.0,
                topk_candidates=32,
                detections_per_img=4,
            ),
            image_list,
        ),
        "raft_small": (
            lambda: _models("optical_flow.raft_small")(),
            lambda b, v: (*image(128, 144, n=2)(b, v), 2),
        ),  # two refinement steps
        "r3d": (_r3d, image(32, 48, frames=(4,))),
        "mvit_v2": (_mvit, image(32, frames=(4,))),
    },
)


# --------------------------------------------------------------------------------------- timm


def _timm(name: str, config: dict[str, Any]) -> nn.Module:
    if cls := _TIMM_CLASSES.get(name):
        return _lookup(f"timm.models.{cls}")(num_classes=CLASSES, **config)
    return _lookup("timm.create_model")(name, num_classes=CLASSES, **config)


# Families whose named entry points refuse size overrides.
_TIMM_CLASSES = {"focalnet": "FocalNet", "mlp_mixer": "MlpMixer", "poolformer": "MetaFormer"}
_VIT = dict(img_size=64, embed_dim=64, depth=2, num_heads=4)
_TWO_STAGE = dict(img_size=64, embed_dim=32, depths=(2, 2), num_heads=(4, 8), window_size=4)
_DIMS, _ONES, _HEADS = (32, 64, 96, 128), (1, 1, 1, 1), (4, 4, 4, 8)
_TIMM: dict[str, tuple[dict[str, Any], Inputs]] = {
    # Convolutional
    "resnest14d": (dict(base_width=32, channels=(16, 32, 48, 64)), _ANY),
    "res2net50_26w_4s": (dict(layers=(2, 1, 1, 1), base_width=16, channels=_DIMS), _ANY),
    "skresnet18": (dict(layers=_ONES, channels=_DIMS), _ANY),
    "ecaresnet26t": (dict(layers=_ONES, channels=(16, 32, 48, 64)), _ANY),
    "test_nfnet": ({}, _ANY),
    "resnetv2_50d_gn": (dict(layers=_ONES, channels=(128, 128, 256, 256)), _ANY),
    "dla46_c": ({}, _ANY),
    "dpn48b": ({}, _ANY),
    "hrnet_w18_small": ({}, _ANY),
    "ghostnetv2_100": ({}, _ANY),
    "mixnet_s": ({}, _ANY),
    "mobilenetv4_conv_small": ({}, _ANY),
    "rexnet_100": ({}, _ANY),
    "mobileone_s0": ({}, _ANY),
    "cs3darknet_focus_s": ({}, _ANY),
    "ese_vovnet19b_slim_dw": ({}, _ANY),
    "convnextv2_atto": (dict(depths=_ONES, dims=_DIMS), _ANY),
    "inception_next_atto": (dict(depths=_ONES, dims=_DIMS), _ANY),
    "fasternet_t0": (dict(embed_dim=32, depths=_ONES), _ANY),
    "starnet_s050": ({}, _ANY),
    "focalnet": (dict(embed_dim=32, depths=_ONES), _ANY),
    "mambaout_femto": (dict(depths=_ONES, dims=_DIMS), _ANY),
    # Token mixers without attention
    "mlp_mixer": (dict(img_size=64, embed_dim=64, num_blocks=2), image()),
    "gmlp_ti16_224": (dict(img_size=64), image()),
    "poolformer": (dict(depths=_ONES, dims=_DIMS), _ANY),
    "sequencer2d_s": (
        dict(layers=_ONES, embed_dims=(32, 64, 64, 64), hidden_sizes=(16,) * 4),
        image(56, 84),
    ),
    # Attention and hybrids
    "vit_tiny_patch16_224": (_VIT, image()),
    "deit_tiny_distilled_patch16_224": (_VIT, image()),
    "beit_base_patch16_224": (_VIT, image()),
    "eva02_tiny_patch14_224": (_VIT | dict(img_size=56, mlp_ratio=3), image(56)),
    "cait_xxs24_224": (_VIT, image()),
    "xcit_nano_12_p16_224": (_VIT, _ANY),
    "pit_ti_224": (
        dict(img_size=64, base_dims=(16,) * 3, depth=(1, 1, 1), heads=(4, 4, 8)),
        image(),
    ),
    "swin_tiny_patch4_window7_224": (_TWO_STAGE, image()),
    "swinv2_tiny_window8_256": (_TWO_STAGE, image()),
    "pvt_v2_b0": (dict(depths=_ONES, embed_dims=_DIMS, num_heads=_HEADS), _ANY),
    "davit_tiny": (dict(depths=_ONES, embed_dims=_DIMS, num_heads=_HEADS, window_size=4), _ANY),
    "coat_lite_tiny": (dict(img_size=64, embed_dims=_DIMS, serial_depths=_ONES), image()),
    "levit_128s": (dict(img_size=128, embed_dim=(64, 96, 128), depth=(1, 1, 1)), image(128)),
    "mobilevit_xxs": ({}, image(64, 128)),
    "efficientvit_b0": ({}, _ANY),
    "edgenext_xx_small": (dict(depths=(1, 2, 2, 2), dims=_DIMS), _ANY),
    "fastvit_t8": (dict(layers=_ONES, embed_dims=(32, 64, 128, 256)), _ANY),
}
_register(
    "timm",
    {name: (partial(_timm, name, config), inputs) for name, (config, inputs) in _TIMM.items()},
)


# ------------------------------------------------------------------------------- transformers


def hf(name: str, base: dict[str, Any] | None = None, **overrides: Any) -> Factory:
    def build() -> nn.Module:
        cls = _lookup(f"transformers.{name}")
        return cls(cls.config_class(**copy.deepcopy((base or {}) | overrides)))

    return build


_BLOCKS = dict(hidden_size=64, intermediate_size=160, num_hidden_layers=2, num_attention_heads=4)
_TOKENS = dict(vocab_size=VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=2)
_ENCODER = _BLOCKS | _TOKENS | dict(max_position_embeddings=40)
_LM = _TOKENS | dict(use_cache=False)
_MHA = _ENCODER | _LM
_GQA = _MHA | dict(hidden_size=128, num_attention_heads=8, num_key_value_heads=4)
_GQA4 = _GQA | dict(num_key_value_heads=2)  # four query heads per key-value head instead of two
_SEQ2SEQ = dict(
    d_model=64,
    **{
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in dict(layers=2, attention_heads=4, ffn_dim=160).items()
    },
)
_VISION = _BLOCKS | dict(image_size=32, patch_size=8)
_AUDIO = _BLOCKS | dict(
    conv_dim=(32, 32),
    conv_stride=(5, 4),
    conv_kernel=(10, 8),
    num_conv_pos_embeddings=16,
    num_conv_pos_embedding_groups=4,
    classifier_proj_size=48,
    mask_time_prob=0.0,
)
_RESNET = dict(
    model_type="resnet",
    embedding_size=16,
    hidden_sizes=[32, 64],
    depths=[1, 1],
    out_features=["stage2"],
)
_SAM_PROMPT = dict(hidden_size=32, image_size=32, patch_size=8)
_SAM_VISION = _VISION | dict(
    output_channels=32, mlp_dim=160, window_size=2, global_attn_indexes=[1], num_pos_feats=16
)
_SAM_DECODER = dict(hidden_size=32, mlp_dim=96, num_attention_heads=4, iou_head_hidden_dim=48)

_register(
    "transformers",
    {
        # Text encoders
        "bert_qa": (hf("BertForQuestionAnswering", _ENCODER), text),
        "distilbert": (
            hf(
                "DistilBertForSequenceClassification",
                _TOKENS,
                dim=64,
                hidden_dim=160,
                n_layers=2,
                n_heads=4,
            ),
            text,
        ),
        "roberta": (hf("RobertaForMaskedLM", _ENCODER), text),
        "mobilebert_qa": (
            hf(
                "MobileBertForQuestionAnswering",
                _ENCODER,
                embedding_size=32,
                intra_bottleneck_size=32,
                num_feedforward_networks=2,
            ),
            text,
        ),
        "albert": (hf("AlbertForSequenceClassification", _ENCODER, embedding_size=32), text),
        "deberta_v2": (
            hf(
                "DebertaV2ForSequenceClassification",
                _ENCODER,
                pooler_hidden_size=64,
                relative_attention=True,
                pos_att_type=["p2c", "c2p"],
                position_buckets=8,
            ),
            text,
        ),
        "modernbert": (
            hf(
                "ModernBertForMaskedLM", _ENCODER, cls_token_id=1, sep_token_id=2, local_attention=8
            ),
            text,
        ),
        "electra": (hf("ElectraForTokenClassification", _ENCODER, embedding_size=32), text),
        # Decoders
        "gpt2": (hf("GPT2LMHeadModel", _LM, n_embd=64, n_layer=2, n_head=4, n_positions=40), text),
        "opt": (hf("OPTForCausalLM", _MHA, ffn_dim=160, word_embed_proj_dim=32), text),
        "bloom": (hf("BloomForCausalLM", _LM, hidden_size=64, n_layer=2, n_head=4), text),
        "gpt_neox": (hf("GPTNeoXForCausalLM", _MHA), text),
        "gptj": (
            hf(
                "GPTJForCausalLM", _LM, n_embd=64, n_layer=2, n_head=4, n_positions=40, rotary_dim=8
            ),
            text,
        ),
        "falcon": (
            hf(
                "FalconForCausalLM", _LM, hidden_size=64, num_hidden_layers=2, num_attention_heads=4
            ),
            text,
        ),
        "llama": (hf("LlamaForCausalLM", _GQA), text),
        "llama_eager": (
            hf("LlamaForCausalLM", _GQA4, attn_implementation="eager", tie_word_embeddings=True),
            text,
        ),
        "mistral": (hf("MistralForCausalLM", _GQA4, sliding_window=8), text),
        "qwen2": (hf("Qwen2ForCausalLM", _GQA4), text),
        "qwen3": (hf("Qwen3ForCausalLM", _GQA, head_dim=32), text),
        "gemma2": (
            hf("Gemma2ForCausalLM", _GQA, head_dim=32, query_pre_attn_scalar=32, sliding_window=8),
            text,
        ),
        "gemma3_text": (
            hf("Gemma3ForCausalLM", _GQA, head_dim=32, query_pre_attn_scalar=32, sliding_window=8),
            text,
        ),
        "phi": (hf("PhiForCausalLM", _MHA), text),
        "phi3": (hf("Phi3ForCausalLM", _GQA4), text),
        "olmo2": (hf("Olmo2ForCausalLM", _GQA4), text),
        "mixtral": (hf("MixtralForCausalLM", _GQA4, num_local_experts=4), text),
        "qwen3_moe": (
            hf(
                "Qwen3MoeForCausalLM",
                _GQA4,
                num_experts=4,
                num_experts_per_tok=2,
                moe_intermediate_size=48,
            ),
            text,
        ),
        "deepseek_v3": (
            hf(
                "DeepseekV3ForCausalLM",
                _MHA,
                num_key_value_heads=4,
                first_k_dense_replace=1,
                n_routed_experts=8,
                n_group=2,
                topk_group=1,
                num_experts_per_tok=2,
                moe_intermediate_size=48,
                q_lora_rank=48,
                kv_lora_rank=32,
                qk_rope_head_dim=8,
                qk_nope_head_dim=16,
                v_head_dim=16,
            ),
            text,
        ),
        "mamba": (
            hf("MambaForCausalLM", _LM, hidden_size=64, num_hidden_layers=2, state_size=8),
            text,
        ),
        # Encoder-decoders and audio
        "t5": (
            hf(
                "T5ForConditionalGeneration",
                _LM,
                d_model=64,
                d_kv=16,
                d_ff=160,
                num_layers=2,
                num_heads=4,
                feed_forward_proj="gated-gelu",
            ),
            merge(text, decoder_text),
        ),
        "bart": (
            hf("BartForConditionalGeneration", _LM | _SEQ2SEQ, max_position_embeddings=40),
            merge(text, decoder_text),
        ),
        "whisper": (
            hf(
                "WhisperForConditionalGeneration",
                _LM | _SEQ2SEQ,
                num_mel_bins=16,
                max_source_positions=20,
                max_target_positions=40,
                decoder_start_token_id=1,
            ),
            merge(normal(input_features=(16, 40)), decoder_text),
        ),
        "wav2vec2": (hf("Wav2Vec2ForSequenceClassification", _AUDIO), waveform),
        "hubert": (
            hf("HubertForCTC", _AUDIO, do_stable_layer_norm=True, feat_extract_norm="layer"),
            waveform,
        ),
        "wavlm": (hf("WavLMForCTC", _AUDIO), waveform),
        # Vision
        "vit": (hf("ViTForImageClassification", _VISION), pixels()),
        "deit": (hf("DeiTForImageClassificationWithTeacher", _VISION), pixels()),
        "beit": (
            hf("BeitForImageClassification", _VISION, use_relative_position_bias=True),
            pixels(),
        ),
        "dinov2": (
            hf("Dinov2ForImageClassification", _VISION, use_swiglu_ffn=True, use_mask_token=False),
            pixels(32, 48),
        ),
        "swin": (
            hf(
                "SwinForImageClassification",
                image_size=64,
                embed_dim=32,
                depths=[2, 2],
                num_heads=[4, 8],
                window_size=4,
            ),
            pixels(64, 96),
        ),
        "convnext": (
            hf("ConvNextForImageClassification", hidden_sizes=list(_DIMS), depths=list(_ONES)),
            pixels(64, 96),
        ),
        "segformer": (
            hf(
                "SegformerForSemanticSegmentation",
                hidden_sizes=list(_DIMS),
                depths=list(_ONES),
                num_attention_heads=list(_HEADS),
                decoder_hidden_size=48,
            ),
            pixels(64, 96),
        ),
        "detr": (
            hf("DetrForObjectDetection", _SEQ2SEQ, backbone_config=_RESNET, num_queries=6),
            pixels(32, 48),
        ),
        "yolos": (
            hf("YolosForObjectDetection", _VISION, image_size=[32, 32], num_detection_tokens=6),
            pixels(32, 48),
        ),
        # Multimodal
        "clip": (
            hf("CLIPModel", text_config=_ENCODER, vision_config=_VISION, projection_dim=32),
            merge(text, pixels()),
        ),
        "siglip": (
            hf("SiglipModel", text_config=_ENCODER, vision_config=_VISION),
            merge(text, pixels()),
        ),
        "llava": (
            hf(
                "LlavaForConditionalGeneration",
                text_config=_GQA4 | dict(model_type="llama"),
                vision_config=_VISION | dict(model_type="clip_vision_model"),
                image_token_index=VOCAB - 1,
                image_seq_length=16,
                vision_feature_layer=-1,
            ),
            merge(llava_prompt, pixels()),
        ),
        "sam": (
            hf(
                "SamModel",
                vision_config=_SAM_VISION,
                prompt_encoder_config=_SAM_PROMPT,
                mask_decoder_config=_SAM_DECODER,
            ),
            merge(pixels(), lambda b, v: {"input_points": 32 * torch.rand(b, 1, 2 + v, 2)}),
        ),
    },
)


# ---------------------------------------------------------------------------------- diffusers


def df(name: str, base: dict[str, Any] | None = None, **overrides: Any) -> Factory:
    return lambda: _lookup(f"diffusers.{name}")(**(base or {}) | overrides)


def rotary(tokens: tuple[int, int], head_dim: int) -> Inputs:
    def inputs(b: int, v: int) -> dict:
        angles = (6.28 * torch.rand(tokens[v], head_dim // 2)).repeat_interleave(2, dim=1)
        return {"image_rotary_emb": (angles.cos(), angles.sin())}

    return inputs


def sdxl_conditions(width: int) -> Inputs:
    return lambda b, v: {"added_cond_kwargs": normal(text_embeds=(width,), time_ids=(6,))(b, v)}


def flux_positions(b: int, v: int) -> dict:
    return {
        "timestep": torch.rand(b),
        "img_ids": 4 * torch.rand(_PATCHES[v], 3),
        "txt_ids": torch.zeros(_PROMPT[0][v], 3),
    }


def prompt_mask(b: int, v: int) -> dict:
    return {"encoder_attention_mask": padding_mask(b, _PROMPT[0][v]).bool()}


_SIDE, _PATCHES, _PROMPT = (8, 12), (18, 27), ((7, 9), 48)
_LATENT, _CLIP = (4, _SIDE, _SIDE), (4, 3, _SIDE, _SIDE)
_DIT = dict(
    num_attention_heads=4, attention_head_dim=16, num_layers=2, in_channels=4, out_channels=4
)
_COG = _DIT | dict(
    time_embed_dim=32,
    text_embed_dim=48,
    sample_width=8,
    sample_height=8,
    sample_frames=9,
    max_text_seq_length=7,
)
_COG_INPUTS = denoise(hidden_states=(3, 4, _SIDE, _SIDE), encoder_hidden_states=(7, 48))
_UNET = dict(block_out_channels=(32, 64), layers_per_block=1, norm_num_groups=8)
_SD_DOWN = _UNET | dict(
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    cross_attention_dim=48,
    attention_head_dim=4,
)
_SD_INPUTS = denoise(sample=_LATENT, encoder_hidden_states=_PROMPT)
_SDXL = dict(use_linear_projection=True, addition_embed_type="text_time")
_TEXT_TO_IMAGE = denoise(hidden_states=_LATENT, encoder_hidden_states=_PROMPT)
_TEXT_TO_VIDEO = denoise(hidden_states=_CLIP, encoder_hidden_states=_PROMPT)
_TEXT_TO_TOKENS = denoise(hidden_states=(_PATCHES, 4), encoder_hidden_states=_PROMPT)
_POOLED = normal(pooled_projections=(32,))

_register(
    "diffusers",
    {
        "cogvideox": (df("CogVideoXTransformer3DModel", _COG), _COG_INPUTS),
        "cogvideox_rotary": (
            df("CogVideoXTransformer3DModel", _COG, use_rotary_positional_embeddings=True),
            merge(_COG_INPUTS, rotary((48, 108), 16)),
        ),
        "unet2d": (
            df(
                "UNet2DModel",
                _UNET,
                in_channels=4,
                out_channels=4,
                down_block_types=("DownBlock2D", "AttnDownBlock2D"),
                up_block_types=("AttnUpBlock2D", "UpBlock2D"),
            ),
            denoise(sample=_LATENT),
        ),
        "unet_sd": (
            df(
                "UNet2DConditionModel", _SD_DOWN, up_block_types=("UpBlock2D", "CrossAttnUpBlock2D")
            ),
            _SD_INPUTS,
        ),
        "unet_sdxl": (
            df(
                "UNet2DConditionModel",
                _SD_DOWN | _SDXL,
                down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
                up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
                transformer_layers_per_block=(1, 2),
                addition_time_embed_dim=8,
                projection_class_embeddings_input_dim=80,
            ),
            merge(_SD_INPUTS, sdxl_conditions(32)),
        ),
        "controlnet": (
            df("ControlNetModel", _SD_DOWN, conditioning_embedding_out_channels=(16, 32)),
            merge(_SD_INPUTS, normal(controlnet_cond=(3, (16, 24), (16, 24)))),
        ),
        "autoencoder_kl": (
            df(
                "AutoencoderKL",
                _UNET,
                down_block_types=("DownEncoderBlock2D",) * 2,
                up_block_types=("UpDecoderBlock2D",) * 2,
            ),
            image(16, 24),
        ),
        "autoencoder_cogvideox": (
            df(
                "AutoencoderKLCogVideoX",
                _UNET,
                down_block_types=("CogVideoXDownBlock3D",) * 2,
                up_block_types=("CogVideoXUpBlock3D",) * 2,
                latent_channels=4,
                temporal_compression_ratio=2,
            ),
            image(8, 12, frames=(5,)),
        ),
        "dit": (
            df("DiTTransformer2DModel", _DIT, sample_size=8, num_embeds_ada_norm=CLASSES),
            merge(
                denoise(hidden_states=_LATENT),
                lambda b, v: {"class_labels": torch.randint(CLASSES, (b,))},
            ),
        ),
        "pixart": (
            df(
                "PixArtTransformer2DModel",
                _DIT,
                sample_size=8,
                cross_attention_dim=64,
                caption_channels=48,
            ),
            _TEXT_TO_IMAGE,
        ),
        "sd3": (
            df(
                "SD3Transformer2DModel",
                _DIT,
                sample_size=8,
                joint_attention_dim=48,
                caption_projection_dim=64,
                pooled_projection_dim=32,
                pos_embed_max_size=8,
                qk_norm="rms_norm",
                dual_attention_layers=(0,),
            ),
            merge(_TEXT_TO_IMAGE, _POOLED),
        ),
        "flux": (
            df(
                "FluxTransformer2DModel",
                _DIT,
                num_layers=1,
                num_single_layers=2,
                joint_attention_dim=48,
                pooled_projection_dim=32,
                axes_dims_rope=(4, 6, 6),
            ),
            merge(_TEXT_TO_TOKENS, _POOLED, flux_positions),
        ),
        "wan": (
            df(
                "WanTransformer3DModel",
                _DIT,
                text_dim=48,
                freq_dim=32,
                ffn_dim=160,
                rope_max_seq_len=32,
            ),
            _TEXT_TO_VIDEO,
        ),
        "hunyuan_video": (
            df(
                "HunyuanVideoTransformer3DModel",
                _DIT,
                num_layers=1,
                num_single_layers=1,
                num_refiner_layers=1,
                guidance_embeds=False,
                text_embed_dim=48,
                pooled_projection_dim=32,
                rope_axes_dim=(4, 6, 6),
            ),
            merge(_TEXT_TO_VIDEO, _POOLED, prompt_mask),
        ),
        "sana": (
            df(
                "SanaTransformer2DModel",
                _DIT,
                num_cross_attention_heads=4,
                cross_attention_head_dim=16,
                cross_attention_dim=64,
                caption_channels=48,
                sample_size=8,
            ),
            _TEXT_TO_IMAGE,
        ),
        "ltx_video": (
            df("LTXVideoTransformer3DModel", _DIT, cross_attention_dim=64, caption_channels=48),
            merge(
                _TEXT_TO_TOKENS, prompt_mask, lambda b, v: dict(num_frames=2 + v, height=3, width=3)
            ),
        ),
        "mochi": (
            df(
                "MochiTransformer3DModel",
                _DIT,
                pooled_projection_dim=32,
                text_embed_dim=48,
                time_embed_dim=32,
                max_sequence_length=16,
            ),
            merge(_TEXT_TO_VIDEO, prompt_mask),
        ),
    },
)
