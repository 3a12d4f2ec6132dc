"""Each script in examples/ does its job, on tiny models in folders laid out as the Hub's are."""

import runpy
import subprocess
import sys
import time
from pathlib import Path

import model_folders as folders
import numpy as np
import pytest
import torch

import prunus
from prunus.base.quantized import is_quantized
from prunus.base.state import count_parameters

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a script in a scratch folder, and returns its variables."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        script, *arguments = line.split()
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        return runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    return run


def test_chat(run, capsys):
    import transformers

    sizes = {"max_position_embeddings": 64, "num_hidden_layers": 1, "intermediate_size": 256}
    dense = folders.transformer("LlamaForCausalLM", **sizes)
    dense.save_pretrained("dense")
    folders.tokenizer(chat_template=folders.CHAT_TEMPLATE).save_pretrained("dense")
    done = run("chat.py dense small --keep 0.75")
    stock, ids = done["stock"].model, torch.arange(3, 11)[None]
    assert type(stock) is transformers.LlamaForCausalLM
    assert 0.65 < count_parameters(stock) / count_parameters(dense) <= 0.75
    torch.testing.assert_close(stock(ids).logits, done["model"](ids).logits)
    assert "> How do I make a cup of tea?" in capsys.readouterr().out


def test_demo(run, capfd):
    folders.sentence_model(Path("bert")).save("dense")
    done = run("demo.py dense --min-agreement 1%")
    assert is_quantized(done["small"]) and done["cosine"] > 0.5
    assert "sentences a second" in capfd.readouterr().out


def test_one_language(run):
    dense = folders.sentence_model(Path("bert"))
    dense.save("dense")
    Path("texts.txt").write_text("a good film\na film\ngood\nthe film is good\n" * 8)
    done = run("one_language.py dense texts.txt small")
    assert "dull" not in done["small"].tokenizer.get_vocab()
    assert count_parameters(done["small"]) < 0.9 * count_parameters(dense)
    assert np.allclose(done["small"].encode("a film"), done["model"].encode("a film"), atol=1e-6)


def test_dense_lora(run):
    from PIL import Image

    dense = folders.text_to_image()
    dense.save_pretrained("all")
    folders.write_lora(dense, "ink.safetensors", 2, ["to_q", "to_v", "proj_in"])
    Path("prompts.txt").write_text("a\na a\n")
    done = run("dense_lora.py all ink.safetensors prompts.txt small --ratio 0.5 --steps 2")
    assert count_parameters(done["small"].unet) < count_parameters(dense.unet)
    before, after = (np.asarray(Image.open(f"{name}.png"), int) for name in ("pruned", "adapted"))
    assert abs(before - after).max() > 1


def test_classifier(run):
    import onnxruntime
    import timm
    from PIL import Image

    torch.manual_seed(0)
    sizes = {"channels": (64, 64, 64, 64), "num_classes": 5}
    dense = timm.create_model("test_resnet", **sizes, zero_init_last=False)
    dense.pretrained_cfg |= {"input_size": (3, 32, 32)}
    timm.models._hub.save_for_hf(dense, "dense", safe_serialization=True)
    Path("photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(32, 4, 4, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{index}.jpg")
    # Any real speed-up would make this a timed test.
    done = run("classifier.py local-dir:dense photos small.onnx --keep-macs 0.4 --steps 20")
    assert done["report"].macs_after <= 0.4 * done["report"].macs_before
    assert done["recovery"].loss_after < done["recovery"].loss_before
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession("small.onnx", providers=["CPUExecutionProvider"])
    image = done["held_out"][:1]
    (got,) = session.run(None, {"x": image.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), done["model"](image), rtol=1e-3, atol=1e-4)


def test_speech(run, capsys):
    import soundfile
    import transformers

    sizes = {"d_model": 16, "max_source_positions": 50, "max_target_positions": 12}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    tokens = folders.TOKENS | {"decoder_start_token_id": 3, "begin_suppress_tokens": None}
    dense = folders.transformer("WhisperForConditionalGeneration", **sizes, **tokens)
    dense.generation_config.max_length = 8
    dense.save_pretrained("dense")
    words = {word: index for index, word in enumerate(folders.WORDS.split())}
    transformers.WhisperProcessor(
        transformers.WhisperFeatureExtractor(chunk_length=1),
        transformers.WhisperTokenizer(vocab=words, merges=[]),
    ).save_pretrained("dense")
    Path("clips").mkdir()
    for index in range(6):
        soundfile.write(f"clips/{index}.wav", np.sin(np.arange(8000) * (index + 1) / 9), 8000)
    done = run("speech.py dense clips small")
    assert done["small"].model.encoder.layers[0].fc1.out_features == 24
    clip = done["held_out"][0]
    assert torch.equal(done["small"].generate(clip), done["model"].generate(clip))
    assert capsys.readouterr().out.count("Pruned:") == 3


