"""A compiled model is never stale, and compiles again only when it has to."""

import copy
import ctypes
import gc
import pickle
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from compiler_support import (
    Function,
    Net,
    assert_close,
    assert_follows,
    derived_weights,
    images,
    strictly,
)
from torch import nn

import prunus
from prunus.compiler.capture import watch
from prunus.compiler.passes.prepare import Derivation


def step(model, **settings):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, **settings)
    with torch.enable_grad():
        model(images()).sum().backward()
    optimizer.step()


def update_statistics(model):
    model.train()(images() + 3)
    model.eval()


def swap_data(model):
    model.mix.bias.data, model.norm.bias.data = model.norm.bias.data, model.mix.bias.data


EDITS = {
    "load": lambda m: m.load_state_dict(Net().state_dict()),
    "assign": lambda m: m.load_state_dict(Net().state_dict(), assign=True),
    "optimizer": step,
    "fused optimizer": lambda m: step(m, fused=True),
    "data in place": lambda m: m.conv.weight.data.mul_(2),
    "data replaced": lambda m: setattr(m.head.weight, "data", torch.randn(5, 16)),
    "data transposed": lambda m: setattr(m.mix.weight, "data", m.mix.weight.data.transpose(0, 1)),
    "data swapped": swap_data,
    "one element": lambda m: m.head.bias.data[1:2].fill_(3),
    "parameter": lambda m: setattr(m.head, "weight", nn.Parameter(torch.randn(5, 16))),
    "numpy": lambda m: m.head.weight.detach().numpy().fill(0.1),
    "statistics": update_statistics,
    "same kind of layer": lambda m: setattr(m, "head", nn.Linear(16, 5).eval()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_weight_edits_are_followed_by_two_views_without_compiling(edit):
    model, x = Net(), images()
    views = prunus.compile(model), prunus.compile(model, codegen=False)
    before = [assert_follows(fast, model, x) for fast in views]
    EDITS[edit](model)
    for fast, old in zip(views, before, strict=True):
        assert not torch.allclose(assert_follows(fast, model, x), old)
        assert fast.compilations == 1


def narrow(model):
    model.hidden.weight.data, model.hidden.bias.data = (
        model.hidden.weight[:9],
        model.hidden.bias[:9],
    )
    model.head.weight.data = model.head.weight[:, :9]


CHANGES = {
    "narrower": narrow,
    "other module": lambda m: setattr(m, "drop", nn.Softplus().eval()),
    "attribute": lambda m: setattr(m, "gain", 2.0),
    "inner attribute": lambda m: setattr(m.norm, "eps", 1.0),
    "other class": lambda m: setattr(m.drop, "__class__", nn.Tanh),
    "bias removed": lambda m: setattr(m.head, "bias", None),
    "parametrization": lambda m: nn.utils.parametrizations.orthogonal(m.head).eval(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_changes_compile_again(change):
    model, x = Net(), images()
    fast = prunus.compile(model, codegen=False)
    before = fast(x)
    CHANGES[change](model)
    assert not torch.allclose(assert_follows(fast, model, x), before)
    assert fast.compilations == 2


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.bfloat16, 5e-2)])
def test_another_dtype_compiles_again(dtype, tolerance):
    model, x = Net(), images()
    fast = prunus.compile(model, codegen=False)
    fast(x)
    assert_close(fast.to(dtype)(x.to(dtype)), model(x.to(dtype)), tolerance)
    assert fast.compilations == 2


@pytest.mark.parametrize("quick", [True, False])
@pytest.mark.parametrize(
    "edit",
    [
        lambda a, b: a.data.mul_(2),
        lambda a, b: setattr(a, "data", a.data.T),
        lambda a, b: setattr(a, "data", b.data),
        lambda a, b: torch.utils.swap_tensors(a, b),
    ],
)
def test_the_quick_and_the_plain_check_see_edits_that_stay_in_watched_memory(
    edit, quick, monkeypatch
):
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)).eval()
    fast, x = prunus.compile(model, codegen=False), torch.randn(2, 6)
    before = fast(x)
    if not quick:
        monkeypatch.setattr(fast._engine._follower._tensor_watch, "_fingerprint", None)
    edit(model[0].weight, model[2].weight)
    assert not torch.allclose(fast(x), before)
    torch.testing.assert_close(fast(x), model(x))


def test_a_pruned_model_compiles_and_so_does_one_that_is_pruned_again():
    model, x = Net(), images()
    fast = prunus.compile(model, codegen=False)
    for count, width in (1, 12), (2, 9):
        prunus.prune(model, x, ratio=0.25, round_to=1)
        assert_follows(fast, model, x)
        assert (fast.compilations, fast.hidden.out_features) == (count, width)


