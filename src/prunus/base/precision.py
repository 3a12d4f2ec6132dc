"""Compute fp32 in fp32. TF32 and its like would fail the proofs and blur the statistics."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    parts = backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn
    with ExitStack() as stack:
        for part in parts:
            stack.callback(_restore, part, part.fp32_precision)
        # torch has two sets of switches, and raises where they disagree. The older ones cannot
        # be read once a program has used the newer.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for part in parts:
            part.fp32_precision = "ieee"
        yield


def _restore(part: Any, precision: str) -> None:
    """A part that followed the general setting goes on following it."""
    part.fp32_precision = "none"
    if part.fp32_precision != precision:
        part.fp32_precision = precision
