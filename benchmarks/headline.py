"""The fastest and the smallest model that each tool gives near the dense model's score.

    pip install -e ".[benchmarks]"
    python benchmarks/headline.py DATA sst2 minilm resnet18 resnet50 vit

``tasks.py`` describes the data. Each tool that prunes makes the same sizes, which are fixed
beforehand, and every tool sees only the calibration data. Each model is scored as it is served,
and ``picking.py`` picks among them. With an empty ``--keep-macs``, the models are only quantised.
Times are processor time on one thread, for 8 sentences or one photo, from one interleaved run.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import picking
import quality_peer
import tasks
import torch
from compile_runtimes import OnnxRuntime, OnnxRuntimeInt8, OpenVino, OpenVinoInt8
from torch import nn

import prunus
from prunus.base.inputs import as_call
from prunus.base.state import count_bytes
from prunus.base.timing import compare

TASKS = "sst2", "resnet18", "resnet50", "vit", *tasks.SERVED
POINTS = 1, 3


@dataclass
class Served:
    tool: str
    macs: float  # as a share of the dense model's
    bytes: int
    model: Callable


class Positional(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *tensors):
        return quality_peer.logits(self.model, tensors)


def tensors_of(batch):
    return tuple(batch.values()) if isinstance(batch, dict) else (batch,)


def request(task):
    batch = task.calibration[len(task.calibration) // 2]
    return {key: each[:8] for key, each in batch.items()} if isinstance(batch, dict) else batch[:1]


def by_prunus(task, example, sizes):
    kinds = ["hidden", "heads", "kv_heads", "blocks"]
    options = {"data": task.calibration, "keep_macs": [1, *sizes], "kinds": kinds, "bits": 8}
    dense, *points = prunus.trade_off(task.model, example, **options)
    for point in points:
        model = copy.deepcopy(task.model)
        point.apply(model)
        with tempfile.TemporaryDirectory() as folder:
            prunus.save(model, folder)
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
        yield Served(picking.OURS, point.macs / dense.macs, size, prunus.compile(model))


def on_runtime(tool, runtime, model, macs, task, example):
    data = [tensors_of(batch) for batch in task.calibration]
    loaded = runtime(Positional(model).eval(), tensors_of(example), data=data)
    size = loaded.path.stat().st_size
    if loaded.path.suffix == ".xml":
        size += loaded.path.with_suffix(".bin").stat().st_size
    return Served(tool, macs, size, lambda *given, **named: loaded(*given, *named.values()))


def runtimes():
    """Those in floating point serve where int8 loses too much."""
    yield "ONNX Runtime", OnnxRuntimeInt8
    yield "ONNX Runtime, no int8", OnnxRuntime
    has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16")
    for floats in ("f32", "bf16") if has_bfloat16 else ("f32",):
        hint = {"INFERENCE_PRECISION_HINT": floats}
        yield f"OpenVINO with NNCF, {floats}", partial(OpenVinoInt8, **hint)
        yield f"OpenVINO, no int8, {floats}", partial(OpenVino, **hint)


def by_rivals(task, example, sizes):
    for tool, runtime in runtimes():
        yield on_runtime(tool, runtime, task.model, 1, task, example)
    dense = prunus.analyze(task.model, example).macs
    for size in sizes:
        model, _ = quality_peer.best(task, example, 1 - size, int(size * dense))
        macs = prunus.analyze(model, example).macs / dense
        yield on_runtime("Torch-Pruning, ONNX Runtime", OnnxRuntimeInt8, model, macs, task, example)


def measure(task, sizes):
    """The dense model first, of whose time and bytes the others' are shares."""
    example = request(task)
    models = [Served("Dense, eager", 1, count_bytes(task.model), task.model)]
    models += [*by_rivals(task, example, sizes), *by_prunus(task, example, sizes)]
    calls = {index: partial(as_call(example), each.model) for index, each in enumerate(models)}
    with torch.no_grad():
        timings = compare(calls, rounds=15, clock=time.process_time)
    for each, timing in zip(models, timings.values(), strict=True):
        share, scores = each.bytes / models[0].bytes, picking.scores(task, each.model)
        yield picking.Row(each.tool, f"{each.macs:.2f}", timing.ratio, share, scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--keep-macs", nargs="*", type=float, default=[0.85, 0.65, 0.45])
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.tasks:
        task = tasks.load(name, options.data)
        picking.show(task, name, list(measure(task, options.keep_macs)), POINTS)


if __name__ == "__main__":
    main()