def test_weights_that_move_to_shared_memory_stay_there():
    model, x = Net(), images()
    fast = prunus.compile(model, codegen=False)
    fast(x)
    model.share_memory().head.bias.add_(1)
    with pytest.warns(UserWarning, match="shared memory"):
        assert_close(fast(x), model(x))
    assert all(weight.is_shared() for weight in model.parameters())


def test_settings_in_lists_and_objects_are_watched():
    class Settings:
        def __init__(self):
            self.factors = [2.0]

    model = Function(lambda m, x: x * m.settings.factors[-1], settings=Settings())
    fast, x = prunus.compile(model, codegen=False), torch.ones(2)
    assert fast(x).tolist() == [2, 2]
    model.settings.factors.append(3.0)
    assert fast(x).tolist() == [3, 3]
    model.settings.factors[1] = 4.0
    assert fast(x).tolist() == [4, 4]


def test_tensors_outside_the_state_dict_are_followed():
    model = Function(lambda m, x: x * m.tables["a"] + m.plain, tables={"a": torch.ones(2)})
    model.plain = torch.zeros(2)
    fast, x = prunus.compile(model, codegen=False), torch.ones(2)
    fast(x)
    model.tables["a"] = torch.tensor([2.0, 3.0])
    model.plain += 1
    assert fast(x).tolist() == [3, 4] and fast.compilations == 1


def test_an_object_with_slots_is_followed():
    @dataclass(slots=True)
    class Settings:
        gain: float
        shift: torch.Tensor

    settings, x = Settings(2.0, torch.zeros(())), torch.ones(())
    model = Function(lambda m, x: x * m.settings.gain + m.settings.shift, settings=settings)
    fast = prunus.compile(model, codegen=False)
    assert fast(x) == 2
    settings.shift = torch.ones(())
    assert fast(x) == 3 and fast.compilations == 1
    settings.gain = 5.0
    assert fast(x) == 6


def test_a_write_into_a_tensor_outside_the_model_is_followed():
    gain, mask, x = torch.ones(6), torch.ones(6, 6, dtype=torch.bool), images()
    attend = nn.functional.scaled_dot_product_attention
    model = Function(lambda m, x: attend(x, x, x, mask) * (gain + 1))
    fast = prunus.compile(model, codegen=False)
    for edit in lambda: None, lambda: gain.mul_(3), mask.tril_:
        edit()
        assert_follows(fast, model, x)
    assert fast.compilations == 1


def test_refresh_covers_a_write_into_a_numpy_attribute():
    def forward(m, x):
        return x * float(m.table[0]) + torch.from_numpy(m.table)

    model, x = Function(forward, table=np.ones(2, np.float32)), torch.ones(2)
    fast = prunus.compile(model, codegen=False)
    assert fast(x).tolist() == [2, 2]
    model.table *= 3
    fast.refresh()
    assert fast(x).tolist() == [6, 6]


def test_tied_weights_may_come_apart():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)).eval()
    model[1].weight = model[0].weight
    fast, ids = prunus.compile(model, codegen=False), torch.tensor([[1, 5]])
    fast(ids)
    model.load_state_dict({key: torch.randn(7, 4) for key in model.state_dict()}, assign=True)
    assert_follows(fast, model, ids)
    assert fast.compilations == 1


def test_weights_in_a_mapped_file_or_a_numpy_array_are_followed(tmp_path):
    model, x = Net(), images()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)
    model.head.bias.data = torch.from_numpy(np.ones(5, dtype=np.float32))
    fast = prunus.compile(model, codegen=False)
    fast(x)
    model.conv.weight.data.neg_()
    model.head.bias.data.neg_()
    assert_follows(fast, model, x)


def test_refresh_covers_a_write_through_an_older_alias():
    model, x = Net(), images()
    alias = model.head.bias.detach().numpy()
    fast = prunus.compile(model, codegen=False)
    before = fast(x)
    alias += 1
    assert torch.equal(fast(x), before)
    fast.refresh()
    assert not torch.allclose(assert_follows(fast, model, x), before)
    assert fast.compilations == 1


def test_only_what_an_edit_touches_is_prepared_again(monkeypatch):
    model, x = Net(), images()
    fast = prunus.compile(model)
    fast(x)
    redone, evaluate = [], Derivation.evaluate
    monkeypatch.setattr(
        Derivation, "evaluate", lambda self, *a: redone.append(self.weights) or evaluate(self, *a)
    )
    model(x), fast(x), fast(x)
    assert redone == []
    model.head.weight.data.mul_(2)
    fast(x)
    assert redone == [[".head:weight"]]


def test_all_shapes_share_one_copy_of_the_weights_and_old_copies_are_freed():
    model = Net()
    fast = prunus.compile(model, codegen=False)
    fast(images())
    first = [weakref.ref(value) for value in derived_weights(fast)]
    fast(images(3, 9))
    assert [id(ref()) for ref in first] == list(map(id, derived_weights(fast)))
    model.load_state_dict(Net().state_dict())
    fast(images())
    gc.collect()
    assert first and not any(ref() is not None for ref in first)


