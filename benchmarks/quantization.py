"""The score and the saved bytes of a quantised model, beside other ways to round it.

    python benchmarks/quantization.py DATA TASK BITS...

At 4 bits, the others keep the same weights in 8 bits as prunus does, so all are of one size.
"""

from __future__ import annotations

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tasks
import torch
from torch import Tensor, nn

import prunus
from prunus.base.quantized import Scheme, quantized_parts
from prunus.base.rounding import round_weight
from prunus.base.state import count_bytes, count_parameters


def nearest(weight: Tensor, scheme: Scheme) -> Tensor:
    return round_weight(weight, scheme).dequantize()


def q4_0(weight: Tensor, scheme: Scheme) -> Tensor:
    """By llama.cpp's own Python package."""
    import gguf

    kind = gguf.GGMLQuantizationType["Q4_0" if scheme.bits == 4 else "Q8_0"]
    matrix = gguf.dequantize(gguf.quantize(scheme.matrix(weight).numpy(), kind), kind)
    return scheme.unfolded(torch.from_numpy(matrix), weight.shape)


def rounded_like(
    dense: nn.Module, ours: nn.Module, rounding: Callable[[Tensor, Scheme], Tensor]
) -> nn.Module:
    model = copy.deepcopy(dense)
    for name, weight in model.named_parameters():
        if parts := quantized_parts(ours.get_parameter(name)):
            weight.data = rounding(weight.data, parts.scheme)
    return model


def measure(task: tasks.Task, bits: int) -> None:
    model, batch = copy.deepcopy(task.model), task.example
    example = {key: x[:1] for key, x in batch.items()} if isinstance(batch, dict) else batch[:1]
    start = time.process_time()
    report = prunus.quantize(model, example, bits=bits, data=task.calibration)
    seconds = time.process_time() - start
    with tempfile.TemporaryDirectory() as folder:
        prunus.save(model, folder)
        saved = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        model = prunus.load(folder)
    print(
        f"{bits} bits: {task.score(model):.2f} in {saved / count_bytes(task.model):.1%} of the "
        f"bytes, {8 * count_bytes(model) / count_parameters(model):.2f} bits a weight, "
        f"{seconds:.0f} CPU seconds"
    )
    for weight in report.to_dict()["quantized"]:
        if weight["reason"]:
            print("  {name}: {bits} bits, since {reason}".format(**weight))
    for rounding in (nearest, q4_0) if bits == 4 else ():
        print(f"{rounding.__name__}: {task.score(rounded_like(task.model, model, rounding)):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="The folder that tasks.py describes.")
    parser.add_argument("task", choices=tasks.TASKS)
    parser.add_argument("bits", type=int, nargs="+", choices=(8, 4))
    parser.add_argument("--batches", type=int, help="Calibrate on only the first so many.")
    arguments = parser.parse_args()
    task = tasks.load(arguments.task, arguments.data)
    task.calibration = task.calibration[: arguments.batches]
    print(f"dense {task.metric}: {task.score(task.model):.2f}")
    for bits in arguments.bits:
        measure(task, bits)


if __name__ == "__main__":
    main()
