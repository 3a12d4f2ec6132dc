"""After an error at any moment, torch runs as it did before the call."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode, is_in_torch_dispatch_mode

import prunus


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_call", range(1, 8))
def test_no_dispatch_mode_stays_active(error, failing_call):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    x, calls = torch.randn(8, 4), itertools.count(1)

    def fail(*_):
        if next(calls) >= failing_call:
            raise error

    model[2].register_forward_hook(fail)
    with pytest.raises((prunus.PrunusError, error)):
        prunus.prune(model, x, ratio=0.5, data=[x, x, x])
    assert _get_current_dispatch_mode() is None and not is_in_torch_dispatch_mode()
    assert torch.is_grad_enabled()
