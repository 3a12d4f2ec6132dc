"""``streaming``: work on a model that is larger than memory."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from prunus.base.stream.state import opened_stream
from prunus.libraries.opening import parse_device


@contextmanager
def streaming(folder: str | os.PathLike[str], device: str | torch.device = "cpu") -> Iterator[None]:
    """In this block, ``load``, ``prune``, ``drop_blocks``, ``quantize`` and ``save`` hold about one
    layer in memory, and give the results that they give without it.

    Args:
        folder: Where weights and activations wait, on a disk with room for a few times the model.
            If the block fails or is killed, the finished layers stay there, and running it again
            resumes. Otherwise what prunus put there is deleted.
        device: Where the matrix products run, such as "cuda". The model itself stays on the CPU.
    """
    with opened_stream(Path(folder), parse_device(str(device))):
        yield
