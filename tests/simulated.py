"""Importing this gives the process the devices ``sim:0`` and ``sim:1``, for good."""

import ctypes
import gc
import os
import subprocess
import tempfile
import types
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch.utils import cpp_extension

with tempfile.TemporaryDirectory() as folder:
    built, (libraries,) = Path(folder, "simulated.so"), cpp_extension.library_paths()
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-shared", "-fPIC", "-o", built]
    command += [Path(__file__).with_suffix(".cpp"), f"-L{libraries}", "-lc10", "-ltorch_cpu"]
    subprocess.run([*command, *(f"-I{each}" for each in cpp_extension.include_paths())], check=True)
    backend = ctypes.CDLL(str(built))

held, peak, capacity, lacks_float64 = (
    ctypes.c_int64.in_dll(backend, name) for name in ("held", "peak", "capacity", "lacks_float64")
)
torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module(
    "sim",
    types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=lambda: 0,
        device=lambda _: nullcontext(),
        manual_seed_all=lambda _: None,
        get_rng_state=lambda *_: None,
        set_rng_state=lambda *_: None,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        _is_in_bad_fork=lambda: False,
    ),
)
torch.accelerator.memory.empty_cache = torch.accelerator.empty_cache = lambda: None  # it has none


@torch.library.impl("aten::convolution_overrideable", "PrivateUse1")
def convolution(x, weight, bias, *settings):
    assert x.device == weight.device
    bias = None if bias is None else bias.cpu()
    return torch.convolution(x.cpu(), weight.cpu(), bias, *settings).to(x.device)


@torch.library.impl("aten::convolution_backward_overrideable", "PrivateUse1")
def convolution_backward(gradient, x, weight, *settings):
    given = gradient.cpu(), x.cpu(), weight.cpu(), gradient.shape[1:2]
    found = torch.ops.aten.convolution_backward(*given, *settings[:-1], [True] * 3)
    return tuple(each.to(x.device) for each in found)


def bytes_held():
    gc.collect()
    return held.value


@contextmanager
def setting(variable, value):
    variable.value = value
    try:
        yield
    finally:
        variable.value = 0
