"""The fastest and the smallest chat model near the dense one's perplexity, beside llama.cpp.

    pip install -e ".[benchmarks]"
    python benchmarks/headline_chat.py DATA LLAMA_CPP_SOURCE

llama-imatrix, llama-quantize and llama-bench must be on the PATH, built for this processor. Both
tools calibrate on the same text. llama.cpp's files are scored by their weights in transformers, so
its rounding of activations costs it nothing. Decoding is timed as in ``compile_decode.py``, and
``picking.py`` picks among the models.
"""

import argparse
import copy
import math
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import picking
import tasks
import torch
from compile_decode import ROUNDS, TOKENS, clock, generating, llama_bench
from transformers import AutoModelForCausalLM, AutoTokenizer

import prunus
from prunus.base.state import count_bytes
from prunus.base.timing import time_once

GGUF_TYPES = "Q8_0", "Q5_K_M", "Q5_0", "Q4_K_M", "IQ4_NL", "Q4_0"
WAYS = {
    "8 bits": partial(prunus.quantize, bits=8),
    "4 and 8 bits in 20% of the bytes": partial(prunus.prune, bits=4, keep_bytes=0.2),
    "4 and 8 bits in 18% of the bytes": partial(prunus.prune, bits=4, keep_bytes=0.18),
    "4 bits": partial(prunus.quantize, bits=4),
    "4 bits, 95% of the parameters": partial(prunus.prune, bits=4, keep_params=0.95),
}
RISES = 2, 10  # percent of the perplexity


def run(*command):
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def by_llama_cpp(task, name, source, folder):
    """Each gives its tool, size, bytes, perplexities, and two calls, TOKENS tokens apart."""
    dense, text, matrix = folder / "dense.gguf", folder / "text.txt", folder / "imatrix.gguf"
    prunus.export(prunus.load(name), dense, converter=source)
    ids = torch.cat([batch["input_ids"].flatten() for batch in task.calibration])
    text.write_text(AutoTokenizer.from_pretrained(name).decode(ids), encoding="utf-8")
    run("llama-imatrix", "-m", dense, "-f", text, "-o", matrix, "-c", 256, "-t", 1)
    for kind in GGUF_TYPES:
        path = folder / f"{kind}.gguf"
        run("llama-quantize", "--imatrix", matrix, dense, path, kind, 1)
        weights = AutoModelForCausalLM.from_pretrained(
            folder, gguf_file=path.name, dtype=torch.float32
        )
        calls = llama_bench(path, 0, TOKENS, 2), llama_bench(path, 0, TOKENS, 1)
        yield "llama.cpp", kind, path.stat().st_size, picking.scores(task, weights.eval()), calls


def decoding(model):
    return generating(model, 2, TOKENS + 1), generating(model, 2, 1)


def as_it_is(task):
    scores = picking.scores(task, task.model)
    return "Dense, eager", "float32", count_bytes(task.model), scores, decoding(task.model)


def by_prunus(task, folder):
    for index, (name, way) in enumerate(WAYS.items()):
        model, saved = copy.deepcopy(task.model), folder / str(index)
        way(model, task.example["input_ids"][:1], data=task.calibration)
        prunus.save(model, saved)
        size, fast = sum(file.stat().st_size for file in saved.iterdir()), prunus.compile(model)
        yield picking.OURS, name, size, picking.scores(task, fast), decoding(fast)


def timed(models):
    """Times and bytes are shares of the first model's."""
    best = {call: math.inf for *_, calls in models for call in calls}
    for call in list(best) * (2 * ROUNDS):
        best[call] = min(best[call], time_once(call, clock))
    times = [best[longer] - best[shorter] for *_, (longer, shorter) in models]
    print(f"The dense model decodes {TOKENS / times[0]:.1f} tokens a second.")
    for (tool, kind, size, scores, _), seconds in zip(models, times, strict=True):
        yield picking.Row(tool, kind, seconds / times[0], size / models[0][2], scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("source", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    torch.set_num_threads(1)
    task = tasks.language(options.model, options.data)
    with tempfile.TemporaryDirectory() as name:
        theirs = by_llama_cpp(task, options.model, options.source, Path(name))
        models = [as_it_is(task), *theirs, *by_prunus(task, Path(name))]
        picking.show(task, options.model, list(timed(models)), RISES)


if __name__ == "__main__":
    main()
