"""One small member of each model family in four libraries, with two valid calls."""

import contextlib
import copy
import importlib.util
import inspect
import re
from functools import partial

import torch
from corpus import libraries
from torch import nn, randn

from prunus import Inputs

MAX_PARAMETERS = 45e6


class TooLarge(Exception):
    pass


def families():
    """Name to builder. A builder raises if no small version can be made to run."""
    import transformers.models.auto.modeling_auto as auto

    found = {f"torchvision/{name}": partial(_torchvision, name) for name in _TORCHVISION.split()}
    found |= {f"timm/{name}": partial(_timm, name) for name in _TIMM.split()}
    for table, inputs in _TASKS.items():
        for kind, name in getattr(auto, f"MODEL_{table}MAPPING_NAMES").items():
            name = name if isinstance(name, str) else name[0]
            found.setdefault(f"transformers/{kind}", partial(_transformers, name, inputs))
    found |= {
        f"diffusers/{name}": partial(_diffusers, name, *row) for name, row in _DIFFUSERS.items()
    }
    if importlib.util.find_spec("ultralytics"):
        found |= {f"ultralytics/{name}": partial(_yolo, name) for name in _YOLO.split()}
    return found


@torch.no_grad()
def _ready(model, make_inputs):
    if sum(p.numel() for p in model.parameters()) > MAX_PARAMETERS:
        raise TooLarge
    calls = [Inputs(*x) if isinstance(x, tuple) else Inputs(**x) for x in map(make_inputs, (2, 3))]
    libraries._randomise(model.eval())
    libraries._calibrate(model, calls[0].args, calls[0].kwargs, max_gain=4.0)
    calls[1](model)
    return model, calls


def _first_that_runs(attempts):
    for attempt in attempts[:-1]:
        with contextlib.suppress(Exception):
            return attempt()
    return attempts[-1]()


def _shallow(model):
    """Drop each block that repeats the two before it."""
    for stack in [m for m in model.modules() if isinstance(m, nn.Sequential | nn.ModuleList)]:
        forms = [(type(m), [p.shape for p in m.parameters()]) for m in stack]
        for index in reversed(range(2, len(forms))):
            if forms[index][1] and forms[index] == forms[index - 1] == forms[index - 2]:
                del stack[index]
    return model


def _images(build, sizes, form=lambda n, size: (randn(n, 3, size, size),)):
    def attempt(size, trim):
        return _ready(trim(build(size)), lambda n: form(n, size))

    trims = (_shallow, lambda model: model)
    return _first_that_runs([partial(attempt, size, trim) for trim in trims for size in sizes])


