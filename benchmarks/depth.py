"""Perplexity and speed of a language model with part of its depth dropped, against chance.

    python benchmarks/depth.py DATA [--task smollm2] [--seeds 3] [--windows 32] [--calibration 8]

DATA is the folder that ``tasks.py`` describes. Nothing is refitted or fine-tuned.
"""

from __future__ import annotations

import argparse
import copy
import json
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tasks
import torch
from torch import nn

import prunus
from prunus.base import timing

SHARES = (0.1, 0.2)
UNITS = ("layers", "blocks")
NEW_TOKENS = 8


def without(analysis: prunus.Analysis, names: list[str]) -> nn.Module:
    """A smaller model that shares the dense one's weights, so that many fit in memory."""
    model = copy.deepcopy(analysis.model, {id(p): p for p in analysis.model.parameters()})
    analysis.plan_without(names).apply(model)
    return model


def ranked(task: tasks.Task, example: Any, data: list[Any], whole_layers: bool) -> list[str]:
    """The order in which they go. The smaller share is the start of the larger."""
    model = copy.deepcopy(task.model)
    blocks = prunus.analyze(model, example).blocks
    report = prunus.drop_blocks(
        model, example, ratio=max(SHARES), data=data, whole_layers=whole_layers
    )
    layer_of = {block.name: block.layer for block in blocks}
    return list(dict.fromkeys(layer_of[n] if whole_layers else n for n in report.plan.dropped))


def speed_ups(models: dict[str, nn.Module], ids: torch.Tensor) -> dict[str, list[float]]:
    """Dense time over each model's: for reading 256 tokens, and for writing a few."""
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    work: list[Callable[[Any], object]] = [
        lambda model: model(ids, logits_to_keep=1),
        lambda model: model.generate(ids[:, :4], **options),
    ]
    found: dict[str, list[float]] = {name: [] for name in models}
    # One thread's own time does not depend on what else the machine is doing.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    for job in work:
        calls = {name: partial(job, model) for name, model in models.items()}
        for name, result in timing.compare(calls, rounds=7, warmup=1, clock=clock).items():
            found[name].append(1 / result.ratio)
    return found


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--task", default="smollm2", choices=["smollm2", "distilgpt2"])
    parser.add_argument("--units", nargs="+", default=UNITS, choices=UNITS)
    parser.add_argument("--seeds", type=int, default=3, help="random draws for each row")
    parser.add_argument("--windows", type=int, default=32, help="of 256 tokens, for perplexity")
    parser.add_argument("--calibration", type=int, default=8, help="windows for the ranking")
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps rankings and scores")
    options = parser.parse_args()

    known = (
        json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    )

    def cached(key: str, compute: Callable[[], Any]) -> Any:
        if key not in known:
            start = time.process_time()
            known[key] = compute()
            print(f"{key}: {known[key]} ({time.process_time() - start:.0f} s)", flush=True)
            if options.cache:
                options.cache.write_text(json.dumps(known))
        return known[key]

    def spread(batches: list[Any], count: int) -> list[torch.Tensor]:
        windows = torch.cat([batch["input_ids"] for batch in batches])
        return list(windows[:: max(1, len(windows) // count)][:count].split(1))

    task = tasks.load(options.task, options.data)
    data = spread(task.calibration, options.calibration)
    task.held_out = [(ids, ids) for ids in spread([b for b, _ in task.held_out], options.windows)]
    example = data[0][:, :8]
    analysis = prunus.analyze(task.model, example)

    def perplexity(names: list[str]) -> float:
        key = f"{options.task} on {options.windows} windows without {sorted(names)}"
        return cached(key, lambda: task.score(without(analysis, names) if names else task.model))

    rows = [("Dense", task.model, perplexity([]), "")]
    for unit in options.units:
        whole_layers = unit == "layers"
        pool = list(dict.fromkeys(b.layer if whole_layers else b.name for b in analysis.blocks))
        key = f"{options.task} {unit} ranked on {options.calibration} windows"
        order = cached(key, partial(ranked, task, example, data, whole_layers))
        for share in SHARES:
            count = round(share * len(pool))
            draws = [random.Random(seed).sample(pool, count) for seed in range(options.seeds)]
            scores = sorted(map(perplexity, draws))
            chance = f"{statistics.median(scores):,.1f} ({scores[0]:,.1f} to {scores[-1]:,.1f})"
            title, names = f"{count} of {len(pool)} {unit}", order[:count]
            rows.append((title, without(analysis, names), perplexity(names), chance))

    speeds = speed_ups({title: model for title, model, _, _ in rows}, data[0])
    print("| Dropped | Parameters | Perplexity | At random: median (range) | Prompt | Decoding |")
    print("|---|---|---|---|---|---|")
    for title, model, score, chance in rows:
        size, (prompt, decoding) = sum(p.numel() for p in model.parameters()), speeds[title]
        print(
            f"| {title} | {size / 1e6:.1f}M | {score:.1f} | {chance} "
            f"| {prompt:.2f}x | {decoding:.2f}x |"
        )


if __name__ == "__main__":
    main()
