"""Where a call's time goes in prunus, ONNX Runtime and OpenVINO, beside the machine's limits.

    python benchmarks/compile_profile.py --models resnet18 vit [--layers]

Each runtime's own profiler gives the milliseconds of a call by kind of operator, on one thread.
"""

import argparse
import json
import tempfile
import time
from collections import Counter, defaultdict

import torch
from compile_models import MODELS, build
from compile_runtimes import OnnxRuntime, OpenVino
from torch._inductor.codecache import CppPythonBindingsCodeCache
from torch.profiler import profile

import prunus

CALLS = 7
KINDS = {"conv": "conv", "linear": "linear", "gemm": "linear", "fullyconnected": "linear"}
KINDS |= dict.fromkeys(["attend", "attention", "softmax"], "attention") | {"matmul": "linear"}

# Twelve independent chains keep both multiply-add units busy.
PEAK = """
#include <ATen/cpu/vec/vec.h>
using Vec = at::vec::Vectorized<float>;
using Register = float __attribute__((vector_size(sizeof(Vec))));
extern "C" void kernel(float* data, long steps) {
  Register sum[12];
  const Vec factor(data[0]), offset(data[1]);
  for (int i = 0; i < 12; ++i) sum[i] = Vec(data[2 + i]);
  for (long step = 0; step < steps; step += 12 * Vec::size())
    _Pragma("GCC unroll 12") for (auto& x : sum) x = at::vec::fmadd(Vec(x), factor, offset);
  for (auto& x : sum) Vec(x).store(data), data += Vec::size();
}
"""


def fastest(call):
    times = []
    for _ in range(CALLS):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def limits():
    """Multiply-adds and bytes read from memory, in billions a second."""
    kernel = CppPythonBindingsCodeCache.load_pybinding(["float*", "long"], PEAK, needs_vec_isa=True)
    large = torch.ones(1 << 27)
    return {
        "peak_gmacs": round(2 / fastest(lambda: kernel(torch.rand(256), 2 * 10**9)), 1),
        "memory_gbs": round(large.nbytes / 1e9 / fastest(large.sum), 1),
    }


def by_kind(milliseconds):
    totals = Counter()
    for name, spent in milliseconds:
        totals[next((kind for word, kind in KINDS.items() if word in name.lower()), "other")] += (
            spent
        )
    return {
        kind: round(spent, 2) for kind, spent in [("all", totals.total()), *totals.most_common()]
    }


def ours(model, inputs, layers):
    """What is not in one of prunus's kernels is Inductor's code, and Python."""
    fast = prunus.compile(model)
    fast(*inputs)
    whole = 1000 * fastest(lambda: fast(*inputs))
    with profile(record_shapes=layers) as recorded:
        for _ in range(CALLS):
            fast(*inputs)
    found = [e for e in recorded.events() if e.name.startswith(("prunus::", "mkldnn::"))]
    found = [event for event in found if event.cpu_parent not in found]
    count = len(found) // CALLS
    times = [
        (e, min(e.cpu_time for e in found[i::count]) / 1000) for i, e in enumerate(found[:count])
    ]
    if layers:
        for event, spent in times:
            print(f"{spent:7.3f} {event.name} {event.input_shapes[0]} {event.concrete_inputs[4:]}")
    kernels = [(event.name, spent) for event, spent in times]
    return by_kind([*kernels, ("other", whole - sum(spent for _, spent in kernels))])


def onnx_runtime(model, inputs):
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        call = OnnxRuntime(model, inputs, profile_to=f"{folder}/profile")
        fastest(call)
        with open(call.session.end_profiling()) as file:
            for event in json.load(file):
                if event["name"].endswith("_kernel_time"):
                    times[event["args"]["op_name"], event["name"]].append(event["dur"] / 1000)
    return by_kind((kind, min(spent)) for (kind, _), spent in times.items())


def openvino(model, inputs):
    call = OpenVino(model, inputs, PERF_COUNT=True)
    fastest(call)
    nodes = call.request.profiling_info
    return by_kind((node.node_type, 1000 * node.real_time.total_seconds()) for node in nodes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--layers", action="store_true", help="list each call of a kernel")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(json.dumps(machine := limits()), flush=True)
    for name in options.models:
        model, inputs = build(name, 1)
        row = {"model": name, "gmacs": round(prunus.analyze(model, inputs).macs / 1e9, 3)}
        with torch.no_grad():
            row |= {"onnxruntime": onnx_runtime(model, inputs), "openvino": openvino(model, inputs)}
            row["prunus"] = ours(model, inputs, options.layers)
        rate = row["gmacs"] / row["prunus"]["all"] * 1000
        print(json.dumps(row | {"of_peak": round(rate / machine["peak_gmacs"], 2)}), flush=True)


if __name__ == "__main__":
    main()
