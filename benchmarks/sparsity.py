"""What masks cost in quality, and what shrinking gives and costs.

python benchmarks/sparsity.py quality --data FOLDER [--task distilgpt2]
python benchmarks/sparsity.py convnext
python benchmarks/sparsity.py cost
"""

from __future__ import annotations

import argparse
import copy
import time
import warnings
from collections.abc import Callable
from typing import Any

import tasks
import torch
from torch import nn

import prunus
from prunus.base import timing

CONVNEXT_CONFIG = [
    {"op_types": ["Conv2d", "Linear"], "op_names_re": ["features.*"], "sparse_ratio": 0.5}
]


def quality(name: str, data: str, patterns: list[str], importances: list[str]) -> None:
    task = tasks.load(name, data)
    print(f"{name}, dense: {task.metric} {task.score(task.model):.1f}", flush=True)
    for pattern in patterns:
        for importance in importances:
            model, start = copy.deepcopy(task.model), time.process_time()
            batches = None if importance == "magnitude" else task.calibration
            masks = prunus.sparsify(
                model, sparsity=0.5, pattern=pattern, importance=importance, data=batches
            )
            spent = time.process_time() - start
            print(f"{pattern}, {importance}: {task.score(model):.1f} ({spent:.0f} s)")
            print(f"  {_count_zeros(model, masks)}", flush=True)


def _count_zeros(model: nn.Module, masks: dict[str, Any]) -> str:
    """From the weights themselves, in runs of four input channels."""
    layers = [model.get_submodule(name) for name in masks]
    # GPT-2's layers hold their inputs in the rows.
    rows = (each.weight.T if hasattr(each, "nf") else each.weight.movedim(1, -1) for each in layers)
    zeros = torch.cat(
        [(each.reshape(-1, 4) == 0).sum(1) for each in rows if each.shape[-1] % 4 == 0]
    )
    return (
        f"{zeros.sum() / (4 * len(zeros)):.2%} zeros in {len(layers)} layers, and at least two "
        f"in {(zeros >= 2).double().mean():.2%} of the runs of four"
    )


def convnext() -> None:
    from torchvision.models import convnext_tiny

    dense, image = convnext_tiny().eval(), torch.randn(1, 3, 224, 224)
    models = {"dense": dense, "masked": copy.deepcopy(dense)}
    prunus.sparsify(models["masked"], image, config=CONVNEXT_CONFIG, pattern="channel")
    for name, exact in ("exact", True), ("inexact", False):
        models[name] = copy.deepcopy(models["masked"])
        report = prunus.shrink(models[name], image, exact=exact)
        print(
            f"{name}: {report.params_after / report.params_before:.1%} of the parameters, "
            f"{report.macs_after / report.macs_before:.1%} of the MACs"
        )
    with torch.no_grad():
        _show_ratios({name: lambda m=model: m(image) for name, model in models.items()}, 9)


def cost() -> None:
    """``shrink`` beside ``analyze`` plus ``prune``. Each call gets a copy made beforehand."""
    from torchvision.models import convnext_tiny, resnet50
    from transformers import LlamaConfig, LlamaForCausalLM

    image, ids = torch.randn(1, 3, 224, 224), torch.randint(1000, (1, 16))
    config = LlamaConfig(
        vocab_size=8000,
        hidden_size=512,
        intermediate_size=2048,
        num_hidden_layers=6,
        num_attention_heads=8,
        num_key_value_heads=2,
    )
    for model, x in (resnet50(), image), (convnext_tiny(), image), (LlamaForCausalLM(config), ids):
        print(type(model).__name__)
        _cost(model.eval(), x)


def _cost(model: nn.Module, x: torch.Tensor, rounds: int = 3) -> None:
    masks = prunus.sparsify(copy.deepcopy(model), x, sparsity=0.5, pattern="channel")
    copies = [copy.deepcopy(model) for _ in range(2 * (rounds + 1))]

    def analyze_and_prune() -> None:
        prunus.analyze(copies[-1], x)
        prunus.prune(copies.pop(), x, ratio=0.5)

    def shrink() -> None:
        prunus.shrink(copies.pop(), x, masks=masks)

    _show_ratios({"analyze and prune": analyze_and_prune, "shrink": shrink}, rounds)


def _show_ratios(calls: dict[str, Callable[[], Any]], rounds: int) -> None:
    results = timing.compare(calls, rounds=rounds, warmup=1, clock=time.process_time)
    for name, result in results.items():
        print(f"  {name}: {result.median:.3f} s of CPU, ratio {result.ratio:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["quality", "convnext", "cost"])
    parser.add_argument("--data", help="the folder that tasks.py describes")
    parser.add_argument("--task", default="distilgpt2", choices=tasks.TASKS)
    parser.add_argument("--patterns", nargs="+", default=["unstructured", "2:4"])
    parser.add_argument("--importances", nargs="+", default=["magnitude", "wanda", "sparsegpt"])
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if options.what != "quality":
        {"convnext": convnext, "cost": cost}[options.what]()
    elif options.data:
        quality(options.task, options.data, options.patterns, options.importances)
    else:
        parser.error("quality needs --data")


if __name__ == "__main__":
    main()
