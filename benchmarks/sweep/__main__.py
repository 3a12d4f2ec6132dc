"""Halve a small member of each family in torchvision, timm, transformers and diffusers.

    python benchmarks/sweep RESULTS.jsonl [GLOB...] [--tools prunus] [--again]

Results are appended as they come, so an interrupted sweep goes on where it stopped.
"""

import argparse
import importlib
import json
import logging
import multiprocessing
import os
import resource
import statistics
import sys
import traceback
import warnings
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", YOLO_OFFLINE="true")
sys.path.append(str(Path(__file__).parents[2] / "tests"))

import torch
from families import families
from tools import TOOLS

MEMORY_BYTES = 8 << 30


def in_child(work, seconds):
    """Run ``work`` in a fork, so that a hang or a crash costs one model. None if it had one."""
    ours, theirs = multiprocessing.Pipe()
    if not (child := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, resource.RLIM_INFINITY))
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            theirs.send(work())
        finally:
            os._exit(0)
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return None
    finally:
        os.waitpid(child, 0)


def judge(tool, model, calls):
    try:
        return TOOLS[tool](model, calls)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return {
            "verdict": "broken",
            "why": f"{error!r} at {Path(place.filename).name}:{place.lineno}",
        }


def measure(build, tools):
    torch.manual_seed(0)
    try:
        model, calls = build()
    except Exception as error:
        return {tool: {"verdict": "no model", "why": repr(error)[:200]} for tool in tools}
    # Ours includes the identity checks. The peer's loops never end, so waiting gains nothing.
    is_tiny = sum(parameter.numel() for parameter in model.parameters()) < 2e6
    seconds = {"prunus": 300, "Torch-Pruning": 4 if is_tiny else 20}
    return {
        tool: in_child(lambda tool=tool: judge(tool, model, calls), seconds[tool])
        or {"verdict": "hung"}
        for tool in tools
    }


def summary(results):
    lines = ["| Library | Tool | Models | Pruned | Refused | Hung | Broken | Median kept |"]
    lines.append("|---" * 8 + "|")
    for library in ("torchvision", "timm", "transformers", "diffusers", "ultralytics", ""):
        for tool in TOOLS:
            rows = [
                r[tool] for name, r in results.items() if name.startswith(library) and tool in r
            ]
            verdicts = Counter(row["verdict"] for row in rows)
            counts = [verdicts[each] for each in ("pruned", "refused", "hung", "broken")]
            kept = statistics.median([row["kept"] for row in rows if "kept" in row] or [1])
            cells = [library or "all", tool, sum(counts), *counts, f"{kept:.2f}"]
            lines.append(f"| {' | '.join(map(str, cells))} |")
    ours = [row["prunus"] for row in results.values() if "prunus" in row]
    operators = Counter(name for row in ours for name in row.get("operators", ()))
    lines.append(f"\nNo small version ran: {sum(row['verdict'] == 'no model' for row in ours)}")
    lines.append(f"Models in which an operator freezes something: {operators.most_common(12)}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("globs", nargs="*", default=["*"])
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--again", action="store_true", help="repeat what has a result already")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # Imported once here, and not in every fork.
    for module in ("diffusers.models.attention", "timm", "transformers.modeling_utils"):
        importlib.import_module(module)
    if "Torch-Pruning" in options.tools:
        importlib.import_module("torch_pruning")
    results = {}
    options.results.touch()
    for row in map(json.loads, options.results.read_text().splitlines()):
        results.setdefault(row.pop("name"), {}).update(row)
    for name, build in families().items():
        tools = [t for t in options.tools if options.again or t not in results.get(name, ())]
        if tools and any(fnmatch(name, glob) for glob in options.globs):
            row = in_child(lambda build=build, tools=tools: measure(build, tools), 60)
            row = row or {tool: {"verdict": "no model"} for tool in tools}
            results.setdefault(name, {}).update(row)
            with options.results.open("a") as file:
                print(json.dumps({"name": name, **row}), file=file)
    print(summary(results))
    return any(
        row.get("prunus", {}).get("verdict") in ("broken", "hung") for row in results.values()
    )


if __name__ == "__main__":
    sys.exit(main())
