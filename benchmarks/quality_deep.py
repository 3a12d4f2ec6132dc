"""Deep cuts: the quality, processor time and peak memory of one cut at one effort.

    python benchmarks/quality_deep.py --data DIR resnet18 keep_macs=0.5 effort=high
    python benchmarks/quality_deep.py --data DIR smollm2 --drop ratio=0.2 refit=true

``tasks.py`` describes the data. The peak is the process's, with the libraries, model and data.
"""

from __future__ import annotations

import argparse
import resource
import time
from pathlib import Path

import tasks
import yaml
from torch import Tensor

import prunus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=tasks.TASKS)
    parser.add_argument("options", nargs="+", metavar="NAME=VALUE", help="values are YAML")
    parser.add_argument("--drop", action="store_true", help="call drop_blocks in place of prune")
    parser.add_argument("--data", type=Path, required=True)
    given = parser.parse_intermixed_args()
    pairs = (text.split("=", 1) for text in given.options)
    options = {name: yaml.safe_load(value) for name, value in pairs}

    task = tasks.load(given.task, given.data)
    if "min_score" in options:
        options["score"] = task.score
    batch = task.example
    example = batch[:1] if isinstance(batch, Tensor) else {k: v[:1] for k, v in batch.items()}
    cut = prunus.drop_blocks if given.drop else prunus.prune
    start = time.process_time()
    report = cut(task.model, example, data=task.calibration, **options)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts kilobytes
    print(report)
    print(f"{task.metric} {task.score(task.model):.1f}, {seconds:.0f} s, {peak:.1f} GB")


if __name__ == "__main__":
    main()
