"""Fails if torch changes a private API that the compiler leans on."""

import runpy
from collections import OrderedDict

import pytest
import torch
from torch import nn

import prunus
from prunus.compiler import private


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.data.add_(1),
        lambda t: t[1:].zero_(),
        lambda t: torch._foreach_mul_([t], 2),
        lambda t: torch.neg(torch.ones(4), out=t),
        lambda t: t.numpy(),
    ],
)
def test_a_write_clears_the_mark_and_leaves_the_memory_in_place(write):
    tensor = torch.ones(4)
    address = tensor.data_ptr()
    private.mark(tensor)
    tensor.sum(), tensor @ tensor, tensor.clone()
    assert private.is_marked(tensor)
    write(tensor)
    assert not private.is_marked(tensor) and tensor.data_ptr() == address


def test_foreign_memory_cannot_be_marked():
    with pytest.raises(RuntimeError):
        private.mark(torch.from_numpy(torch.ones(4).numpy()))


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_a_dict_s_version_changes_with_every_assignment(kind):
    mapping, seen = kind(a=1), {-1}
    for change in mapping.copy, lambda: mapping.update(a=2), lambda: mapping.pop("a"):
        change()
        assert private.dict_version(mapping) == private.dict_version(mapping) > max(seen)
        seen.add(private.dict_version(mapping))


def test_assigning_an_attribute_changes_the_version_even_in_a_hot_loop():
    class Settings:
        pass

    for owner in Settings(), nn.Identity():
        state, versions = vars(owner), set()
        for number in range(500):
            owner.value = number
            versions.add(private.dict_version(state))
        assert len(versions) == 500


def test_a_torch_without_onednn_can_load_the_compiler(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert not runpy.run_path(private.__file__)["onednn_supports"](torch.bfloat16)


def test_global_hooks_are_seen():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert any(private.global_hooks())
    assert not any(private.global_hooks())


@pytest.mark.parametrize(
    "name", ["is_marked", "dict_version", "is_autocasting", "_lazy_clone", "_fake_mode"]
)
def test_with_a_private_function_gone_the_model_runs_eagerly_and_says_which(name, monkeypatch):
    monkeypatch.setattr(private, name, private._find("_C._moved"))
    model, x = nn.Linear(2, 2).eval(), torch.ones(2)
    fast = prunus.compile(model)
    with pytest.warns(UserWarning, match=r"eagerly, because torch .* lacks torch\._C\._moved"):
        assert torch.equal(fast(x), model(x))
    assert torch.equal(fast(x), model(x))
