"""The real measuring code, against a clock that only the model's own work advances."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import prunus
from prunus.cuts.width import latency, speed


def test_speedup_is_measured_by_running_both_models(monkeypatch):
    def clock_for(findings):
        return lambda: 1e-7 * counter.get_total_flops() + 1e-9 * next(ticks)

    def seconds(model):
        start = counter.get_total_flops()
        model(x)
        return 1e-7 * (counter.get_total_flops() - start)

    for module in speed, latency:
        monkeypatch.setattr(module, "clock_for", clock_for)
    layers = nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 8)
    model, x, ticks = nn.Sequential(*layers), torch.randn(4, 32), iter(range(1 << 30))
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        before = seconds(model)
        measured = prunus.prune(model, x, speedup=2).speedup
        after = seconds(model)
    assert before / after == pytest.approx(2, rel=0.05)
    assert (measured.seconds_before, measured.seconds_after) == pytest.approx((before, after), 1e-3)
    assert measured.factor == pytest.approx(before / after, rel=1e-3)
