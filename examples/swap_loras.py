"""Compile a diffusers pipeline once, then draw with one LoRA after another.

    python examples/swap_loras.py PIPELINE ink.safetensors oil.safetensors

Writes 0.png with no LoRA, then 1.png, 2.png and so on. Needs the diffusers and transformers extras.
"""

import argparse
import time

import diffusers
import torch

import prunus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a Hub id or folder")
parser.add_argument("loras", nargs="+", help="files, folders or Hub ids")
parser.add_argument("--steps", type=int, default=20, help="of denoising")
parser.add_argument("--no-codegen", action="store_true", help="start sooner and run slower")
arguments = parser.parse_args()

# Without a dtype, the text encoder loads as it was saved and the rest in float32.
pipe = diffusers.DiffusionPipeline.from_pretrained(arguments.model, dtype=torch.float32)
pipe = prunus.compile(pipe, codegen=not arguments.no_codegen)


def draw(number):
    start = time.perf_counter()
    options = {"num_inference_steps": arguments.steps, "generator": torch.manual_seed(0)}
    pipe("a plum tree", **options).images[0].save(f"{number}.png")
    print(f"{number}.png: {time.perf_counter() - start:.1f} s, {pipe.compilations} graphs so far")


draw(0)
for number, lora in enumerate(arguments.loras, 1):
    pipe.load_lora_weights(lora)
    draw(number)
    pipe.unload_lora_weights()
