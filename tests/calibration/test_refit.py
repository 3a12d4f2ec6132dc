"""prune(data=...): what is chosen, what is refitted, and what is refused."""

import copy
import itertools
import re
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from calibration_support import batches, duplicate, error, mlp, pruned, same_state, sliced
from corpus import CASES
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prunus
from prunus.calibration.statistics import Statistics


class Bare(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.up, self.product = nn.Linear(6, 16), product
        self.weight, self.bias = nn.Parameter(torch.randn(16, 5)), nn.Parameter(torch.randn(5))

    def forward(self, x):
        return self.product(self.up(x).relu(), self.weight, self.bias)


PRODUCTS = {
    "addmm": lambda h, w, b: torch.addmm(b, h, w),
    "matmul": lambda h, w, b: h @ w + b,
    "weight on the left": lambda h, w, b: (w.T @ h.T).T,
    "linear of a view": lambda h, w, b: F.linear(h, w.t(), bias=b),
    "einsum": lambda h, w, b: torch.einsum("io,bi->ob", w, h),
    "cast": lambda h, w, b: h.double() @ w.double(),
}


@pytest.mark.parametrize("product", PRODUCTS)
def test_duplicates_go_for_free_whatever_the_operator(product):
    torch.manual_seed(0)
    dense = Bare(PRODUCTS[product])
    duplicate(dense.up)
    data = batches(64, 6)
    model, report = pruned(dense, data, ratio=0.5)
    assert sorted(unit % 8 for unit in report.plan.keep["up"]) == list(range(8))
    assert error(model, dense, data[0]) < 0.03 < error(sliced(dense, report), dense, data[0])
    assert not report.notes


@pytest.mark.parametrize(
    "consumer",
    [
        lambda: nn.Conv2d(8, 4, 3, stride=2, padding=1),
        lambda: nn.Conv2d(8, 4, (3, 1), padding="same", dilation=2, bias=False),
        lambda: nn.Conv2d(8, 4, 3, padding=1, padding_mode="reflect"),
        lambda: nn.ConvTranspose2d(8, 4, 3, stride=2),
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(8 * 36, 4)),
    ],
)
def test_convolutions_are_refitted(consumer):
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Conv2d(6, 8, 3, padding=1), nn.ReLU(), consumer())
    duplicate(dense[0])
    data = batches(64, 6, 6, 6, count=8)
    model, _ = pruned(dense, data, ratio=0.5)
    assert error(model, dense, batches(8, 6, 6, 6, seed=5)[0]) < 0.04


@pytest.mark.parametrize("follows", ["bias", "batch norm"])
def test_a_constant_unit_moves_into_the_intercept(follows):
    dense = mlp(4, 4, 3)
    if follows == "batch norm":
        dense[2].bias = None
        dense.append(nn.BatchNorm1d(3).eval())
    with torch.no_grad():
        dense[0].weight[1], dense[0].bias[1] = 0, 50
    data = batches(32, 4)
    model, report = pruned(dense, data, ratio=0.25)
    assert report.plan.keep == {"0": [0, 2, 3]}
    assert error(model, dense, data[0]) < 1e-5
    assert model.state_dict().keys() == dense.state_dict().keys()


def test_later_layers_see_what_the_pruned_ones_produce():
    dense, data = mlp(8, 16, 16, 4), batches(64, 8)
    together, _ = pruned(dense, data, ratio=0.5)
    in_turn, _ = pruned(pruned(dense, data, ratio=0.5, only="0")[0], data, ratio=0.5, only="2")
    assert error(together, in_turn, data[0]) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_dead_units_and_fewer_samples_than_units(dtype):
    dense = mlp(6, 64, 3).to(dtype)
    with torch.no_grad():
        dense[0].bias[:20], dense[0].bias[20:] = -100, 1
    data = [batch.to(dtype) for batch in batches(4, 6, count=2)]
    model, report = pruned(dense, data, ratio=0.5)
    assert min(report.plan.keep["0"]) >= 20 and model[2].weight.dtype == dtype
    assert error(model, dense, data[0]) < 0.03


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(6, 16, 3)

    def forward(self, x, attention_mask):
        return self.net(x)


@pytest.mark.parametrize("form", [lambda x, m: (x, m), lambda x, m: {"x": x, "attention_mask": m}])
def test_padding_stays_out_of_the_statistics(form):
    mask = (torch.arange(12) < torch.tensor([[12], [5], [8]])).long()
    clean = batches(3, 12, 6)
    noisy = [torch.where(mask[..., None] == 1, x, 99.0) for x in clean]
    models = [pruned(Padded(), [form(x, mask) for x in xs], ratio=0.5)[0] for xs in (clean, noisy)]
    assert same_state(*models)


