"""How the compiler gives up on a call."""

from collections.abc import Hashable


class Uncapturable(Exception):
    """This call has to run eagerly. The message completes "runs eagerly, because"."""

    form: Hashable = None
    """Set where other calls of this form would fail too, and are not worth tracing."""