_TORCHVISION = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet
inception_v3 maxvit_t mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf
resnet18 resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_0 swin_t swin_v2_t vit_b_32
deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large
fasterrcnn_mobilenet_v3_large_fpn fcos_resnet50_fpn keypointrcnn_resnet50_fpn maskrcnn_resnet50_fpn
retinanet_resnet50_fpn_v2 ssd300_vgg16 ssdlite320_mobilenet_v3_large
mc3_18 r2plus1d_18 s3d swin3d_t raft_small"""


def _torchvision(name):
    from torchvision import models

    module = models.get_model_builder(name).__module__
    options = {"weights_backbone": None} if re.search("detection|segmentation", module) else {}
    if "detection" in module:
        options |= dict(num_classes=3, score_thresh=0.0, box_score_thresh=0.0, nms_thresh=1.0)
        options |= dict(detections_per_img=2, box_detections_per_img=2, topk_candidates=4)
        options |= dict(rpn_post_nms_top_n_test=4) | ({} if "ssd" in name else dict(min_size=64))
        form = lambda n, size: (list(torch.rand(n - 1, 3, size, size)),)  # noqa: E731
        return _images(lambda _: models.get_model(name, **options), [64], form)
    if "flow" in module:
        form = lambda n, size: (*randn(2, n, 3, size, size), 2)  # noqa: E731
        return _images(lambda _: models.get_model(name), [128], form)
    if name in ("googlenet", "inception_v3"):
        options = dict(init_weights=False, aux_logits=False)
    build = lambda _: models.get_model(name, num_classes=10, **options)  # noqa: E731
    if "video" in module:
        frames, sizes = (16, [224]) if name == "s3d" else (4, [32])
        return _images(build, sizes, lambda n, size: (randn(n - 1, 3, frames, size, size),))
    return _images(build, [64, 96, 224])


# The smallest model that was found in each of timm's model files.
_TIMM = """beit_base_patch16_224 halonet_h1 mobileone_s0 cait_xxs24_224 coat_tiny convit_tiny
convmixer_768_32 convnext_atto_rms cpubone_nano crossvit_tiny_240 csatv2 cs3darknet_focus_s
cspnext_tiny davit_tiny deepseek_vit_412m deit_tiny_patch16_224 densenetblur121d dla46x_c dpn48b
edgenext_x_small efficientformer_l1 efficientformerv2_s0 tinynet_c efficientvim_m1 efficientvit_b0
efficientvit_m0 emo_1m eva02_tiny_patch14_224 fasternet_t0 fastvit_t8 focalnet_tiny_srf gcvit_xxtiny
gemma4_vit_167m_enc ghostnet_050 hardcorenas_b hgnetv2_b0 hiera_tiny_224 sam2_hiera_tiny
hrnet_w18_small iformer_t inception_next_atto inception_resnet_v2 inception_v3 inception_v4
lcnetv2_small levit_128s lowformer_b0 mambaout_femto maxvit_pico_rw_256 poolformerv2_s12
gmlp_ti16_224 mobilenetv3_small_050 mobilenetv5_base mobilevit_xxs mvitv2_tiny
naflexvit_base_patch16_siglip nasnetalarge nest_tiny_jx nextvit_small nf_regnet_b0
pit_ti_distilled_224 pnasnet5large pvt_v2_b0 qwen3_vit_88m rdnet_tiny regnetx_004_tv repghostnet_050
repvit_m0_9 res2next50 resnest14d test_resnet resnetv2_18 rexnet_100 selecsls42 legacy_seresnet18
sequencer2d_s shvit_s1 skresnet18 starnet_s050 swiftformer_xs swin_tiny_patch4_window7_224
swinv2_tiny_window16_256 swinv2_cr_tiny_ns_224 tiny_vit_5m_224 tinynext_t tnt_s_legacy_patch16_224
tresnet_m twins_pcpvt_small vgg11 visformer_tiny vit_tiny_patch16_224 vit_tiny_r_s16_p8_224
vit_relpos_small_patch16_rpn_224 samvit_base_patch16 vitamin_small_224 volo_d1_224
ese_vovnet19b_slim_dw legacy_xception xception41p xcit_nano_12_p8_224"""


def _timm(name):
    import timm

    config = timm.get_pretrained_cfg(name, allow_unregistered=True)
    native = config.input_size[-1] if config else 224

    def build(size):
        resized = config and config.fixed_input_size and size != native
        return timm.create_model(name, num_classes=10, **({"img_size": size} if resized else {}))

    return _images(build, [64, 112, min(native, 256)])


_YOLO = "yolov5n yolov8n yolov8n-seg yolov9t yolov10n yolo11n yolo11n-pose yolo12n"


def _yolo(name):
    from ultralytics import YOLO

    return _ready(YOLO(f"{name}.yaml").model, lambda n: (torch.rand(n, 3, 32 * n, 64),))


def _tokens(n):
    mask = torch.ones(n, 8 + n, dtype=torch.long)
    mask[-1, -2:] = 0
    return {"input_ids": torch.randint(5, 90, mask.shape), "attention_mask": mask}


def _by_signature(model, n):
    """Whichever of the usual inputs the model takes."""
    config, taken = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", None) or 64
    size = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
    mels = getattr(config, "num_mel_bins", 80)
    inputs = {
        **_tokens(n),
        "pixel_values": randn(n, *frames, getattr(vision, "num_channels", 3), *size),
        "input_values": randn(n, 2000 + 400 * n),
        "input_features": randn(n, mels, 2 * getattr(config, "max_source_positions", 32)),
        "decoder_input_ids": torch.randint(5, 90, (n, 5)),
    }
    main = model.main_input_name
    wanted = {main, "decoder_input_ids", *(("attention_mask",) if main == "input_ids" else ())}
    wanted |= {"pixel_values", "input_ids"} if hasattr(model, "get_text_features") else set()
    return {key: inputs[key] for key in inputs if key in wanted and key in taken}


_TASKS = {
    "FOR_CAUSAL_LM_": lambda model, n: _tokens(n),
    "FOR_MASKED_LM_": _by_signature,
    "FOR_SEQ_TO_SEQ_CAUSAL_LM_": _by_signature,
    "FOR_IMAGE_CLASSIFICATION_": _by_signature,
    "FOR_OBJECT_DETECTION_": _by_signature,
    "FOR_SEMANTIC_SEGMENTATION_": _by_signature,
    "FOR_DEPTH_ESTIMATION_": _by_signature,
    "FOR_VIDEO_CLASSIFICATION_": _by_signature,
    "FOR_CTC_": _by_signature,
    "FOR_SPEECH_SEQ_2_SEQ_": _by_signature,
    "FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_": _by_signature,
}

_SMALL = {
    r"^(hidden_size|d_model|n_embd|n_embed|dim|emb_dim|embedding_size|word_embed_proj_dim)$": 64,
    r"^(pooler_hidden_size|output_hidden_size|lru_width|attention_hidden_size|embedding_dim)$": 64,
    r"(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|^d_?ff|^[dn]_inner|^hidden_dim)$": 96,
    r"^(num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers)$": 2,
    r"(^num_attention_heads|^n_heads?|^num_heads|coder_attention_heads)$": 4,
    r"^(num_key_value_heads|num_kv_heads)$": 2,
    r"^(head_dim|d_kv|d_head|kv_channels|v_head_dim|qk_nope_head_dim|global_head_dim)$": 16,
    r"^(qk_rope_head_dim|rotary_dim)$": 8,
    r"^(q|kv)_lora_rank$": 32,
    r"^(num_local_experts|num_experts|n_routed_experts|moe_num_experts)$": 8,
    r"^(num_experts_per_tok|moe_topk|moe_k|top_k_experts)$": 2,
    r"^(n_group|topk_group|first_k_dense_replace)$": 1,
    r"vocab_size(_per_layer_input)?$": 128,
    r"^(max_position_embeddings|n_positions|max_source_positions)$": 64,
    r"^(num_queries)$": 8,
    r"^(mamba_n_heads|mamba_num_heads|linear_num_(key|value)_heads|index_n_heads)$": 8,
    r"^(mamba_(d_head|head_dim|d_state)|ssm_state_size|linear_(key|value)_head_dim)$": 16,
    r"chunk_size$": 16,
    r"^image_size$": 64,
}


_IF_UNSET = dict(head_dim=16, num_key_value_heads=2, n_routed_experts=8, num_experts_per_tok=2)


def _small_fields(fields, widths):
    """The same config with small numbers, and without the fields that are derived from them."""
    small = {}
    for key, value in fields.items():
        size = next((n for pattern, n in _SMALL.items() if re.search(pattern, str(key))), None)
        if isinstance(value, dict) and str(key).endswith("config") and key != "backbone_config":
            value = _small_fields(value, widths)
        elif type(value) is int and size and (widths or size in (2, 128) or key == "image_size"):
            value = min(value, size)
        elif str(key).endswith(("token_id", "token_index")) and value not in (None, *range(128)):
            value = 2
        elif isinstance(value, list) and key == "depths":
            value = [min(n, 2) if type(n) is int else n for n in value]
        elif isinstance(value, list) and len(value) == fields.get("num_hidden_layers"):
            kinds = list(dict.fromkeys(map(repr, value)))
            value = [value[0], value[[*map(repr, value)].index(kinds[-1])]]
        small[key] = value
    if "kv_lora_rank" in small and "num_key_value_heads" in small:
        small["num_key_value_heads"] = small.get("num_attention_heads")
        for derived in ("head_dim", "qk_head_dim"):
            small.pop(derived, None)
    return small


def _transformers(name, inputs):
    import transformers

    cls = getattr(transformers, name)

    fields = cls.config_class().to_dict()
    small = _small_fields(fields, widths=True)
    # With only the changed numbers given, the config derives its lists and the rest anew.
    changed = {k: v for k, v in small.items() if v != fields[k] and not isinstance(v, list)}
    unset = {k: n for k, n in _IF_UNSET.items() if fields.get(k, 0) is None}
    unset |= {key: None for key in ("out_features", "out_indices") if key in fields}
    deeper = {"num_hidden_layers": 6, "num_kv_shared_layers": 0}
    deeper = {key: n for key, n in deeper.items() if key in fields}

    def attempt(options):
        config = cls.config_class(**copy.deepcopy(options))
        with torch.device("meta"):
            if sum(p.numel() for p in cls(config).parameters()) > MAX_PARAMETERS:
                raise TooLarge
        model = cls(config)
        return _ready(model, lambda n: inputs(model, n))

    choices = [
        small,
        changed | unset,
        changed | unset | deeper,
        _small_fields(fields, widths=False),
    ]
    return _first_that_runs([partial(attempt, options) for options in choices])


def _diffusers(name, config, inputs):
    import diffusers

    cls = getattr(diffusers, name)
    taken = inspect.signature(cls.__init__).parameters
    model = cls(**{key: value for key, value in config.items() if key in taken})
    accepted = inspect.signature(model.forward).parameters

    def make(n):
        given = inputs(n)
        return (
            given if isinstance(given, tuple) else {k: v for k, v in given.items() if k in accepted}
        )

    return _ready(model, make)


_DIT = dict(
    num_attention_heads=4, attention_head_dim=16, num_layers=2, num_single_layers=1, in_channels=4,
    out_channels=4, sample_size=8, joint_attention_dim=48, pooled_projection_dim=32, text_dim=48,
    text_embed_dim=48, time_embed_dim=32, caption_channels=48, caption_projection_dim=64,
    cross_attention_dim=64, freq_dim=32, ffn_dim=160, condition_dim=8, axes_dims_rope=(4, 6, 6),
    rope_axes_dim=(4, 6, 6), num_mmdit_layers=1, num_single_dit_layers=1, num_refiner_layers=1,
    num_cross_attention_heads=4, cross_attention_head_dim=16, guidance_embeds=False,
    approximator_num_channels=8, approximator_hidden_dim=32, approximator_layers=1,
    timestep_guidance_channels=32, mmdit_layers=1,
)  # fmt: skip
_UNET = dict(
    block_out_channels=(32, 64), layers_per_block=1, norm_num_groups=8, cross_attention_dim=48,
    attention_head_dim=4, in_channels=4, out_channels=4,
)  # fmt: skip
_VAE = dict(
    block_out_channels=(32, 64), layers_per_block=1, norm_num_groups=8, latent_channels=4,
    down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2,
)  # fmt: skip


def _blocks(down, up):
    return dict(down_block_types=down.split(), up_block_types=up.split())


def _denoising(*shape):
    def inputs(n):
        latents, size = randn(n, *shape), torch.full((n, 2), 16.0)
        return dict(
            hidden_states=latents, sample=latents, encoder_hidden_states=randn(n, 7, 48),
            timestep=torch.rand(n) * 9, pooled_projections=randn(n, 32),
            img_ids=torch.rand(shape[0], 3), txt_ids=torch.zeros(7, 3), original_size=size,
            target_size=size, crop_coords=size, img_shapes=[(1, 4, 4)] * n,
            class_labels=None, added_time_ids=randn(n, 3),
        )  # fmt: skip

    return inputs


def _with(inputs, **more):
    return lambda n: inputs(n) | {key: make(n) for key, make in more.items()}


def _pixels(*shape):
    return lambda n: (randn(n, *shape),)


_IMAGE, _CLIP, _TOKENS = _denoising(4, 8, 8), _denoising(4, 3, 8, 8), _denoising(16, 4)
_PROMPT_MASK = dict(encoder_attention_mask=lambda n: torch.ones(n, 7, dtype=torch.bool))
_SD = _UNET | _blocks("CrossAttnDownBlock2D DownBlock2D", "UpBlock2D CrossAttnUpBlock2D")
_WAN_VAE = dict(base_dim=16, z_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[True])
_DIFFUSERS = {
    "UNet1DModel": (
        dict(in_channels=8, out_channels=8, block_out_channels=(32, 32, 64), extra_in_channels=16),
        lambda n: (randn(n, 8, 64), torch.rand(n)),
    ),
    "UNet2DModel": (
        _UNET | _blocks("DownBlock2D AttnDownBlock2D", "AttnUpBlock2D UpBlock2D"),
        _IMAGE,
    ),
    "UNet2DConditionModel": (_SD, _IMAGE),
    "UNet3DConditionModel": (
        _UNET | _blocks("CrossAttnDownBlock3D DownBlock3D", "UpBlock3D CrossAttnUpBlock3D"),
        _CLIP,
    ),
    "UNetMotionModel": (
        _UNET
        | _blocks(
            "CrossAttnDownBlockMotion DownBlockMotion", "UpBlockMotion CrossAttnUpBlockMotion"
        ),
        _with(_CLIP, encoder_hidden_states=lambda n: randn(3 * n, 7, 48)),
    ),
    "UNetSpatioTemporalConditionModel": (
        _UNET
        | dict(
            num_attention_heads=4,
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=24,
        )
        | _blocks(
            "CrossAttnDownBlockSpatioTemporal DownBlockSpatioTemporal",
            "UpBlockSpatioTemporal CrossAttnUpBlockSpatioTemporal",
        ),
        _with(_denoising(3, 4, 8, 8), encoder_hidden_states=lambda n: randn(n, 1, 48)),
    ),
    "Kandinsky3UNet": (
        dict(
            time_embedding_dim=32,
            groups=4,
            attention_head_dim=8,
            layers_per_block=1,
            block_out_channels=(32, 64),
            cross_attention_dim=32,
            encoder_hid_dim=48,
        ),
        _with(_IMAGE, **_PROMPT_MASK),
    ),
    "ControlNetModel": (
        _SD | dict(conditioning_embedding_out_channels=(16, 32)),
        _with(_IMAGE, controlnet_cond=lambda n: randn(n, 3, 16, 16)),
    ),
    "T2IAdapter": (
        dict(channels=[32, 64], num_res_blocks=1, downscale_factor=2),
        _pixels(3, 16, 16),
    ),
    "AutoencoderKL": (_VAE, _pixels(3, 16, 16)),
    "AutoencoderKLFlux2": (_VAE, _pixels(3, 16, 16)),
    "AutoencoderKLTemporalDecoder": (_VAE, _pixels(3, 16, 16)),
    "AsymmetricAutoencoderKL": (
        _VAE | dict(down_block_out_channels=(32, 64), up_block_out_channels=(32, 64)),
        _pixels(3, 16, 16),
    ),
    "VQModel": (_VAE, _pixels(3, 16, 16)),
    "AutoencoderTiny": ({}, _pixels(3, 16, 16)),
    "AutoencoderDC": (
        dict(
            latent_channels=4,
            attention_head_dim=8,
            **{
                f"{side}_{key}": value
                for side in ("encoder", "decoder")
                for key, value in dict(
                    block_types=("ResBlock", "EfficientViTBlock"),
                    block_out_channels=(16, 32),
                    layers_per_block=(1, 1),
                    qkv_multiscales=((), (5,)),
                ).items()
            },
        ),
        _pixels(3, 16, 16),
    ),
    "AutoencoderOobleck": (
        dict(
            encoder_hidden_size=16,
            decoder_channels=16,
            decoder_input_channels=8,
            downsampling_ratios=[2, 4],
            channel_multiples=[1, 2],
        ),
        _pixels(2, 64),
    ),
    "AutoencoderKLWan": (_WAN_VAE, _pixels(3, 5, 8, 8)),
    "AutoencoderKLQwenImage": (_WAN_VAE, _pixels(3, 1, 8, 8)),
    "AutoencoderKLCogVideoX": (
        _VAE | _blocks("CogVideoXDownBlock3D " * 2, "CogVideoXUpBlock3D " * 2),
        _pixels(3, 5, 8, 8),
    ),
    "AutoencoderKLHunyuanVideo": (
        _VAE
        | dict(block_out_channels=(16,) * 4)
        | _blocks("HunyuanVideoDownBlock3D " * 4, "HunyuanVideoUpBlock3D " * 4),
        _pixels(3, 5, 16, 16),
    ),
    "AutoencoderKLLTXVideo": (
        dict(
            latent_channels=8,
            block_out_channels=(16,) * 4,
            decoder_block_out_channels=(16,) * 4,
            layers_per_block=(1,) * 5,
            decoder_layers_per_block=(1,) * 5,
            patch_size=1,
        ),
        _pixels(3, 9, 16, 16),
    ),
    "PriorTransformer": (
        dict(
            num_attention_heads=4,
            attention_head_dim=16,
            num_layers=2,
            embedding_dim=24,
            num_embeddings=7,
        ),
        lambda n: (randn(n, 24), 3, randn(n, 24), randn(n, 7, 24)),
    ),
    "DiTTransformer2DModel": (
        _DIT,
        _with(_IMAGE, class_labels=lambda n: torch.arange(n)),
    ),
    **{
        f"{name}Transformer2DModel": (_DIT, _IMAGE)
        for name in ("PixArt", "SD3", "AuraFlow", "Sana", "CogView3Plus", "CogView4")
    },
    **{
        f"{name}Transformer2DModel": (_DIT | dict(patch_size=1), _TOKENS)
        for name in ("Flux", "Flux2", "Chroma", "Bria", "QwenImage", "OvisImage", "LongCatImage")
    },
    **{
        f"{name}Transformer3DModel": (_DIT, _with(_CLIP, **_PROMPT_MASK))
        for name in ("Wan", "ChronoEdit", "SkyReelsV2", "HunyuanVideo", "Mochi", "SanaVideo")
    },
    "LatteTransformer3DModel": (
        _DIT | dict(patch_size=2, video_length=3, norm_type="ada_norm_single"),
        _CLIP,
    ),
    "CogVideoXTransformer3DModel": (
        _DIT | dict(sample_width=8, sample_height=8, sample_frames=9, max_text_seq_length=7),
        _denoising(3, 4, 8, 8),
    ),
    "LTXVideoTransformer3DModel": (
        _DIT,
        _with(
            _TOKENS, num_frames=lambda n: 1, height=lambda n: 4, width=lambda n: 4, **_PROMPT_MASK
        ),
    ),
}
