"""Tiny models of the real libraries, and folders laid out as the Hub's are."""

import copy
import json

import torch

WORDS = "[UNK] [PAD] [END] a the film is fine warm dull long and too far never again good bad"
VOCAB = len(WORDS.split())
CHAT_TEMPLATE = "{% for turn in messages %}{{ turn.content }} [END] {% endfor %}"
TOKENS = {"vocab_size": VOCAB, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 2}
BLOCKS = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
}
TEXT = BLOCKS | TOKENS | {"max_position_embeddings": 34}
DECODER = TEXT | {"num_key_value_heads": 2}
CONFIGS = {
    "LlamaForCausalLM": DECODER | {"tie_word_embeddings": True},
    "Qwen2ForCausalLM": DECODER,
    "Qwen3ForCausalLM": DECODER | {"head_dim": 16},
    "MistralForCausalLM": DECODER,
    "GemmaForCausalLM": DECODER | {"head_dim": 16},
    "Gemma2ForCausalLM": DECODER | {"head_dim": 16},
    "GPT2LMHeadModel": TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 34},
    "BertForSequenceClassification": TEXT | {"id2label": {0: "Bad", 1: "Good"}},
    "ViTForImageClassification": BLOCKS | {"image_size": 16, "patch_size": 8},
    "T5ForConditionalGeneration": TOKENS
    | {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    | {"decoder_start_token_id": 1},
    "BartForSequenceClassification": TOKENS
    | {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 64}
    | {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64},
    "Wav2Vec2ForSequenceClassification": BLOCKS
    | {"conv_dim": (16, 16), "conv_stride": (40, 8), "conv_kernel": (40, 8)}
    | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
}


def transformer(name, **changes):
    import transformers

    torch.manual_seed(0)
    cls = getattr(transformers, name)
    return cls(cls.config_class(**CONFIGS.get(name, {}) | changes)).eval()


def example_of(model):
    torch.manual_seed(1)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 16, 16)}
    return {"input_ids": torch.randint(3, VOCAB, (2, 9))}


def tokenizer(**options):
    import tokenizers
    import transformers

    words = {word: index for index, word in enumerate(WORDS.split())}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="[UNK]", pad_token="[PAD]", eos_token="[END]", **options
    )


def transformer_folder(folder, name, **changes):
    import transformers

    model = transformer(name, **changes)
    model.save_pretrained(folder)
    if model.main_input_name == "input_ids":
        tokenizer().save_pretrained(folder)
    elif model.main_input_name == "pixel_values":
        transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    else:
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def unet(**changes):
    import diffusers

    torch.manual_seed(0)
    config = {
        "sample_size": 8,
        "block_out_channels": (16, 32),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D"),
        "cross_attention_dim": 12,
        "attention_head_dim": 4,
    }
    return diffusers.UNet2DConditionModel(**config | changes).eval()


def text_to_image():
    import diffusers
    import transformers

    words = ["<|startoftext|>", "<|endoftext|>", "a</w>"]
    vocabulary = {word: index for index, word in enumerate(words)}
    sizes = {"hidden_size": 12, "num_attention_heads": 2, "num_hidden_layers": 1}
    pipeline = diffusers.StableDiffusionPipeline(
        unet=unet(
            block_out_channels=(8,),
            down_block_types=("CrossAttnDownBlock2D",),
            up_block_types=("UpBlock2D",),
            mid_block_type=None,
        ),
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval(),
        text_encoder=transformer("CLIPTextModel", **BLOCKS | TOKENS | sizes),
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=6),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def write_lora(pipeline, path, rank, targets):
    import peft
    from safetensors.torch import save_file

    model = copy.deepcopy(pipeline.unet)
    model.add_adapter(peft.LoraConfig(r=rank, target_modules=targets, init_lora_weights=False))
    weights = peft.get_peft_model_state_dict(model)
    save_file({f"unet.{key}": value for key, value in weights.items()}, path)


def pipeline_folder(folder):
    unet().save_pretrained(folder / "unet")
    parts = {"_class_name": "Pipeline", "unet": ["diffusers", "UNet2DConditionModel"]}
    (folder / "model_index.json").write_text(json.dumps(parts))
    return folder


def timm_model():
    import timm

    torch.manual_seed(0)
    sizes = {"img_size": 32, "embed_dim": 32, "depth": 1, "num_heads": 4, "num_classes": 3}
    return timm.create_model("vit_tiny_patch16_224", **sizes).eval()


def timm_folder(folder):
    from timm.models._hub import save_for_hf

    save_for_hf(timm_model(), folder, safe_serialization=True)
    return folder


def write_images(folder, colours=("red", "blue")):
    from PIL import Image

    folder.mkdir(parents=True, exist_ok=True)
    for index, colour in enumerate(colours):
        Image.new("RGB", (40 + index, 30), colour).save(folder / f"{index}.png")
    return folder


def sentence_model(folder, **options):
    """Pooling, a dense layer, a norm and a default prompt, which all change the embedding."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    transformer_folder(folder, "BertModel", **TEXT)
    first = modules.Transformer(str(folder), max_seq_length=16)
    rest = modules.Pooling(64, pooling_mode="cls"), modules.Dense(64, 8), modules.Normalize()
    prompts = {"prompts": {"query": "never again "}, "default_prompt_name": "query"}
    return SentenceTransformer(modules=[first, *rest], device="cpu", **prompts | options).eval()
