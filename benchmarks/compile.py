"""Time prunus.compile against eager PyTorch and other ways to run a model fast.

    pip install -e ".[benchmarks]"
    python benchmarks/compile.py --models resnet18 bert --threads 1 2 --batches 1 8
    python benchmarks/compile.py --device cuda --dtype float16 --threads 1 \\
        --contenders eager torch.compile reduce-overhead prunus

Each row comes from one interleaved run. After it, every weight is changed in place and each float32
contender's output is compared with the eager model's again. Rows are added to ``--results``, and
those that it already holds are not run again.
"""

import argparse
import copy
import itertools
import json
import os
import statistics
import time
from pathlib import Path
from unittest import mock

import torch
from compile_models import MODELS, build
from compile_runtimes import OnnxRuntime, OnnxRuntimeInt8, OpenVino, OpenVinoInt8

import prunus
from prunus.base.timing import clock_on, compare


def eager(model, inputs):
    return lambda: model(*inputs)


def torch_compile(model, inputs, freezing=False):
    # Dynamo caches by code object, so each contender needs a function of its own.
    call = (lambda *args: model(*args)) if freezing else (lambda *inputs: model(*inputs))
    compiled = torch.compile(call, dynamic=False)
    with torch._inductor.config.patch(freezing=freezing):
        compiled(*inputs)
    return lambda: compiled(*inputs)


def freezing(model, inputs):
    return torch_compile(model, inputs, freezing=True)


def reduce_overhead(model, inputs):
    """torch.compile with CUDA graphs."""
    compiled = torch.compile(lambda *given: model(*given), dynamic=False, mode="reduce-overhead")
    return lambda: compiled(*inputs).clone()


def compiled(model, inputs):
    return eager(prunus.compile(model), inputs)


def pruned_and_compiled(model, inputs):
    prunus.prune(model, tuple(tensor[:1] for tensor in inputs), ratio=0.3)
    return compiled(model, inputs)


def quantize(model, inputs):
    """Every layer, as the others do: which ones are sensitive says nothing with random weights."""
    if any(isinstance(module, torch.nn.Conv2d) for module in model.modules()):
        with mock.patch("prunus.quantization.steps.measure_damage", lambda *_: None):
            prunus.quantize(model, inputs, bits=8, data=[inputs], move_outliers=False)
    else:
        prunus.quantize(model, inputs, bits=8, activations="dynamic")
    return model


def quantized_and_compiled(model, inputs):
    return compiled(quantize(model, inputs), inputs)


CONTENDERS = {
    "eager": eager,
    "torch.compile": torch_compile,
    "freezing": freezing,
    "reduce-overhead": reduce_overhead,
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "prunus": compiled,
    "pruned": pruned_and_compiled,
    "onnxruntime-int8": OnnxRuntimeInt8,
    "openvino-int8": OpenVinoInt8,
    "prunus-int8": quantized_and_compiled,
}


def agrees(calls, models, inputs):
    wanted = {model: model(*inputs) for model in set(models.values())}
    limit = 1e-3 if inputs[0].is_cpu else 5e-2

    def is_close(got, want):
        return bool((got - want).abs().max() <= limit * want.abs().max())

    return {name: is_close(calls[name](), wanted[model]) for name, model in models.items()}


def measure(name, threads, batch, options):
    torch.set_num_threads(threads)
    torch.compiler.reset()
    model, inputs = build(name, batch)
    device, dtype, contenders = options.device, getattr(torch, options.dtype), options.contenders
    model = model.to(device, dtype)
    inputs = tuple(x.to(device, dtype if x.is_floating_point() else None) for x in inputs)
    # torch.compile's kernels ask for write access to weights, which prunus would take for edits.
    apart = "prunus", "pruned", "prunus-int8"
    models = {key: copy.deepcopy(model) if key in apart else model for key in contenders}
    calls = {key: CONTENDERS[key](models[key], inputs) for key in contenders}
    models = {key: each for key, each in models.items() if not key.endswith("int8")}
    right = agrees(calls, models, inputs)
    # A pause lets one runtime's worker threads stop spinning before the next runtime starts.
    paced = {}
    for key, call in calls.items():
        paced[key] = call
        if device.type == "cpu":
            paced[f"after {key}"] = lambda: time.sleep(0.01)
    limits = {"rounds": options.rounds, "seconds": options.seconds}
    timings = compare(paced, **limits, clock=clock_on([device]))
    load = os.getloadavg()[0]
    for weight in {weight for model in models.values() for weight in model.parameters()}:
        weight.mul_(0.9)
    return {
        "model": name,
        "threads": threads,
        "batch": batch,
        "load": round(load, 2),
        "ms": {key: round(1000 * timings[key].median, 2) for key in calls},
        "ratio": {key: round(timings[key].ratio, 3) for key in calls},
        "right": right,
        "follows": agrees(calls, models, inputs),
    }


def table(rows):
    """Shares of eager latency, and their geometric means for each thread count and batch size."""
    names = [name for name in list(CONTENDERS)[1:] if any(name in row["ratio"] for row in rows)]
    lines = [f"| Threads | Batch | Model | Eager, ms | {' | '.join(names)} |"]
    lines.append("|---" * (4 + len(names)) + "|")
    for setting in sorted({(row["threads"], row["batch"]) for row in rows}):
        found = [row for row in rows if (row["threads"], row["batch"]) == setting]
        found.sort(key=lambda row: MODELS.index(row["model"]))
        means = {
            name: statistics.geometric_mean(row["ratio"][name] for row in found)
            for name in names
            if all(name in row["ratio"] for row in found)
        }
        entries = [(row["model"], f"{row['ms']['eager']:.3g}", row["ratio"]) for row in found]
        for *labels, ratios in [*entries, ("geometric mean", "", means)]:
            cells = [f"{ratios[name]:.2f}" if name in ratios else "" for name in names]
            lines.append(f"| {' | '.join([*map(str, setting), *labels, *cells])} |")
    for check in "right", "follows":
        passed = {n: [row[check][n] for row in rows if n in row[check]] for n in names}
        counts = [f"{name} {sum(each)}/{len(each)}" for name, each in passed.items() if each]
        lines.append(f"{check}: {', '.join(counts)}")
    return "\n".join(lines)


def main():
    on_cpu = [name for name in CONTENDERS if name != "reduce-overhead"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=on_cpu)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=5, help="fewest rounds for each row")
    parser.add_argument("--seconds", type=float, default=10, help="least time for each row")
    parser.add_argument("--results", type=Path, default=Path("compile.jsonl"))
    options = parser.parse_args()
    options.results.touch()
    rows = [json.loads(line) for line in options.results.read_text().splitlines()]
    done = {(row["model"], row["threads"], row["batch"]) for row in rows}
    for case in itertools.product(options.models, options.threads, options.batches):
        if case not in done:
            with torch.no_grad():
                rows.append(measure(*case, options))
            print(case, rows[-1]["ratio"], flush=True)
            with options.results.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
    print(table(rows))


if __name__ == "__main__":
    main()
