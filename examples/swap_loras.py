"""Compile a diffusers pipeline once, then draw with one LoRA after another.

    python examples/swap_loras.py PIPELINE ink.safetensors oil.safetensors

Writes plain.png and one picture for each LoRA. Needs the diffusers and transformers extras.
"""

import argparse
import time
from pathlib import Path

import diffusers
import torch

import prunus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a Hub id or folder")
parser.add_argument("loras", type=Path, nargs="+")
parser.add_argument("--steps", type=int, default=20, help="of denoising")
parser.add_argument("--no-codegen", action="store_true", help="start sooner and run slower")
arguments = parser.parse_args()

pipe = diffusers.DiffusionPipeline.from_pretrained(arguments.model)
pipe = prunus.compile(pipe, codegen=not arguments.no_codegen)


def draw(name):
    start = time.perf_counter()
    options = {"num_inference_steps": arguments.steps, "generator": torch.manual_seed(0)}
    pipe("a plum tree", **options).images[0].save(f"{name}.png")
    print(f"{name}: {time.perf_counter() - start:.1f} s, {pipe.compilations} graphs so far")


draw("plain")
for lora in arguments.loras:
    pipe.load_lora_weights(lora)
    draw(lora.stem)
    pipe.unload_lora_weights()
