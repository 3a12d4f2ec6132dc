"""The quality that pretrained models keep with no fine-tuning, beside Torch-Pruning.

    python benchmarks/quality.py --data DIR [--ratios 0.25 0.5] [--plot quality.svg] [MODEL...]

For each ratio: prunus with that ratio in every group, prunus with a budget of the same MACs, and
Torch-Pruning at those MACs. ``tasks.py`` describes the data. Results are added to ``--results``,
and those that it already holds are not run again.
"""

from __future__ import annotations

import argparse
import copy
import json
import time
from pathlib import Path
from typing import Any

import tasks
import torch
from torch import Tensor, nn

import prunus
from prunus.base import timing
from prunus.base.inputs import as_call

METHODS = ("uniform", "budget", "Torch-Pruning")
Row = dict[str, Any]


def small(task: tasks.Task) -> Any:
    """The example for MACs and timing: one window or photo, or eight sentences."""
    batch = task.calibration[len(task.calibration) // 2]
    if isinstance(batch, Tensor):
        return batch[:1]
    return {key: value[: 1 if task.lower_is_better else 8] for key, value in batch.items()}


def speedup(dense: nn.Module, model: nn.Module, example: Any) -> float:
    call = as_call(example)
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    with torch.no_grad():
        calls = {"dense": lambda: call(dense), "pruned": lambda: call(model)}
        return 1 / timing.compare(calls, rounds=5, seconds=1, warmup=1, clock=clock)["pruned"].ratio


def build(task: tasks.Task, method: str, ratio: float, effort: str) -> tuple[nn.Module, str]:
    example, model = small(task), copy.deepcopy(task.model)
    if method == "dense":
        return model, ""
    if method == "uniform":
        prunus.prune(model, example, ratio=ratio, data=task.calibration, effort=effort)
        return model, ""
    analysis = prunus.analyze(model, example)
    macs = analysis.plan(ratio=ratio).macs
    if method == "budget":
        prunus.prune(
            model, example, keep_macs=macs / analysis.macs, data=task.calibration, effort=effort
        )
        return model, ""
    import quality_peer

    return quality_peer.best(task, example, ratio, macs)


def measure(task: tasks.Task, method: str, ratio: float, effort: str) -> Row:
    model, how = build(task, method, ratio, effort)
    example, samples = small(task), task.per_sample(model)
    return {
        "how": how,
        "metric": task.metric,
        "score": task.summarise(samples),
        "macs": prunus.analyze(model, example).macs,
        "speedup": speedup(task.model, model, example) if ratio else 1.0,
        "batches": [len(task.calibration), len(task.held_out)],
        "samples": [round(value, 4) for value in samples.tolist()],
    }


def table(rows: list[Row]) -> str:
    """Each score with its MACs and speed-up, and the paired error of budget less uniform."""
    lines = [
        f"| Model | Ratio | Dense | {' | '.join(METHODS)} | Standard error |",
        "|---" * 7 + "|",
    ]
    dense = {row["model"]: row for row in rows if row["method"] == "dense"}
    for model, ratio in dict.fromkeys((r["model"], r["ratio"]) for r in rows if r["ratio"]):
        found = {r["method"]: r for r in rows if (r["model"], r["ratio"]) == (model, ratio)}
        cells = [model, f"{ratio:g}", f"{dense[model]['score']:.1f}"]
        for row in map(found.get, METHODS):
            share = row and row["macs"] / dense[model]["macs"]
            text = row and f"{row['score']:.1f} ({share:.3f}, {row['speedup']:.2f}x) {row['how']}"
            cells.append((text or "not run").strip())
        error = ""
        if "uniform" in found and "budget" in found:
            ours, theirs = (torch.tensor(found[key]["samples"]) for key in ("budget", "uniform"))
            scale = found["budget"]["score"] if dense[model]["metric"] == "perplexity" else 1
            error = f"{scale * (ours - theirs).std() / len(ours) ** 0.5:.1f}"
        lines.append(f"| {' | '.join([*cells, error])} |")
    return "\n".join(lines)


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    dense = {row["model"]: row for row in rows if row["method"] == "dense"}
    figure = Figure(figsize=(2.6 * len(dense), 5), layout="constrained")
    grid = figure.subplots(2, len(dense), squeeze=False, sharey="col")
    for (model, base), (by_macs, by_speed) in zip(dense.items(), grid.T, strict=True):
        for method, marker in zip(METHODS, "so^", strict=True):
            found = [row for row in rows if (row["model"], row["method"]) == (model, method)]
            points = [base, *sorted(found, key=lambda row: row["ratio"])]
            scores, style = [row["score"] for row in points], f"{marker}:"
            by_macs.plot(
                [row["macs"] / base["macs"] for row in points], scores, style, label=method
            )
            by_speed.plot([row["speedup"] for row in points], scores, style)
        scale = "log" if base["metric"] == "perplexity" else "linear"
        by_macs.set(title=model, xlabel="share of MACs", ylabel=base["metric"], yscale=scale)
        by_speed.set(xlabel="measured speed-up", ylabel=base["metric"])
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"of {', '.join(tasks.TASKS)}; default: all")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--ratios", type=float, nargs="*", default=[0.25, 0.5])
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--effort", choices=["quick", "normal", "high"], default="normal")
    parser.add_argument("--calibration", type=int, help="use only this many batches to calibrate")
    parser.add_argument("--held-out", type=int, help="use only this many batches to score")
    parser.add_argument("--results", type=Path, default=Path("quality.jsonl"))
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    options.results.touch()
    rows = [json.loads(line) for line in options.results.read_text().splitlines()]
    wanted = [("dense", 0.0)] + [(m, ratio) for ratio in options.ratios for m in options.methods]
    for name in options.models or tasks.TASKS:
        done = {(row["method"], row["ratio"]) for row in rows if row["model"] == name}
        if done.issuperset(wanted):
            continue
        task = tasks.load(name, options.data)
        task.calibration = task.calibration[: options.calibration]
        task.held_out = task.held_out[: options.held_out]
        for method, ratio in (each for each in wanted if each not in done):
            row = {"model": name, "method": method, "ratio": ratio}
            rows.append(row | measure(task, method, ratio, options.effort))
            print(name, method, ratio, f"{rows[-1]['score']:.1f}", rows[-1]["how"], flush=True)
            with options.results.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
    print(table(rows))
    if options.plot:
        plot(rows, options.plot)


if __name__ == "__main__":
    main()
