"""Memory, disk and time of ``prunus prune --stream``, and what solving in blocks costs in quality.

    python benchmarks/streaming.py depth --data DIR [--layers 10 100] [--width 512]
    python benchmarks/streaming.py blocks --data DIR

``depth`` reads /proc, so it needs Linux. ``tasks.py`` describes the data.
"""

from __future__ import annotations

import argparse
import copy
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import tasks
import transformers

import prunus
from prunus.calibration.memory import SOLVER_BYTES, SOLVER_SHARE


def write_llama(folder: Path, layers: int, width: int) -> int:
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=8,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="500MB")
    tokenizer.save_pretrained(folder)
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def watch(command: list[str], work: Path) -> tuple[int, int, float]:
    """The peaks of anonymous memory and of the work folder, and the CPU seconds."""
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    memory = disk = seconds = polls = 0
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            used = process.memory_info()
            memory, seconds = max(memory, used.rss - used.shared), sum(process.cpu_times()[:2])
            if polls % 50 == 0:
                disk = max(disk, bytes_in(work, process.pid))
        polls += 1
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    return memory, disk, seconds


def bytes_in(work: Path, pid: int) -> int:
    """With the files that are mapped and have no name any more."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    spans = (
        line.split()[0].split("-") for line in lines if str(work) in line and "deleted" in line
    )
    named = sum(file.stat().st_size for file in work.rglob("*") if file.is_file())
    return named + sum(int(stop, 16) - int(start, 16) for start, stop in spans)


def depth(text: Path, depths: list[int], width: int) -> None:
    print("| Layers | Checkpoint, GB | Peak memory, GB | Peak disk, GB | CPU seconds |")
    for layers in depths:
        with tempfile.TemporaryDirectory() as name:
            size = write_llama(Path(name, "dense"), layers, width)
            command = [sys.executable, "-m", "prunus.cli", "prune", f"{name}/dense", "--stream"]
            command += ["--ratio", "0.25", "--kinds", "hidden", "--uniform", "--data", str(text)]
            command += ["--samples", "8", "--length", "64", "--out", f"{name}/out"]
            memory, disk, seconds = watch(command, Path(name, "out.stream"))
        figures = " | ".join(f"{each / 1e9:.2f}" for each in (size, memory, disk))
        print(f"| {layers} | {figures} | {seconds:.0f} |", flush=True)


def blocks(data: Path) -> None:
    task = tasks.load("distilgpt2", data)
    print("| Refit | Perplexity | CPU seconds |")
    for name, options in {
        "whole": {},
        "2 blocks": {"widest": 1536},
        "4 blocks": {"widest": 768},
        "bias only": {"refit": "bias"},
    }.items():
        model, start = copy.deepcopy(task.model), time.process_time()
        if widest := options.pop("widest", 0):
            options["max_memory"] = int(SOLVER_BYTES * (widest + 1) ** 2 / SOLVER_SHARE)
        # A stream keeps all the batches, however low max_memory is.
        with tempfile.TemporaryDirectory() as folder, prunus.streaming(folder):
            options |= {"ratio": 0.5, "kinds": "hidden", "effort": "quick"}
            prunus.prune(model, task.calibration[0], data=task.calibration, **options)
        seconds = time.process_time() - start
        print(f"| {name} | {task.score(model):.1f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["depth", "blocks"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--layers", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--width", type=int, default=512)
    arguments = parser.parse_args()
    if arguments.what == "depth":
        depth(arguments.data / "wikitext-2" / "valid.txt", arguments.layers, arguments.width)
    else:
        blocks(arguments.data)
