import collections
import copy
import dataclasses
import random

import identities
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from corpus import CASES
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import prunus


class Between(nn.Module):
    """Two layers with any function of (module, features) between them."""

    def __init__(self, middle, width=8):
        super().__init__()
        self.first, self.second, self.middle = nn.Linear(4, 8), nn.Linear(width, 2), middle

    def forward(self, x):
        return self.second(self.middle(self, self.first(x)))


X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def describe(analysis):
    return [
        (g, [m.positions.tolist() for m in g.members]) for g in analysis.groups
    ], analysis.frozen


@pytest.mark.parametrize(
    "name",
    [
        "pattern/spectral_norm",
        "pattern/train_only_aux_head",
        "transformers/llama",
        "pattern/unused_layers",
    ],
)
def test_leaves_no_mark_and_repeats_itself(name):
    case = CASES[name]()
    model, example = case.model.train(), prunus.Inputs(*case.args, **case.kwargs)
    before = identities.state_of(model), torch.get_rng_state().tolist(), random.getstate()
    first = prunus.analyze(model, example)
    assert (identities.state_of(model), torch.get_rng_state().tolist(), random.getstate()) == before
    assert describe(first) == describe(prunus.analyze(model, example))


def test_undoes_what_the_model_does_to_itself_and_its_input():
    def middle(module, h):
        module.first.weight.data.mul_(2)
        module.second.bias.data = torch.ones(2)
        module.seen.append(h)
        module.calls += 1
        module.recent.append(torch.rand(1, generator=module.generator))
        module.state[0].add_(1)
        module.observed.resize_(8).fill_(3)
        module.first.requires_grad_(False)
        return h

    model, x = Between(middle), X.clone()
    model.seen, model.calls, model.state = [], 5, [torch.zeros(1)]
    model.recent, model.generator = collections.deque(), torch.Generator()
    model.observed, drawn = nn.Buffer(torch.ones(1)), model.generator.get_state()
    model.register_forward_pre_hook(lambda _, args: args[0].add_(1))
    before = identities.state_of(model)
    prunus.analyze(model, x)
    assert identities.state_of(model) == before
    assert (model.seen, list(model.recent), model.state[0].item()) == ([], [], 0)
    assert model.first.weight.requires_grad
    assert torch.equal(model.generator.get_state(), drawn)
    assert torch.equal(x, X)


@pytest.mark.parametrize("change", [torch.bfloat16, torch.float16, "meta", "frozen", "inference"])
def test_same_groups_in_any_precision_and_on_meta(change):
    case = CASES["timm/swin_tiny_patch4_window7_224"]()
    want = prunus.analyze(case.model, case.args)
    model, x = case.model.requires_grad_(change != "frozen"), case.args[0]
    if change not in ("frozen", "inference"):
        model, x = model.to(change), x.to(change)
    with torch.inference_mode(change == "inference"):
        got = prunus.analyze(model, x)
    assert (got.groups, got.macs) == (want.groups, want.macs)
    assert bool(got.notes) == (change == "meta")


@pytest.mark.parametrize("name", ["torchvision/resnext50", "transformers/llama_eager"])
def test_macs_match_torchs_counter(name):
    case = CASES[name]()
    with FlopCounterMode(display=False) as counter:
        case.model(*case.args, **case.kwargs)
    assert (
        prunus.analyze(case.model, case.args or case.kwargs).macs == counter.get_total_flops() / 2
    )


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda m, h: h.view(-1, 8), "literal"),
        (lambda m, h: h.view(-1, int(h.shape[1])), "literal"),
        (lambda m, h: h + h[:, : int(0.5 * h.shape[1])].sum(), "floats"),
        (lambda m, h: h + h[:, int(h.size(1) / 2) :].sum(), "floats"),
        (lambda m, h: h * torch.arange(h.shape[1]), "arange"),
        (lambda m, h: h * torch.tensor([1.0] * 8), "constant"),
        (lambda m, h: h.roll(1, 1), "roll"),
        (lambda m, h: h + h[:, 3:4].sum() + h[:, 5, None], "fixed index"),
        (lambda m, h: h + h.argmax(1, keepdim=True), "indices"),
        (lambda m, h: h + sum(h.tolist()[0]), "out of torch"),
        (lambda m, h: h + torch.linalg.qr(h)[0].sum(), "no rule for the operator linalg_qr"),
        (lambda m, h: h if h.shape[1] == 8 else -h, "literal"),
        (lambda m, h: h + h.shape[1] // 3, "rounds"),
    ],
)
def test_says_what_freezes_a_width_and_where(middle, reason):
    analysis = prunus.analyze(Between(middle), X)
    (frozen,) = [f for f in analysis.frozen if (f.tensor, f.dim) == ("first.weight", 0)]
    assert not analysis.groups
    assert reason in frozen.reason
    assert f"test_analyze.py:{middle.__code__.co_firstlineno}" in frozen.reason


