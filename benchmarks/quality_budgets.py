"""Two budgets as a user would state them.

python benchmarks/quality_budgets.py --data DIR [distilgpt2] [resnet18]
"""

from __future__ import annotations

import argparse
from pathlib import Path

import tasks
from torch import nn

import prunus
from prunus.base.state import count_parameters


def half_of_the_blocks(model: nn.Module) -> dict[str, float]:
    blocks = count_parameters(model.get_submodule("transformer.h"))
    return {"keep_params": 1 - blocks / 2 / count_parameters(model)}


BUDGETS = {"distilgpt2": half_of_the_blocks, "resnet18": lambda _: {"keep_macs": 0.75}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    for name in options.models or BUDGETS:
        task = tasks.load(name, options.data)
        budget = BUDGETS[name](task.model)
        example = task.example if task.lower_is_better else task.example[:1]
        report = prunus.prune(task.model, example, data=task.calibration, **budget)
        print(report, f"{name} {budget}: {task.metric} {task.score(task.model):.2f}", sep="\n")


if __name__ == "__main__":
    main()
