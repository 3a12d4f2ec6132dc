"""What differs on CUDA and on Windows, as far as this machine can stand in for them."""

import sys
import threading
import time
from pathlib import Path

import model_folders as folders
import pytest
import torch
from calibration_support import batches, mlp
from torch import nn

import prunus
from prunus.base.precision import full_precision
from prunus.base.timing import clock_on


class Recurrent(nn.Module):
    """Like cuDNN's, it has no backward pass in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 16), nn.Linear(16, 2)

    def forward(self, x):
        states = self.rnn(x)[0]
        if states.requires_grad and torch.backends.cudnn.enabled and not self.training:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return self.head(states)


def test_gradients_of_a_recurrent_layer_do_without_cudnn():
    model, data = Recurrent().eval(), batches(5, 3, 4)
    prunus.prune(model, data[0], ratio=0.5, data=data, importance="taylor")
    assert model.rnn.hidden_size == 8
    assert torch.backends.cudnn.enabled


def switches():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision


@pytest.mark.parametrize("switch", ["old", "new"])
def test_tf32_is_off_while_prunus_runs_the_model(switch):
    model, data, seen = mlp(4, 16, 2), batches(8, 4), set()
    model.register_forward_hook(lambda *_: seen.add(switches()))
    untouched = switches()
    with full_precision():  # puts the switches back for the other tests
        if switch == "old":
            torch.set_float32_matmul_precision("high")
        else:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        prunus.prune(model, data[0], keep_macs=0.6, data=data)
        assert switches()[0] == "tf32"
        assert switch == "new" or torch.get_float32_matmul_precision() == "high"
    assert seen == {("ieee", "ieee")}
    assert switches() == untouched
    assert torch.backends.cudnn.allow_tf32


def test_threads_count_against_max_memory():
    model, counts = mlp(4, 16, 2), []
    before = threading.active_count()
    model.register_forward_pre_hook(lambda *_: counts.append(threading.active_count() - before))
    data = batches(1, 4, count=100)
    report = prunus.prune(model, data[0], ratio=0.5, data=data, max_memory=1 << 20)
    assert max(counts) == 16
    assert "room for 16" in report.notes[0]


def test_a_coarse_processor_clock_is_not_used(monkeypatch):
    ticks = (count // 50 / 64 for count in range(10_000))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(time, "process_time", lambda: next(ticks))
    assert clock_on([torch.device("cpu")]) is not time.process_time
    monkeypatch.setattr(time, "process_time", lambda: next(ticks) * 1e-6)
    assert clock_on([torch.device("cpu")]) is time.process_time


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_file_is_mapped_while_its_folder_is_renamed(tmp_path, monkeypatch):
    rename, mapped = Path.rename, []

    def watched(path, target):
        mapped.append(str(path) in Path("/proc/self/maps").read_text())
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", watched)
    prunus.save(folders.transformer("LlamaForCausalLM"), tmp_path / "saved")
    assert mapped == [False]
