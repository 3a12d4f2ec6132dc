"""How the compiler gives up on a call."""

from collections.abc import Hashable

import torch


class Uncapturable(Exception):
    """This call has to run eagerly. The message completes "runs eagerly, because"."""

    def __init__(self, reason: str, signature: Hashable = None) -> None:
        """``signature`` is given where other calls like it would fail too."""
        super().__init__(reason)
        self.signature = signature


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def lack_of_memory(error: BaseException | None) -> BaseException | None:
    """The failed allocation that led to this error, if one did."""
    while error is not None:
        # The allocators of MPS and of the CPU have no error type of their own.
        words = "MPS backend out of memory", "DefaultCPUAllocator:"
        is_untyped = type(error) is RuntimeError and any(each in str(error) for each in words)
        if is_untyped or isinstance(error, torch.OutOfMemoryError | MemoryError):
            return error
        error = error.__cause__
    return None
