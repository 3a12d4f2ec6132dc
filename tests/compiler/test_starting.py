"""Programs from the disk, warming up, and compiling in the background."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from compiler_support import Function, Net, assert_close, assert_follows, images, llama, strictly
from torch import nn

import prunus
from prunus.compiler import progress
from prunus.compiler.runtime import building, cache

GAIN = 2.0


@pytest.fixture
def traces(monkeypatch):
    """Has an item for each trace."""
    found, capture = [], building.capture
    monkeypatch.setattr(building, "capture", lambda *a: found.append(a) or capture(*a))
    return found


def test_another_model_of_the_same_code_loads_the_programs_for_its_own_weights(traces):
    for model in Net(), Net():
        fast = prunus.compile(model)
        for batch in 2, 3, 4:
            assert_follows(fast, model, images(batch))
        model.load_state_dict(Net().state_dict())
        assert_follows(fast, model, images(5))
        assert len(traces) == 2 and fast.compilations <= 2
    assert_follows(prunus.compile(model), model, images(7))
    assert len(traces) == 2


def test_generation_loads_its_programs(traces):
    for model in llama(layers=1), llama(layers=1):
        ids = torch.randint(3, 40, (1, 4))
        with strictly():
            got = prunus.compile(model).generate(ids, min_new_tokens=5, max_new_tokens=5)
        assert torch.equal(got, model.generate(ids, min_new_tokens=5, max_new_tokens=5))
        assert len(traces) == 2


def test_inductor_s_code_is_loaded_too_even_if_torch_had_cached_it(traces, inductor):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Tanh()).eval()
    prunus.compile(model, dynamic=True, cache=False)(torch.randint(5, (3,)))
    for size in 3, 5:
        fast = prunus.compile(model, dynamic=True)
        assert_follows(fast, model, torch.randint(5, (size,)))
    assert len(traces) == 2
    assert fast._engine._programs[0].blueprint.generated or sys.platform != "linux"


def test_a_second_process_neither_traces_nor_unpickles(tmp_path):
    script = """
import pathlib, sys, torch, prunus
from prunus.compiler.runtime import cache
cache.folder = lambda: pathlib.Path(sys.argv[1])
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh()).eval()
unpickled = []
sys.addaudithook(lambda event, _: event.startswith("pickle.") and unpickled.append(event))
torch.testing.assert_close(prunus.compile(model)(torch.ones(2, 3)), model(torch.ones(2, 3)))
print(any(name in sys.modules for name in ("torch._dynamo", "torch._inductor")), bool(unpickled))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script, tmp_path]
    first, second = (subprocess.check_output(command, env=environment).split() for _ in range(2))
    assert first[0] == b"True" and second == [b"False", b"False"]


def scaled(x):
    return x * GAIN


def test_other_code_settings_and_options_have_other_keys(traces, monkeypatch):
    class Scaled(nn.Module):
        shift = 0.0

        def forward(self, x):
            return scaled(x) + self.shift + enclosed + getattr(self, "own", 0)

    enclosed, model, x = 0.0, Scaled().eval(), torch.ones(2)

    def check(count, **options):
        # The changes are too small for the comparison with eager to notice.
        assert torch.equal(prunus.compile(model, **options)(x), model(x)) and len(traces) == count

    check(1)
    check(1)
    monkeypatch.setitem(globals(), "GAIN", 2.00001)
    check(2)
    Scaled.shift = 1e-5
    check(3)
    enclosed = 1e-5
    check(4)
    model.own = 1e-5
    check(5)
    Scaled.forward = lambda self, x: x * 2.00002
    check(6)
    check(7, dynamic=True)
    check(8, cache=False)


def test_a_hash_that_a_config_keeps_of_itself_is_no_part_of_the_key(traces):
    for number in 1, 2:
        model = Function(lambda m, x: -x, config={"_original_object_hash": number})
        assert_follows(prunus.compile(model), model, torch.ones(2))
    assert len(traces) == 1


def test_a_program_that_is_stale_in_a_way_that_no_key_shows_is_rebuilt(traces, monkeypatch):
    model, x = Function(lambda m, x: x * float(os.environ["GAIN"])), torch.ones(2)
    for gain, count in (2, 1), (3, 2), (3, 2):
        monkeypatch.setenv("GAIN", str(gain))
        fast = prunus.compile(model)
        assert fast(x).tolist() == [gain, gain] and (len(traces), fast.compilations) == (count, 1)


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b.replace(b"tanh", b"sinh"), lambda b: b"\xff"]
)
def test_a_damaged_entry_is_rebuilt(damage, traces, programs):
    model, x = nn.Tanh().eval(), torch.randn(3)
    prunus.compile(model)(x)
    (entry,) = programs.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert_follows(prunus.compile(model), model, x)
    assert len(traces) == 2


def test_a_program_that_reads_a_tensor_outside_the_model_is_not_stored(programs):
    table = torch.ones(2)
    prunus.compile(Function(lambda m, x: x * table))(table)
    assert not programs.exists()


def test_the_oldest_entries_go(programs, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 2)
    prunus.compile(nn.ReLU().eval(), dynamic=False).warm_up(*map(torch.ones, (2, 3, 4)))
    assert len(list(programs.iterdir())) == 2


def test_warming_up_leaves_nothing_to_compile():
    model = Net()
    fast = prunus.compile(model, background=True).warm_up(images(2), lambda m: m(images(3)))
    assert fast.compilations == 2
    assert_follows(fast, model, images(9))
    assert fast.warm_up().compilations == 2
    with pytest.raises(prunus.PrunusError, match="An example cannot be a str"):
        fast.warm_up("text")


def held_up():
    """A model whose trace waits half-way, inside torch's exporter, until it is released."""
    tracing, released = threading.Event(), threading.Event()

    def forward(m, x):
        if threading.current_thread() is not threading.main_thread():
            tracing.set()
            released.wait()
        return m.net(x) * m.sign

    return Function(forward, net=Net(), sign=1), tracing, released


@pytest.mark.parametrize("sign", [1, -1])
def test_calls_run_eagerly_while_another_thread_compiles_and_may_change_the_model(sign):
    (model, tracing, released), x = held_up(), images()
    fast = prunus.compile(model, background=True)
    try:
        assert_follows(fast, model, x)
        assert tracing.wait(600)
        model.net.load_state_dict(Net().state_dict())
        model.sign = sign
        assert_follows(fast, model, x)
        assert fast.compilations == 0
    finally:
        released.set()
    assert fast.warm_up().compilations == (sign == 1)
    assert_follows(fast, model, x)
    assert fast.warm_up().compilations == 1
    assert_follows(fast, model, x)


def test_a_refusal_in_the_background_is_told_at_the_next_call():
    model, x = Function(lambda m, x: x if x.sum() else -x), torch.ones(2)
    fast = prunus.compile(model, background=True)
    fast(x)
    fast.warm_up()
    with pytest.warns(UserWarning, match="depends on tensor values"):
        assert_close(fast(x), x)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "__stderr__", sys.stderr)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with progress.on_terminal("[b]Net") as report:
        report("tracing")
    assert ("compiling [b]Net: tracing" in capsys.readouterr().err) == is_terminal
