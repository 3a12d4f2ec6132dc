"""What analysis and pruning cost, as ratios: time in forward passes, memory in models.

    python benchmarks/analysis.py [time] [depth] [memory]

Times are CPU time on one thread, interleaved. Memory is the peak resident size, on Linux.
"""

import ctypes
import os
import re
import sys
import time
from pathlib import Path

import torch
import torchvision
import transformers
from diffusers import CogVideoXTransformer3DModel

import prunus
from prunus.base.timing import compare


def bert(layers=12, **sizes):
    config = transformers.BertConfig(num_hidden_layers=layers, **sizes)
    return transformers.BertForQuestionAnswering(config), prunus.Inputs(
        torch.randint(999, (1, 256))
    )


def small_bert(layers):
    return bert(
        layers, hidden_size=256, intermediate_size=1024, num_attention_heads=4, vocab_size=999
    )


def gpt2():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    return model, prunus.Inputs(torch.randint(999, (1, 256)))


def resnet50():
    return torchvision.models.resnet50(), prunus.Inputs(torch.randn(2, 3, 224, 224))


def cogvideox():
    with torch.device("meta"):
        model = CogVideoXTransformer3DModel(
            48, num_layers=42, use_rotary_positional_embeddings=True
        )
        video, text = torch.empty(1, 13, 16, 60, 90), torch.empty(1, 226, 4096)
        rotary = torch.empty(17550, 64), torch.empty(17550, 64)
        return model, prunus.Inputs(video, text, torch.ones(1), image_rotary_emb=rotary)


def ratios(first, second):
    timings = compare({"a": first, "b": second}, rounds=3, warmup=1, clock=time.process_time)
    return timings["b"].ratio


def report_time():
    for build in (resnet50, bert, gpt2, cogvideox):
        model, call = build()
        ratio = ratios(lambda: call(model.eval()), lambda: prunus.analyze(model, call))  # noqa: B023
        print(f"{build.__name__}: analysis takes {ratio:.1f} forward passes", flush=True)


def report_depth():
    shallow, deep = small_bert(4), small_bert(40)
    ratio = ratios(lambda: prunus.analyze(*shallow), lambda: prunus.analyze(*deep))
    print(f"10 times the layers take {ratio:.1f} times as long to analyse", flush=True)


def peak_bytes(work):
    """How far resident memory rises above its level at the start."""

    def read(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    start = read("VmRSS")
    work()
    return read("VmHWM") - start


def size(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def report_memory():
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: freed tensors go back at once
    prunus.prune(*small_bert(1), ratio=0.5, data=[torch.randint(999, (1, 256))])  # loads all code
    for build in (resnet50, bert, gpt2):
        model, call = build()
        dense, forward = size(model), peak_bytes(lambda: call(model.eval()))  # noqa: B023
        peak = peak_bytes(lambda: prunus.prune(model, call, ratio=0.5))  # noqa: B023
        share = (dense + peak - forward) / (dense + size(model))
        print(f"{build.__name__}: peak is {share:.2f} of dense + pruned, beyond a forward pass")
    for layers in (4, 40):
        model, call = small_bert(layers)
        dense, data = size(model), [torch.randint(999, (2, 256)) for _ in range(2)]
        peak = peak_bytes(lambda: prunus.prune(model, call, ratio=0.5, data=data))  # noqa: B023
        print(
            f"{layers} layers with data: {(peak - dense) / 2**20:.0f} MiB beyond two dense models"
        )


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for part in sys.argv[1:] or ["time", "depth", "memory"]:
        {"time": report_time, "depth": report_depth, "memory": report_memory}[part]()
