"""The two places where another library must act otherwise for a moment, and offers no way to."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from prunus.base.extras import require

_ONE_AT_A_TIME = threading.RLock()


def autocast_on_meta() -> AbstractContextManager[None]:
    """Models switch autocast off for their input's device, and torch refuses even that for meta."""
    original = torch.autocast.__init__

    def start(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        if device_type == "meta":
            device_type, args, kwargs = "cpu", (), {"enabled": False}
        original(self, device_type, *args, **kwargs)

    return _replacing(torch.autocast, "__init__", start)


@contextmanager
def torchvision_without_download() -> Iterator[None]:
    """Only asking for weights gives a model its pretrained form, such as a detector's frozen norms.
    No argument gives that form and skips the download.
    """
    weights = require("torchvision.models").WeightsEnum
    with (
        _replacing(weights, "get_state_dict", lambda *_, **__: {}),
        _replacing(torch.nn.Module, "load_state_dict", lambda *_, **__: None),
    ):
        yield


@contextmanager
def _replacing(cls: type, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Other threads keep the original."""
    with _ONE_AT_A_TIME:
        original, thread = getattr(cls, name), threading.get_ident()

        def either(*args: Any, **kwargs: Any) -> Any:
            return (method if threading.get_ident() == thread else original)(*args, **kwargs)

        setattr(cls, name, either)
        try:
            yield
        finally:
            setattr(cls, name, original)