def test_a_loader_with_labels_and_an_endless_stream():
    dense, data = mlp(6, 16, 3), batches(8, 6)
    want, _ = pruned(dense, data, ratio=0.5)
    model = copy.deepcopy(dense)
    loader = DataLoader(TensorDataset(torch.cat(data), torch.zeros(32)), 8)
    prunus.prune(model, data[0], ratio=0.5, data=loader)
    assert same_state(model, want)
    prunus.prune(dense, data[0], ratio=0.5, data=itertools.cycle(data))
    assert same_state(dense, pruned(mlp(6, 16, 3), data * 128, ratio=0.5)[0])


class Stateful(nn.Module):
    """Keeps a skip connection on itself, which paused batches must not share."""

    def __init__(self, on_self):
        super().__init__()
        self.first, self.second, self.on_self = mlp(6, 16, 6), mlp(6, 16, 3), on_self
        self.stack = []

    def forward(self, x):
        stack = self.stack if self.on_self else []
        stack.append(x)
        return self.second(self.first(x) + stack.pop())


def test_state_that_forward_stores_on_modules_belongs_to_each_batch():
    models = [pruned(Stateful(on), batches(32, 6), ratio=0.5)[0] for on in (True, False)]
    assert same_state(*models) and models[0].stack == []


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty"),
        ([torch.empty(0, 6)], "empty"),
        (torch.ones(4, 6), r"data=\[batch\]"),
        ([torch.ones(4, 6), torch.full((4, 6), torch.nan)], "NaN"),
        ([torch.eye(4, 6), torch.eye(4, 7)], "rejects batch 1"),
        (["text"], "does not say how its data is prepared"),
    ],
)
@pytest.mark.parametrize("goal", [{"ratio": 0.5}, {"keep_macs": 0.5}])
def test_bad_data_changes_nothing(data, message, goal):
    model, threads = mlp(6, 16, 16, 3).train(), threading.active_count()
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.prune(model, torch.ones(4, 6), data=data, **goal)
    assert same_state(model, mlp(6, 16, 16, 3)) and model.training
    assert threading.active_count() == threads


@pytest.mark.parametrize("stage", ["Calibrating", "Refitting the cut model"])
def test_an_interrupt_changes_nothing(stage):
    dense = mlp(6, 16, 16, 3)
    dense.insert(1, nn.LayerNorm(16))
    model, threads = copy.deepcopy(dense), threading.active_count()

    def progress(name, done, total):
        if (name, done) == (stage, 1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prunus.prune(model, torch.ones(4, 6), ratio=0.5, data=batches(8, 6), progress=progress)
    assert same_state(model, dense) and repr(model) == repr(dense)
    assert threading.active_count() == threads
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


@pytest.mark.parametrize("goal", [{"ratio": 0.5}, {"keep_params": 0.5}])
def test_passes_and_statistics_do_not_grow_with_depth(goal, monkeypatch):
    alive, init = weakref.WeakSet(), Statistics.__init__

    def measure(depth):
        calls, held, model = [], [], mlp(6, *[16] * depth, 3)

        def counting(self, *args, **kwargs):
            init(self, *args, **kwargs)
            alive.add(self)
            held.append(len(alive))

        monkeypatch.setattr(Statistics, "__init__", counting)
        model.register_forward_pre_hook(lambda *_: calls.append(1))
        prunus.prune(model, torch.ones(2, 6), data=batches(8, 6), **goal)
        return len(calls), max(held)

    assert measure(3) == measure(12)


def test_the_memory_cap_thins_the_batches():
    dense, data = mlp(6, 64, 3), batches(256, 6, count=10)
    _, report = pruned(dense, data, ratio=0.5, max_memory=64 * 64 * 20 + 4 * 256 * 64 * 4 + 20_000)
    # Each paused batch holds at least its hidden activations, and at most twice that.
    assert re.match("There was room for [234] of the 9 batches", report.notes[0])


@pytest.mark.parametrize(
    ("name", "reason"),
    [("weight_norm", "computed from other tensors"), ("tied_weights", "also used elsewhere")],
)
def test_consumers_that_cannot_be_refitted_are_sliced_and_named(name, reason):
    case = CASES[f"pattern/{name}"]()
    data = [prunus.Inputs(*case.args, **case.kwargs)]
    model, report = pruned(case.model, data, ratio=0.25, kinds=["hidden", "residual"])
    (note,) = [note for note in report.notes if reason in note]
    layer, plain = note.rpartition(": ")[2].rstrip("."), sliced(case.model, report)
    assert torch.equal(model.get_submodule(layer).weight, plain.get_submodule(layer).weight)


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 16), nn.Linear(16, 5)
        self.a, self.b = nn.Linear(16, 2, bias=False), nn.Linear(2, 5, bias=False)

    def forward(self, x):
        h = self.up(x).relu()
        return self.down(h) + 4 * self.b(self.a(h))


