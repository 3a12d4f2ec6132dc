"""How the compiler gives up on a call."""

from collections.abc import Hashable


class Uncapturable(Exception):
    """This call has to run eagerly. The message completes "runs eagerly, because"."""

    def __init__(self, reason: str, signature: Hashable = None) -> None:
        """``signature`` is given where other calls like it would fail too."""
        super().__init__(reason)
        self.signature = signature


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
