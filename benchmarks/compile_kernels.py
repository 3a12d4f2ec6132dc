"""Race the int8 kernels against oneDNN's, as shares of one core's measured peak.

    python benchmarks/compile_kernels.py

Convolutions take and give bytes, with a bias and a ReLU. Linear layers take and give float32,
except that oneDNN, which has no scale for each row, is given its input already rounded.
"""

import math
import time

import torch
from compile_limits import limits

from prunus.base.quantized import Scheme
from prunus.base.rounding import round_weight
from prunus.base.timing import compare
from prunus.compiler.kernels import native, tuning
from prunus.compiler.kernels.integer_backends import NativeQuantized, QuantizedOperands
from prunus.compiler.kernels.layers import FusedLayer, Geometry

# Rows, inputs, outputs.
LINEAR = [(16, 384, 1536), (128, 768, 768), (128, 768, 3072), (197, 3072, 768), (512, 4096, 4096)]
# The input's side, inputs, outputs, the window's side, stride.
CONVOLUTIONS = [(224, 3, 64, 7, 2), (56, 64, 64, 3, 1), (56, 64, 256, 1, 1), (56, 256, 64, 1, 1)]
CONVOLUTIONS += [(28, 128, 128, 3, 1), (14, 256, 1024, 1, 1), (7, 512, 512, 3, 1)]
CONVOLUTIONS += [(28, 40, 120, 1, 1)]
CPU = torch.float32, torch.device("cpu")
DYNAMIC = Scheme(8, (1,), None, "dynamic")
RELU = native.ACTIVATIONS.index("relu")
onednn = torch.ops.onednn


def operands(geometry):
    """A weight's integers, its scales, a bias, and prunus's packing of the first two."""
    # Bell-shaped, as trained weights are: on AVX2, the speed depends on their sizes.
    integers = round_weight(torch.randn(geometry.weight).flatten(1), DYNAMIC).integers()
    weight = integers.reshape(geometry.weight)
    scales, bias = torch.rand(2, len(weight)) / 1000
    parts = QuantizedOperands(weight.flatten(1), scales[:, None])
    layer = FusedLayer(geometry, None, torch.ones(len(weight)))
    return weight, scales, bias, NativeQuantized(Scheme(8, (1,)), parts).pack(tuning.run, layer)


def linear(rows, inputs, outputs):
    weight, scales, bias, packed = operands(Geometry((outputs, inputs), *CPU))
    x, no_lora = torch.randn(rows, inputs), (torch.empty(inputs, 0), torch.empty(0, outputs))
    rounded = torch.randint(256, x.shape, dtype=torch.uint8), 0.1, 128
    theirs = onednn.qlinear_prepack(weight, x.shape), scales, torch.zeros(outputs).long(), bias
    result = 1.0, 0, torch.float32, "none", [], ""
    return rows * weight.numel(), {
        "prunus": lambda: native.linear_quantized(
            x, packed, bias, None, *no_lora, 0, outputs, 8, True
        ),
        "oneDNN": lambda: onednn.qlinear_pointwise(*rounded, *theirs, *result),
    }


def convolution(side, inputs, outputs, size, stride):
    window = (stride, stride), (size // 2, size // 2), (1, 1)
    weight, scales, bias, packed = operands(Geometry((outputs, inputs, size, size), *CPU, *window))
    grid = torch.tensor([0.1, 0.0])
    pixels, by_image = native.round_images(torch.randn(1, side, side, inputs), grid)
    settings = [0, RELU, outputs, size, size, *sum(window, ())]
    ours = pixels, by_image, grid, packed, bias, None, grid, False, settings
    x = pixels.permute(0, 3, 1, 2)
    laid_out = onednn.qconv_prepack(weight, scales, 0.1, 128, *window, 1, x.shape)
    theirs = x, 0.1, 128, laid_out, scales, torch.zeros(outputs).long(), bias, *window, 1
    return math.ceil(side / stride) ** 2 * weight.numel(), {
        "prunus": lambda: native.convolve_quantized(*ours),
        "oneDNN": lambda: onednn.qconv_pointwise(*theirs, 0.1, 128, None, "relu", [], ""),
    }


def main():
    torch.set_num_threads(1)
    assert native.QUANTIZED.available()
    peak = limits()["int8"]
    print(f"The peak is {peak} billion multiply-adds a second.\n")
    print("| Layer | Shape | prunus | oneDNN |\n|---|---|---|---|")
    for make, shapes in (linear, LINEAR), (convolution, CONVOLUTIONS):
        for shape in shapes:
            macs, calls = make(*shape)
            timings = compare(calls, rounds=5, seconds=0.15, clock=time.process_time).values()
            shares = " | ".join(f"{macs / timing.median / 1e9 / peak:.0%}" for timing in timings)
            print(f"| {make.__name__} | {shape} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