def test_a_layer_and_its_adapter_are_both_refitted():
    torch.manual_seed(0)
    dense, data = Lora(), batches(64, 6)
    duplicate(dense.up)
    model, _ = pruned(dense, data, ratio=0.25)
    assert error(model, dense, data[0]) < 0.03


def test_the_refit_allows_for_a_norm_over_fewer_units():
    dense, data = mlp(6, 16, 3), batches(128, 6)
    dense[1] = nn.LayerNorm(16)
    with torch.no_grad():  # two units that tell nothing, and dominate the variance
        dense[0].weight[:2], dense[0].bias[:2] = 0, torch.tensor([30.0, -30])
        dense[2].weight[:, :2] = 0
    first = lambda group: torch.arange(16.0)  # noqa: E731
    model, report = pruned(dense, data, ratio=2 / 16, importance=first)
    assert error(model, dense, data[0]) < 0.1 * error(sliced(dense, report), dense, data[0])


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("transformers/llama", ["heads", "kv_heads"]),
        ("transformers/llama", ["residual"]),
        ("transformers/mixtral", ["hidden"]),
        ("pattern/multihead_attention", ["heads"]),
        ("transformers/t5", ["head_dim"]),
        ("pattern/grouped_conv", ["hidden"]),
        ("pattern/group_norm", ["hidden", "residual"]),
    ],
)
def test_the_refit_beats_plain_slices(name, kinds):
    case = CASES[name]()
    data = [prunus.Inputs(*case.args, **case.kwargs)]
    model, report = pruned(case.model, data, ratio=0.4, kinds=kinds)
    assert not [note for note in report.notes if "not refitted" in note]
    plain = sliced(case.model, report)
    share = 0.9 if "head_dim" in kinds else 0.8  # no refit restores the attention scores
    assert error(model, case.model, data[0]) < share * error(plain, case.model, data[0])


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_the_expert_that_contributes_least_goes(implementation):
    dense = CASES["transformers/mixtral"]().model
    dense.set_experts_implementation(implementation)
    with torch.no_grad():
        for layer in dense.model.layers:  # the largest weights, and no effect
            layer.mlp.experts.gate_up_proj[1] *= 1e-3
            layer.mlp.experts.down_proj[1] *= 30
    data = list(torch.randint(3, 60, (4, 4, 16), generator=torch.Generator().manual_seed(0)))
    _, report = pruned(dense, data, ratio=0.25, kinds="experts")
    assert list(report.plan.keep.values()) == [[0, 2, 3]] * len(dense.model.layers)


def test_without_data_the_report_warns():
    model = mlp(6, 16, 3)
    assert "fine-tune" in prunus.prune(model, torch.ones(1, 6), ratio=0.5).notes[-1]


def test_a_loader_is_read_only_as_far_as_memory_allows(monkeypatch):
    monkeypatch.setattr("prunus.calibration.data.MAX_LOADED_BYTES", 3 * 8 * 6 * 4)
    stream = iter(batches(8, 6, count=10))
    prunus.prune(mlp(6, 16, 3), torch.ones(1, 6), ratio=0.5, data=stream)
    assert len(list(stream)) == 6


@pytest.mark.parametrize("options", [{"ratio": 0.5, "data": batches(1, 6)}, {"speedup": 2}])
def test_the_meta_device_is_refused_by_name(options):
    with pytest.raises(prunus.PrunusError, match="on the meta device cannot"):
        prunus.prune(mlp(6, 16, 3).to("meta"), torch.ones(1, 6, device="meta"), **options)


def test_refit_takes_any_true_value():
    data = batches(32, 6, count=4)
    models = [pruned(mlp(6, 16, 3), data, ratio=0.5, refit=each)[0] for each in (True, 1)]
    assert torch.equal(models[0][2].weight, models[1][2].weight)


def test_rounding_does_not_go_past_max_ratio():
    model = mlp(6, 256, 3)
    prunus.prune(model, torch.ones(1, 6), ratio=0.5, max_ratio=0.1)
    assert model[0].out_features == 240
