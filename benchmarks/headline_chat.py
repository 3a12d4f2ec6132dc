"""The fastest and the smallest chat model near the dense one's perplexity, beside llama.cpp.

    pip install -e ".[benchmarks]"
    python benchmarks/headline_chat.py DATA LLAMA_CPP_SOURCE

llama-imatrix, llama-quantize and llama-bench must be on the PATH, built for this processor. Both
tools calibrate on the same text. llama.cpp's files are scored by their weights in transformers, so
its rounding of activations costs it nothing. Decoding is timed as in ``compile_decode.py``.
"""

import argparse
import copy
import math
import subprocess
import tempfile
from functools import partial
from pathlib import Path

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
    "4 bits": partial(prunus.quantize, bits=4),
    "4 bits, 95% of the parameters": partial(prunus.prune, bits=4, keep_params=0.95),
}
RISES = 0.02, 0.1  # of the perplexity


def run(*command):
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def by_llama_cpp(task, name, source, folder):
    """Each gives its name, bytes, perplexity, and two calls that differ by TOKENS tokens."""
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
        yield f"llama.cpp, {kind}", path.stat().st_size, task.score(weights.eval()), calls


def by_prunus(task, folder):
    for index, (name, way) in enumerate(WAYS.items()):
        model, saved = copy.deepcopy(task.model), folder / str(index)
        way(model, task.example["input_ids"][:1], data=task.calibration)
        prunus.save(model, saved)
        size, fast = sum(file.stat().st_size for file in saved.iterdir()), prunus.compile(model)
        calls = generating(fast, 2, TOKENS + 1), generating(fast, 2, 1)
        yield f"prunus, {name}", size, task.score(fast), calls


def show(task, models):
    best = {call: math.inf for *_, calls in models for call in calls}
    for call in list(best) * (2 * ROUNDS):
        best[call] = min(best[call], time_once(call, clock))
    dense, rows = task.score(task.model), []
    print(f"| Tool | Tokens a second | Bytes | Perplexity (dense: {dense:.2f}) |")
    print("|---" * 4 + "|")
    for tool, size, score, (longer, shorter) in models:
        speed, share = TOKENS / (best[longer] - best[shorter]), size / count_bytes(task.model)
        rows.append((tool.startswith("prunus"), speed, share, score))
        print(f"| {tool} | {speed:.0f} | {share:.3f} | {score:.2f} |")
    for rise in RISES:
        near = [row for row in rows if row[3] <= (1 + rise) * dense]
        ours, theirs = ([row for row in near if row[0] == side] for side in (True, False))
        if ours and theirs:
            speed = max(row[1] for row in ours) / max(row[1] for row in theirs)
            size = min(row[2] for row in ours) / min(row[2] for row in theirs)
            print(f"Within {rise:.0%}: {speed:.2f} times its speed, {size:.2f} of its bytes")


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
        show(task, [*theirs, *by_prunus(task, Path(name))])


if __name__ == "__main__":
    main()