def test_video_pipeline(run, monkeypatch):
    import diffusers
    import transformers

    torch.manual_seed(0)
    text = folders.transformer("T5EncoderModel", **folders.CONFIGS["T5ForConditionalGeneration"])
    latents = {"in_channels": 4, "out_channels": 4, "sample_width": 4, "sample_height": 4}
    widths = {"num_attention_heads": 4, "attention_head_dim": 8, "time_embed_dim": 8}
    transformer = diffusers.CogVideoXTransformer3DModel(
        **latents, **widths, text_embed_dim=32, num_layers=1, sample_frames=9
    )
    vae = diffusers.AutoencoderKLCogVideoX(
        block_out_channels=(4, 4, 4, 4), latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    scheduler = diffusers.CogVideoXDDIMScheduler()
    tokenizer = transformers.T5Tokenizer()
    pipe = diffusers.CogVideoXPipeline(tokenizer, text, vae, transformer, scheduler)
    pipe.to(torch.float16).save_pretrained("all")  # as they are published
    saved, save = [], prunus.save
    monkeypatch.setattr(prunus, "save", lambda *args: (saved.append(args[0]), save(*args)))
    done = run("video_pipeline.py all small --steps 2")
    assert done["pipe"].transformer.transformer_blocks[0].attn1.heads == 3
    assert done["video"].shape == (1, 9, 3, 32, 32) and done["video"].std() > 0
    done["pipe"].transformer = saved[0]
    again = done["pipe"]("A cat on a roof.", generator=torch.manual_seed(0), **done["options"])
    assert torch.equal(done["video"], again.frames)
    done = run("video_pipeline.py all half --steps 2 --dtype bfloat16")
    assert done["pipe"].transformer.dtype == torch.bfloat16 and done["video"].std() > 0


def test_masked_convnext(run):
    import timm

    torch.manual_seed(0)
    dense = timm.create_model("test_convnext")
    for parameter in dense.parameters():  # fresh layer scales and biases would hide any fault
        if parameter.dim() == 1:
            parameter.data.uniform_(0.5, 1)
    timm.models._hub.save_for_hf(dense, "dense", safe_serialization=True)
    done = run("masked_convnext.py local-dir:dense small --pretrained")
    before, after = (model.stages[0].blocks[0].mlp.fc1 for model in (dense, prunus.load("small")))
    assert 2 * after.out_features == before.out_features
    assert done["difference"] < 1e-5


def test_a_killed_lightning_run_resumes_to_the_same_weights(run):
    command = [sys.executable, EXAMPLES / "lightning_resume.py", "killed", "--epochs", "12"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        # The pruning has begun by the third epoch, and ends in the eighth.
        while process.poll() is None and not any(Path("killed").glob("*=00[2-9].ckpt")):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -9 and not Path("killed/final").exists()
    resumed = run("lightning_resume.py killed --epochs 12")
    whole = run("lightning_resume.py whole --epochs 12")
    assert resumed["trainer"].ckpt_path and not whole["trainer"].ckpt_path
    loaded = prunus.load("killed/final", whole["Classifier"]())
    torch.testing.assert_close(loaded.state_dict(), whole["model"].state_dict(), rtol=0, atol=0)
    assert count_parameters(loaded) < 0.55 * count_parameters(whole["Classifier"]())
    assert resumed["accuracy"] > 0.9
    assert run("lightning_resume.py killed --epochs 12")["accuracy"] == resumed["accuracy"]


def test_swap_loras(run):
    from PIL import Image

    eager = folders.text_to_image()
    eager.text_encoder.half()
    eager.save_pretrained("all")
    eager.text_encoder.float()
    folders.write_lora(eager, "ink.safetensors", 2, ["to_q", "conv1"])
    folders.write_lora(eager, "oil.safetensors", 5, ["to_v", "proj_in"])
    done = run("swap_loras.py all ink.safetensors oil.safetensors --steps 2 --no-codegen")
    assert done["pipe"].compilations == 3  # the text encoder, the UNet and the decoder
    plain, ink, oil = (np.asarray(Image.open(f"{n}.png"), int) for n in range(3))
    eager.load_lora_weights("oil.safetensors")
    wanted = eager("a plum tree", num_inference_steps=2, generator=torch.manual_seed(0)).images[0]
    assert abs(oil - wanted).max() <= 1 < min(abs(oil - ink).max(), abs(oil - plain).max())
