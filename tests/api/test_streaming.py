"""A streamed run gives what a run in memory gives, and resumes wherever it was stopped."""

import copy
import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import types
from pathlib import Path

import model_folders as folders
import psutil
import pytest
import torch
from calibration_support import batches, mlp, same_state
from torch import nn

import prunus
from prunus.base.out_of_memory import note_if_out_of_memory, reporting_out_of_memory
from prunus.base.stream import paging
from prunus.base.stream.journal import remembered
from prunus.base.stream.state import current_stream
from prunus.calibration.statistics import Statistics

DATA = batches(64, 16, count=8)


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(paging, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(paging, "SMALLEST", 1024)


class Residual(nn.Module):
    def __init__(self, norm=False):
        super().__init__()
        self.layers = nn.ModuleList(mlp(16, 48, 16, seed=seed) for seed in range(4))
        for layer in self.layers if norm else ():
            layer.insert(1, nn.LayerNorm(48))
        self.eval()

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


VERBS = {
    "ratio": lambda m, **k: prunus.prune(m, DATA[0], ratio=0.5, **k),
    "inexact": lambda m, **k: prunus.prune(m, DATA[0], ratio=0.5, **k),
    "budget": lambda m, **k: prunus.prune(m, DATA[0], keep_macs=0.6, **k),
    "tuned": lambda m, **k: prunus.prune(
        m, DATA[0], ratio=0.5, only="layers.3", effort="high", **k
    ),
    "depth": lambda m, **k: prunus.drop_blocks(m, DATA[0], ratio=0.25, refit=True, **k),
    "sparsegpt": lambda m, **k: prunus.sparsify(m, pattern="2:4", **k),
    "wanda": lambda m, **k: prunus.sparsify(
        m, sparsity=0.5, importance="wanda", global_ranking=True, **k
    ),
    "quantize": lambda m, **k: prunus.quantize(m, DATA[0], bits=4, group_size=16, **k),
}


def assert_same(model, wanted):
    shapes = [[each.shape for each in one.parameters()] for one in (model, wanted)]
    assert shapes[0] == shapes[1]
    assert torch.equal(model(DATA[1]), wanted(DATA[1]))


def is_mapped(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(end, 16) for end in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < stop:
            return "prunus-scratch" in line
    return False


@pytest.mark.parametrize("verb", VERBS)
def test_a_run_that_is_stopped_late_resumes_without_its_statistics(verb, tmp_path, monkeypatch):
    model, wanted = Residual(verb == "inexact"), Residual(verb == "inexact")
    VERBS[verb](wanted, data=DATA)
    with pytest.raises(KeyboardInterrupt), prunus.streaming(tmp_path / "work"):
        VERBS[verb](first := copy.deepcopy(model), data=DATA)
        raise KeyboardInterrupt
    assert_same(first, wanted)
    monkeypatch.setattr(Statistics, "add", None)
    monkeypatch.setattr(torch.optim, "Adam", None)
    with prunus.streaming(tmp_path / "work"):
        VERBS[verb](model, data=DATA)
    assert_same(model, wanted)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_new_weights_lie_in_files_and_still_train(tmp_path):
    model = Residual()
    with prunus.streaming(tmp_path):
        VERBS["ratio"](model, data=DATA)
    assert all(is_mapped(layer[2].weight) for layer in model.layers[:2])  # not the newest
    before = model(DATA[0]).square().mean()
    before.backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert model(DATA[0]).square().mean() < before


@pytest.mark.parametrize("change", ["data", "weights", "options", "damage"])
def test_steps_of_another_run_are_not_taken(change, tmp_path):
    with pytest.raises(KeyboardInterrupt), prunus.streaming(tmp_path):
        VERBS["ratio"](Residual(), data=DATA)
        raise KeyboardInterrupt
    model, options = Residual(), {"ratio": 0.25 if change == "options" else 0.5}
    options["data"] = batches(64, 16, count=8, seed=5) if change == "data" else DATA
    if change == "weights":
        model.layers[2][2].weight.data.mul_(2)
    for index, file in enumerate(tmp_path.glob("*/*.step") if change == "damage" else ()):
        file.write_bytes(file.read_bytes()[:-8] + b"12345678" * (index % 2))
    wanted = copy.deepcopy(model)
    prunus.prune(wanted, DATA[0], **options)
    with prunus.streaming(tmp_path):
        prunus.prune(model, DATA[0], **options)
    assert_same(model, wanted)


def test_a_step_that_ran_out_of_memory_is_not_recorded(tmp_path):
    def spoilt():
        note_if_out_of_memory(torch.OutOfMemoryError("full"))
        return "spoilt"

    with (
        pytest.raises(torch.OutOfMemoryError),
        prunus.streaming(tmp_path),
        reporting_out_of_memory(),
    ):
        remembered("step", spoilt)
    with prunus.streaming(tmp_path):
        assert remembered("step", lambda: "sound") == "sound"


def test_a_full_disk_is_reported_and_changes_nothing(tmp_path, monkeypatch):
    model, written = Residual(), Path.write_bytes

    def write(path, data):
        if model.layers[0][0].out_features < 48:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return written(path, data)

    monkeypatch.setattr(Path, "write_bytes", write)
    with pytest.raises(prunus.PrunusError, match="No space left"), prunus.streaming(tmp_path):
        VERBS["ratio"](model, data=DATA)
    assert same_state(model, Residual())


@pytest.mark.parametrize(
    ("owner", "name", "advice"),
    [(shutil, "disk_usage", "another disk"), (psutil, "virtual_memory", "Lower max_memory")],
)
def test_a_run_without_room_is_refused_before_its_first_pass(
    owner, name, advice, tmp_path, monkeypatch
):
    monkeypatch.setattr(owner, name, lambda *_: types.SimpleNamespace(free=1000, available=1000))
    stages = set()
    with pytest.raises(prunus.PrunusError, match=advice), prunus.streaming(tmp_path):
        VERBS["ratio"](Residual(), data=DATA, progress=lambda stage, *_: stages.add(stage))
    assert stages == {"Analysing"}


def test_what_cannot_stream_says_so(tmp_path):
    (tmp_path / "mine.txt").write_text("stays")
    with prunus.streaming(tmp_path):
        with pytest.raises(prunus.PrunusError, match="under way"), prunus.streaming(tmp_path):
            pass
        with pytest.raises(prunus.PrunusError, match="cannot be timed"):
            prunus.prune(Residual(), DATA[0], speedup=1.2)
        with pytest.raises(prunus.PrunusError, match="does not train"):
            prunus.distill(Residual(), DATA[0], teacher=Residual(), data=DATA, steps=1)
    assert current_stream() is None
    assert [file.name for file in tmp_path.iterdir()] == ["mine.txt"]
    with pytest.raises(prunus.PrunusError, match="Choose another"):
        prunus.streaming(tmp_path / "mine.txt").__enter__()


@pytest.mark.parametrize("has_run", [False, True])
def test_a_model_that_is_offloaded_to_disk(has_run, tmp_path):
    wanted = folders.transformer("LlamaForCausalLM")
    wanted.save_pretrained(tmp_path / "dense")
    model = type(wanted).from_pretrained(
        tmp_path / "dense",
        device_map={"model": "disk", "lm_head": "disk"},
        offload_folder=tmp_path / "offloaded",
    )
    data = list(torch.randint(3, folders.VOCAB, (4, 2, 9)))
    if has_run:
        model(data[0])
    with pytest.raises(prunus.PrunusError, match="rejects"):
        prunus.prune(model, data[0].float(), ratio=0.5)
    assert model.model.norm.weight.is_meta
    for each in wanted, model:
        prunus.prune(each, data[0], ratio=0.5, data=data)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model.state_dict(), wanted.state_dict())
    torch.testing.assert_close(model(data[0]).logits, wanted(data[0]).logits)


# Forks, so that the libraries are imported once for all the runs.
KILLED = """
import os, signal, sys
import transformers
from prunus.base.stream import journal, paging
from prunus.cli import main

transformers.LlamaForCausalLM
paging.RESIDENT_BYTES, paging.SMALLEST = 0, 4096
points, *command = sys.argv[1:]

def run(arguments, point=-1):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    left, flush = [point], os.fsync
    def fsync(file):
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), signal.SIGKILL)
        flush(file)
    os.fsync = fsync
    main(arguments)

ends = [run([*command, "--out", "whole"])]
for point in [*map(int, points.split()), -1]:
    ends.append(run([*command, "--out", "streamed", "--stream"], point))
print(*ends)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="kills forked runs")
def test_the_command_is_killed_at_random_points_and_ends_with_the_same_files(tmp_path):
    def files(name):
        return {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}

    folders.transformer_folder(tmp_path / "dense", "LlamaForCausalLM", num_hidden_layers=3)
    generator, source = random.Random(0), files("dense")
    (tmp_path / "text.txt").write_text(" ".join(generator.choices(folders.WORDS.split(), k=2000)))
    # Each run gets some steps further. There are nine, so the last is killed as it saves.
    first, second = sorted(generator.sample(range(1, 9), 2))
    points = f"{first + 1} {second - first + 1} {9 - second + 2}"
    command = "prune dense --ratio 0.25 --kinds hidden --uniform --data text.txt --length 32"
    done = subprocess.run(
        [sys.executable, "-c", KILLED, points, *command.split(), "--samples", "16"],
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    killed = str(-signal.SIGKILL)
    assert done.stdout.splitlines()[-1].split() == ["0", killed, killed, killed, "0"], done.stderr
    assert "finished steps" in done.stderr
    assert files("streamed") == files("whole")
    assert files("dense") == source
    assert {each.name for each in tmp_path.iterdir()} == {"dense", "text.txt", "whole", "streamed"}
