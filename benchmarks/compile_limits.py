"""What one core of this machine can do at most."""

import ctypes
import subprocess
import tempfile
import time
from pathlib import Path

import torch

# Twelve independent chains keep all multipliers busy. Each function returns its multiply-adds.
SOURCE = """
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
typedef int Register __attribute__((vector_size(LANES * 4)));
#define REPEAT(name, instructions, depth)                                \\
  long name() {                                                          \\
    Register sum[12] = {}, x = {}, spare;                                \\
    for (long step = 0; step < 10000000; ++step)                         \\
      _Pragma("GCC unroll 12") for (int i = 0; i < 12; ++i)              \\
        asm volatile(instructions : "+x"(sum[i]), "=&x"(spare) : "x"(x)); \\
    return 10000000L * 12 * LANES * depth;                               \\
  }
REPEAT(float32, "vfmadd231ps %2, %2, %0", 1)
#if defined(__AVX512VNNI__)
REPEAT(int8, "vpdpbusd %2, %2, %0", 4)
#elif defined(__AVXVNNI__)
REPEAT(int8, "%{vex%} vpdpbusd %2, %2, %0", 4)
#else
REPEAT(int8, "vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0", 4)
#endif
"""


def fastest(call, rounds=7):
    times = []
    for _ in range(rounds):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def limits():
    """Billions a second: of multiply-adds in vector registers, and of bytes from memory."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "peak.so")
        command = ["gcc", "-O2", "-march=native", "-shared", "-fPIC", "-xc", "-", "-o", path]
        subprocess.run(command, input=SOURCE, text=True, check=True)
        library = ctypes.CDLL(path)
    found = {}
    for name in "float32", "int8":
        kernel = ctypes.CFUNCTYPE(ctypes.c_long)((name, library))
        found[name] = round(kernel() / 1e9 / fastest(kernel), 1)
    large = torch.ones(1 << 27)
    return found | {"memory": round(large.nbytes / 1e9 / fastest(large.sum), 1)}