def test_a_copy_follows_its_own_weights():
    model, x = Net(), images()
    fast = prunus.compile(model, codegen=False)
    want = fast(x)
    twin = copy.deepcopy(fast)
    model.head.bias.add_(1)
    assert_close(twin(x), want)
    assert_follows(fast, model, x)


@pytest.mark.parametrize(
    ("wrap", "duplicate"),
    [
        (lambda layer: layer, lambda fast: pickle.loads(pickle.dumps(fast))),
        (nn.utils.parametrizations.weight_norm, copy.deepcopy),
    ],
)
def test_a_copy_made_during_training_is_compiled_too(wrap, duplicate):
    model = wrap(nn.Linear(3, 2)).eval()
    twin = duplicate(prunus.compile(model, codegen=False).train())
    assert_follows(twin.eval(), model, torch.randn(2, 3))
    assert twin.compilations == 1


def test_inference_mode_may_come_and_go():
    model, x = Net(), images()
    fast = prunus.compile(model)
    with torch.inference_mode():
        assert_follows(fast, model, x)
        model.load_state_dict(Net().state_dict(), assign=True)
        assert_follows(fast, model, x)
        model.head.bias.add_(1)
    assert_follows(fast, model, x)
    assert fast.compilations == 1


def test_a_setting_deep_in_objects_that_refer_to_each_other_is_followed():
    leaf = settings = SimpleNamespace(power=1)
    for _ in range(12):
        settings = SimpleNamespace(inner=[settings])
    leaf.root = settings

    def forward(m, x):
        found = m.settings
        while not hasattr(found, "power"):
            found = found.inner[0]
        return x**found.power

    fast = prunus.compile(Function(forward, settings=settings))
    for leaf.power in 1, 3:
        assert fast(torch.tensor(2.0)) == 2**leaf.power


def test_one_tensor_passed_twice_is_not_two():
    model, x = Function(lambda m, x, y: x * 2 if x is y else x - y), torch.randn(3)
    fast = prunus.compile(model)
    for other in x, x.clone(), x:
        assert_follows(fast, model, x, other)


def write_unmarked(tensor):
    """As some kernels of GPUs do, which take a pointer that is meant for reading."""
    new = tensor.detach() + 1
    ctypes.memmove(tensor.const_data_ptr(), new.data_ptr(), new.nbytes)


class UnmarkedOptimizer(torch.optim.Optimizer):
    def step(self):
        write_unmarked(self.param_groups[0]["params"][0])


@pytest.mark.parametrize("signal", ["version", "optimizer", "sample"])
def test_a_write_that_leaves_the_mark_is_seen_by_every_view(signal, monkeypatch):
    monkeypatch.setattr(watch, "needs_sampling", lambda _: signal == "sample")
    model, x = nn.Linear(30, 20).eval(), torch.ones(30)
    views = prunus.compile(model), prunus.compile(model)
    for _ in range(2):
        for fast in views:
            assert_follows(fast, model, x)
        if signal == "optimizer":
            UnmarkedOptimizer(model.parameters(), {}).step()
        else:
            write_unmarked(model.weight)
        if signal == "version":
            torch.autograd.graph.increment_version(model.weight)


def test_autocast_selects_a_program():
    model, x = Net(), images()
    fast = prunus.compile(model)
    for enabled in False, True, False, True:
        with torch.autocast("cpu", enabled=enabled), strictly():
            assert_close(fast(x), model(x), 5e-2 if enabled else 1e-4)
    assert fast.compilations == 2


class Fields(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@pytest.mark.parametrize("way", ["closure", "fields"])
def test_a_float_that_the_trace_reads_by_another_way_is_followed(way):
    settings = Fields(scale=1.0)
    reads = {"closure": lambda m, x: x * settings["scale"], "fields": lambda m, x: x * m.h.scale}
    model, x = Function(reads[way], h=settings), torch.ones(2)
    fast = prunus.compile(model)
    for scale in 2.0, 3.0, 4.0, 5.0:
        settings["scale"] = scale
        assert fast(x).tolist() == [scale, scale]


def test_a_write_into_a_global_over_a_numpy_array_is_followed():
    table = torch.from_numpy(np.ones(2, np.float32))
    fast = prunus.compile(Function(lambda m, x: x * (table + 1)))
    fast(torch.ones(2))
    table.mul_(2)
    assert fast(torch.ones(2)).tolist() == [3, 3]


def test_an_open_mask_that_is_made_of_a_global_number_stays():
    bias, x = torch.zeros(()), torch.randn(1, 1, 4, 8)
    attend = nn.functional.scaled_dot_product_attention
    model = Function(lambda m, x: attend(x, x, x, bias * torch.ones(4, 4).tril()))
    fast = prunus.compile(model)
    fast(x)
    bias.fill_(5)
    assert_follows(fast, model, x)
