"""Compiling where memory is short, or the system lacks something."""

import getpass
import os

import pytest
import torch
from compiler_support import Net, assert_close, assert_follows, derived_weights, images
from torch import nn

import prunus
from prunus.compiler import private
from prunus.compiler.capture import tracing
from prunus.compiler.kernels import tuning
from prunus.compiler.passes.prepare import WeightStore
from prunus.compiler.runtime import building, verifying


def exhaust(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(
    "step",
    [(tracing, "_export"), (tuning, "choose"), (private, "inductor"), (WeightStore, "_write")],
)
def test_a_lack_of_memory_is_raised_and_the_next_call_tries_again(step, monkeypatch):
    model, x = Net(), images()
    fast = prunus.compile(model)
    with monkeypatch.context() as patch:
        patch.setattr(*step, exhaust)
        if step[1] == "inductor":
            patch.setattr(building, "_can_build_cpp", lambda: True)
            patch.setattr(building.costs, "is_worth_fusing", lambda *_: True)
        with pytest.raises(torch.OutOfMemoryError, match="second copy of the weights"):
            fast(x)
    assert not derived_weights(fast)
    assert_follows(fast, model, x)


def test_a_lack_of_memory_while_a_stored_program_is_checked(monkeypatch):
    model, x = nn.Linear(3, 3).eval(), torch.randn(2, 3)
    prunus.compile(model)(x)
    fast = prunus.compile(model)
    with monkeypatch.context() as patch:
        patch.setattr(verifying, "eager_outcome", lambda *_: torch.empty(1 << 60))
        with pytest.raises(RuntimeError, match="ran out of memory"):
            fast(x)
    assert_follows(fast, model, x)


def test_a_lack_of_memory_in_the_background_is_named(monkeypatch):
    monkeypatch.setattr(WeightStore, "_write", exhaust)
    model, x = nn.Linear(3, 3).eval(), torch.randn(2, 3)
    fast = prunus.compile(model, background=True)
    fast(x)
    fast.warm_up()
    with pytest.warns(UserWarning, match="eagerly, because .* out of memory"):
        assert_close(fast(x), model(x))


def test_tracing_makes_no_copy_of_a_weight(monkeypatch):
    export, given = torch.export.export, []

    def spy(module, operands, **options):
        given.extend(operands[0])
        return export(module, operands, **options)

    monkeypatch.setattr(torch.export, "export", spy)
    prunus.compile(Net())(images())
    assert {weight.untyped_storage().device.type for weight in given} == {"meta"}


def test_a_system_without_load_averages_or_user_ids(monkeypatch):
    for name in "getloadavg", "getuid":
        monkeypatch.delattr(os, name, raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(getpass, "getuser", lambda: __import__("a_module_of_unix"))
        patch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
        assert private.cache_folder().name == "prunus"
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with tuning._undisturbed_threads():
            assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
