"""Where a call's time goes in prunus, ONNX Runtime and OpenVINO, beside the machine's limits.

    python benchmarks/compile_profile.py --models resnet18 vit

Each runtime's own profiler gives the milliseconds of a call by kind of operator, on one thread.
Attention counts with the matrix products, as which ONNX Runtime runs it.
"""

import argparse
import json
import statistics
import tempfile
from collections import Counter, defaultdict

import torch
from compile_limits import fastest, limits
from compile_models import MODELS, build
from compile_runtimes import OnnxRuntime, OpenVino
from torch.profiler import profile, record_function

import prunus

CALLS = 7
KINDS = dict.fromkeys(["conv", "sequence"], "conv")
KINDS |= dict.fromkeys(["linear", "gemm", "matmul", "fullyconnected"], "products")
KINDS |= dict.fromkeys(["attend", "attention", "softmax"], "products")


def by_kind(milliseconds):
    totals = Counter()
    for name, spent in milliseconds:
        totals[next((kind for word, kind in KINDS.items() if word in name.lower()), "other")] += (
            spent
        )
    return {
        kind: round(spent, 2) for kind, spent in [("all", totals.total()), *totals.most_common()]
    }


def ours(model, inputs):
    """What is not in one of prunus's kernels is torch's operators, Inductor's code, and Python."""
    fast = prunus.compile(model)
    fastest(lambda: fast(*inputs))
    with profile() as recorded:
        for _ in range(CALLS):
            with record_function("call"):
                fast(*inputs)
    calls = sorted((e for e in recorded.events() if e.name == "call"), key=lambda e: e.cpu_time)
    middle = calls[CALLS // 2]
    times = [(event.name, event.cpu_time / 1000) for event in kernels_in(middle)]
    return by_kind([*times, ("other", middle.cpu_time / 1000 - sum(ms for _, ms in times))])


def kernels_in(event):
    if event.name.startswith(("prunus::", "mkldnn::")) and event.name != "prunus::execute":
        return [event]
    return [kernel for child in event.cpu_children for kernel in kernels_in(child)]


def onnx_runtime(model, inputs):
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        call = OnnxRuntime(model, inputs, profile_to=f"{folder}/profile")
        fastest(call)
        with open(call.session.end_profiling()) as file:
            for event in json.load(file):
                if event["name"].endswith("_kernel_time"):
                    times[event["args"]["op_name"], event["name"]].append(event["dur"] / 1000)
    return by_kind((kind, statistics.median(spent)) for (kind, _), spent in times.items())


def openvino(model, inputs):
    call = OpenVino(model, inputs, PERF_COUNT=True)
    fastest(call)
    nodes = call.request.profiling_info
    return by_kind((node.node_type, 1000 * node.real_time.total_seconds()) for node in nodes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(json.dumps(machine := limits()), flush=True)
    for name in options.models:
        model, inputs = build(name, 1)
        row = {"model": name, "gmacs": round(prunus.analyze(model, inputs).macs / 1e9, 3)}
        with torch.no_grad():
            row |= {"onnxruntime": onnx_runtime(model, inputs), "openvino": openvino(model, inputs)}
            row["prunus"] = ours(model, inputs)
        rate = row["gmacs"] / row["prunus"]["all"] * 1000
        print(json.dumps(row | {"of_peak": round(rate / machine["float32"], 2)}), flush=True)


if __name__ == "__main__":
    main()