@pytest.mark.parametrize(
    ("middle", "exact"),
    [
        (lambda m, h: h.sigmoid(), True),
        (lambda m, h: h.data.view(h.size(0), h.numel() // len(h)), True),
        (lambda m, h: h + torch.zeros(h.shape).sum(), False),
        (lambda m, h: h * h.relu().sum(1, keepdim=True), True),
        (lambda m, h: h * h.exp().sum(1, keepdim=True), False),
        (lambda m, h: h - h.mean(1, keepdim=True), False),
        (lambda m, h: h * h.shape[1] ** -0.5, False),
        (lambda m, h: h / h.size(-1), False),
        (lambda m, h: h / np.sqrt(h.size(-1)), False),
        (lambda m, h: F.normalize(h), False),
        (lambda m, h: h * h.max(1, keepdim=True).values, False),
    ],
)
def test_exactness(middle, exact):
    model = Between(middle)
    analysis = prunus.analyze(model, X)
    (group,) = analysis.groups
    assert group.exact or not exact
    if group.exact:
        assert identities.check_zeroing(model, analysis, prunus.Inputs(X), tolerance=1e-5)


def test_writes_through_views_are_followed():
    def middle(module, h):
        out = h.new_zeros(len(h), 2 * h.shape[1])
        out[:, : h.shape[1]] = h
        out[:, h.shape[1] :] += h.relu()
        return out

    model = Between(middle, width=16)
    analysis = prunus.analyze(model, X)
    (group,) = analysis.groups
    assert group.members[-1].positions.tolist() == [[u, u + 8] for u in range(8)]
    assert identities.check_zeroing(model, analysis, prunus.Inputs(X))


def test_packed_sequences_are_proven_without_made_up_lengths():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(4, 8, 3, bidirectional=True), nn.Linear(16, 2)

        def forward(self, x):
            packed = nn.utils.rnn.pack_padded_sequence(x, [7, 9, 8], enforce_sorted=False)
            return self.head(nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0])[0])

    model, call = Model(), prunus.Inputs(torch.randn(9, 3, 4))
    assert identities.check_zeroing(model, prunus.analyze(model, call), call)


def test_a_model_that_differentiates_inside_forward_is_told_why():
    def middle(module, h):
        with torch.enable_grad():
            return torch.autograd.grad(h.requires_grad_().sin().sum(), h)[0]

    with pytest.raises(prunus.PrunusError, match="without autograd"):
        prunus.analyze(Between(middle), X)


def test_every_form_of_example_and_any_nesting_of_outputs():
    @dataclasses.dataclass(slots=True)
    class Result:
        parts: dict

    class Model(nn.Sequential):
        def forward(self, x):
            hidden = self[0](x)
            return Result({"a": [(self[1](hidden),)], "hidden": collections.deque([hidden])})

    model = Model(nn.Linear(4, 8), nn.Linear(8, 2))
    for example in (X, (X,), [X], {"x": X}, prunus.Inputs(x=X)):
        assert not prunus.analyze(model, example).groups
    assert len(prunus.analyze(model, lambda m: m(X).parts["a"]).groups) == 1


def test_an_unreached_layer_freezes_until_an_example_reaches_it():
    case = CASES["pattern/data_dependent_branch"]()
    alone = prunus.analyze(case.model, case.args)
    assert any("dark.weight" in f.reason and "more_examples" in f.reason for f in alone.frozen)
    both = prunus.analyze(case.model, case.args, more_examples=[case.other_args])
    assert [g.name for g in alone.groups] == ["stem.0"]
    assert [g.name for g in both.groups] == ["stem.0", "stem.2", "bright"]


