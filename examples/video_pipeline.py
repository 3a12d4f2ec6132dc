"""Prune the transformer inside a CogVideoX pipeline, save it and load it back.

    python examples/video_pipeline.py zai-org/CogVideoX-2b small --device cuda --dtype float16

Needs the diffusers and transformers extras. Any pipeline with a `transformer` works this way.
"""

import argparse

import diffusers
import torch

import prunus

PROMPTS = ["A plum tree in the wind.", "A train crosses a bridge at night."]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a Hub id or folder")
parser.add_argument("out", help="a new folder")
parser.add_argument("--steps", type=int, default=20, help="of denoising")
parser.add_argument("--device", default="cpu")
parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
arguments = parser.parse_args()


def pipeline(**parts):
    # Without a dtype, the text encoder loads as it was saved and the rest in float32.
    dtype = getattr(torch, arguments.dtype)
    pipe = diffusers.DiffusionPipeline.from_pretrained(arguments.model, dtype=dtype, **parts)
    return pipe.to(arguments.device)


pipe = pipeline()

# The calibration data is whatever the pipeline itself passes to its transformer.
calls = []
with pipe.transformer.register_forward_pre_hook(
    lambda _, args, kwargs: calls.append(prunus.Inputs(*args, **kwargs)), with_kwargs=True
):
    for prompt in PROMPTS:
        pipe(prompt, num_inference_steps=arguments.steps, output_type="latent")

report = prunus.prune(pipe.transformer, calls[0], ratio=0.25, data=calls)
prunus.save(pipe.transformer, arguments.out)
print(report)

# Later, or in another program. Two pipelines would not fit on most GPUs.
del pipe
pipe = pipeline(transformer=prunus.load(arguments.out))
options = {"num_inference_steps": arguments.steps, "output_type": "pt"}
video = pipe("A cat on a roof.", generator=torch.manual_seed(0), **options).frames
print("Video:", list(video.shape))
