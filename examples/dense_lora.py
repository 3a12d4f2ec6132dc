"""Prune a text-to-image pipeline, and give it a LoRA that was trained on the dense one.

    python examples/dense_lora.py PIPELINE ink.safetensors prompts.txt small

Writes dense.png, pruned.png and adapted.png, from one prompt and seed. Needs the diffusers and
transformers extras.
"""

import argparse

import torch

import prunus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a Hub id or folder")
parser.add_argument("lora", help="a safetensors file, or its folder")
parser.add_argument("prompts", help="a file with a prompt on each line, to calibrate on")
parser.add_argument("out", help="a new folder")
parser.add_argument("--ratio", type=float, default=0.25, help="the share of each layer to remove")
parser.add_argument("--steps", type=int, default=20, help="of denoising")
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()


def draw(pipe, name):
    options = {"num_inference_steps": arguments.steps, "generator": torch.manual_seed(0)}
    pipe("a plum tree", **options).images[0].save(f"{name}.png")


pipe = prunus.load(arguments.model).to(arguments.device, torch.float32)
draw(pipe, "dense")
print(prunus.prune(pipe, ratio=arguments.ratio, data=arguments.prompts))
prunus.save(pipe, arguments.out)

# The folder records the cut, so any LoRA of the dense model can be converted later.
small = prunus.load(arguments.out).to(arguments.device)
draw(small, "pruned")
small.load_lora_weights(prunus.convert_lora(small, arguments.lora))
draw(small, "adapted")