def test_what_lies_beside_complex_pairs_stays_even():
    def middle(module, h):
        real, pairs = h.split([module.plain, module.paired], -1)
        return torch.cat([real, torch.view_as_complex(pairs.unflatten(-1, (-1, 2))).abs()], -1)

    model = Between(middle, width=6)
    model.plain, model.paired = 4, 4
    prunus.prune(model, X, ratio=0.3)
    assert model.plain % 2 == 0 < model.first.out_features < 8


def test_a_long_loop_of_slices_ends():
    model = Between(lambda m, h: h + sum(m.table[i : i + 2].sum(0) for i in range(0, 1200, 2)))
    model.table = nn.Parameter(torch.randn(1200, 8))
    assert [group.size for group in prunus.analyze(model, X).groups] == [8]


@pytest.mark.parametrize("rows", [4, 2])
def test_tensors_that_share_memory_are_frozen(rows):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, rows))
    model[2].weight = nn.Parameter(model[0].weight.data.T[-rows:])
    analysis = prunus.analyze(model, X)
    assert not analysis.groups
    assert any("share memory" in frozen.reason for frozen in analysis.frozen)


def test_einops_gives_the_same_groups_with_a_cold_and_a_warm_cache():
    case = CASES["pattern/einops_attention"]()
    cold = prunus.analyze(case.model, case.args)
    case.model(*case.args)
    assert prunus.analyze(case.model, case.args).groups == cold.groups
    assert "head_dim" in {group.kind for group in cold.groups}


@torch.library.custom_op("prunus_test::scale", mutates_args=())
def scale(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return x * gain


@torch.library.custom_op("prunus_test::running", mutates_args=())
def running(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(-1)


def test_a_registered_rule_frees_a_custom_operator():
    model = Between(lambda m, h: scale(h, m.gain))
    model.gain = nn.Parameter(torch.ones(8))
    assert "prunus_test::scale" in {f.operator for f in prunus.analyze(model, X).frozen}
    prunus.register_rule(scale, "...c, c -> ...c")
    prunus.prune(model, X, ratio=0.5)
    assert model.gain.shape == (4,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_proof_catches_a_wrong_rule_even_with_zero_weights(dtype):
    prunus.register_rule(torch.ops.prunus_test.running, "...c -> ...c")
    model = Between(lambda m, h: running(h)).to(dtype)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    analysis = prunus.analyze(model, X.to(dtype))
    assert not analysis.groups
    assert any("reordering" in f.reason and "running" in f.reason for f in analysis.frozen)


def test_bad_rules_are_refused():
    with pytest.raises(prunus.PrunusError, match="not an operator"):
        prunus.register_rule(torch.relu, "a -> a")
    with pytest.raises(prunus.PrunusError, match="not a signature"):
        prunus.register_rule(running, "a, b")
    prunus.register_rule(running, "abc -> abc")
    with pytest.raises(prunus.PrunusError, match="does not fit"):
        prunus.analyze(Between(lambda m, h: running(h)), X)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


def quantised():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := mlp(), Int8WeightOnlyConfig())
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "example", "message"),
    [
        (mlp, torch.randn(3, 5), "rejects the example.*cannot be multiplied"),
        (mlp, {"pixels": X}, "rejects the example.*pixels"),
        (mlp, "text", "cannot be a str"),
        (mlp, {0: X}, "keyword arguments"),
        (mlp, lambda m: iter(m(X)), "No tensor was found"),
        (lambda: torch.jit.script(mlp()), X, "TorchScript"),
        (lambda: torch.ao.quantization.quantize_dynamic(mlp()), X, "packed quantised"),
        (quantised, X, "packed quantised"),
        (lambda: nn.Sequential(nn.LazyLinear(3)), X, "Run the model once"),
        (lambda: mlp().state_dict(), X, "must be a torch.nn.Module"),
    ],
)
def test_refusals_name_the_cause(build, example, message):
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.analyze(build(), copy.deepcopy(example))
