"""How the compiler gives up on a call."""

from collections.abc import Hashable


class Uncapturable(Exception):
    """This call has to run eagerly. The message completes "runs eagerly, because"."""

    form: Hashable = None
    """Set where other calls of this form would fail too, and are not worth tracing."""


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
