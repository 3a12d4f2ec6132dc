"""Code that the example does not reach must be right after a cut, or keep its widths."""

import copy

import identities
import pytest
import torch
from torch import nn

import prunus
from prunus.tracing.trace import MAX_BRANCHES

SHORT, LONG = torch.randn(2, 5, 6), torch.randn(2, 40, 6)


def table(length, width):
    return torch.arange(length)[:, None] * torch.linspace(0, 1, width)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.a, self.b = nn.Linear(6, 12), nn.Linear(12, 16), nn.Linear(16, 4)

    def forward(self, x, **options):
        return self.b(self.middle(self.a(self.first(x).relu()), **options))


class Regrows(Net):
    def __init__(self, is_short):
        super().__init__()
        self.is_short, self.limit = is_short, 8
        self.register_buffer("positions", table(8, 16), persistent=False)

    def middle(self, h):
        if self.is_short(self, h):
            self.positions = table(h.shape[1], self.positions.shape[1])
        return h * self.positions[: h.shape[1]].cos()


def cut_and_zeroed(model, example=SHORT, **options):
    dense, groups = copy.deepcopy(model), prunus.analyze(model, example).groups
    report = prunus.prune(model, example, ratio=0.5, **options)
    return report, identities.zeroed(dense, groups, report.plan.keep)


@pytest.mark.parametrize(
    "is_short",
    [
        lambda self, h: h.shape[1] > len(self.positions),
        lambda self, h: self.positions.shape[0] < h.size(1),
        lambda self, h: h.shape[1] + 1 > self.limit + 1,
        lambda self, h: torch.arange(h.shape[1]).max() >= self.limit,
        lambda self, h: len(h[0]) > 8,  # only the source shows this one
    ],
)
def test_a_table_that_is_regrown_keeps_its_width(is_short):
    model = Regrows(is_short).eval()
    report, zeroed = cut_and_zeroed(model)
    assert list(report.plan.keep) == ["first"]
    assert any(
        each.tensor == "a.weight" and "test_branches" in each.reason for each in report.frozen
    )
    torch.testing.assert_close(model(LONG), zeroed(LONG))


class SeveralLimits(Net):
    """``size`` is the width of ``a`` on its own branch, and of ``there`` together with another."""

    def __init__(self, limits, length):
        super().__init__()
        self.there, self.back = nn.Linear(16, 16), nn.Linear(16, 16)
        self.limits, self.length, self.size = limits, length, 16

    def through(self, layer, h):
        return layer(h).relu() if self.length(h) > self.limits[0] else h

    def middle(self, h):
        h = self.through(self.there, h)
        if self.length(h) > self.limits[1]:
            h = h.reshape(2, -1, self.size)
        if self.length(h) > 1000:
            raise ValueError("too long")
        return self.through(self.back, h)


@pytest.mark.parametrize("length", [lambda h: h.shape[1], lambda h: torch.arange(h.shape[1]).max()])
@pytest.mark.parametrize("limits", [(8, 8), (8, 20), (20, 8)])
def test_branches_that_one_input_takes_together(limits, length):
    model = SeveralLimits(limits, length).eval()
    dense, groups = copy.deepcopy(model), prunus.analyze(model, SHORT).groups
    ratios = {group.name: 0.25 * (1 + number) for number, group in enumerate(groups)}
    keep = prunus.prune(model, SHORT, ratio=ratios).plan.keep
    assert model.a.out_features < 16
    for x in SHORT, torch.randn(2, 12, 6), LONG:
        torch.testing.assert_close(model(x), identities.zeroed(dense, groups, keep)(x))


def test_shrink_is_exact_on_a_long_input():
    model = Regrows(lambda self, h: h.shape[1] > len(self.positions)).eval()
    for layer in model.first, model.a:
        layer.weight.data[::2] = layer.bias.data[::2] = 0
    masked = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="free less"):
        prunus.shrink(model, SHORT)
    assert model.first.out_features == 6
    torch.testing.assert_close(model(LONG), masked(LONG))


class SplitsWhenLong(Net):
    def __init__(self):
        super().__init__()
        self.k, self.extra = 16, nn.Linear(16, 16)

    def middle(self, h):
        if self.is_long(self, h.shape[1]):
            return self.extra(h.view(-1, self.k)).view_as(h)
        return h


@pytest.mark.parametrize(
    "is_long",
    [
        lambda self, length: length > 100_000,
        lambda self, length: length // self.patch > 19_999,
        lambda self, length: self.limit < self.patch * length,
    ],
)
def test_a_branch_for_very_long_inputs_is_cut_with_the_rest(is_long):
    model = SplitsWhenLong().eval()
    model.is_long, model.patch, model.limit = is_long, 5, 500_000
    prunus.prune(model, SHORT, ratio=0.5)
    assert model.k == model.extra.in_features == 8
    assert model(torch.randn(1, 100_001, 6)).shape == (1, 100_001, 4)


class Limited(Net):
    def middle(self, h):
        if h.shape[1] > 30:
            raise ValueError("too long")
        while h.shape[1] > 10:
            h = h[:, :10]
        while any(size > 64 for size in h.shape[:2]):
            h = h[::2]
        return h[:, : min(h.shape[1], 1 << 40)]


def test_a_branch_that_raises_or_loops_costs_nothing():
    assert len(prunus.prune(Limited().eval(), SHORT, ratio=0.5).plan.keep) == 2


def test_branches_past_the_limit_are_noted():
    tests = " or ".join(f"h.shape[1] > {100 + n}" for n in range(MAX_BRANCHES + 1))
    model = Net().eval()
    model.middle = eval(f"lambda h: -h if {tests} else h")
    assert "was not tried" in prunus.analyze(model, SHORT).notes[0]


class Flagged(Net):
    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)

    def middle(self, h, size=False, scale=False):
        if size:
            h = h.reshape(-1, self.k).reshape(h.shape)
        return h * (32.0 / self.hidden_size) if scale else h


def test_an_unread_size_of_unknown_meaning_freezes_its_width():
    model = Flagged(k=16, hidden_size=3).eval()
    report, zeroed = cut_and_zeroed(model)
    assert any("k equals it" in each.reason for each in report.frozen)
    torch.testing.assert_close(model(SHORT, size=True), zeroed(SHORT, size=True))


def test_an_unread_scale_keeps_its_value():
    model = Flagged(k=1, hidden_size=16).eval()
    _, zeroed = cut_and_zeroed(model)
    assert model.a.out_features == 8
    torch.testing.assert_close(model(SHORT, scale=True), zeroed(SHORT, scale=True))


def test_a_softmax_hides_no_changed_attribute():
    model = Net().eval()
    model.hidden_size, model.middle = 16, torch.relu

    def call(model):
        return (model(SHORT) * (64.0 / model.hidden_size)).softmax(-1)

    with pytest.warns(UserWarning, match="hidden_size = 16"):
        _, zeroed = cut_and_zeroed(model, call)
    torch.testing.assert_close(call(model), call(zeroed))


SIZES = dict(vocab_size=97, hidden_size=64, intermediate_size=48, num_hidden_layers=1)
LONGROPE = dict(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[1.0, 2.0, 4.0, 8.0])


@pytest.mark.parametrize("uniform", [False, True])
@pytest.mark.parametrize(
    ("family", "settings", "rope"),
    [
        ("Qwen2", dict(num_key_value_heads=2), dict(rope_type="dynamic", factor=4.0)),
        ("Phi3", dict(pad_token_id=0, original_max_position_embeddings=20), LONGROPE),
    ],
)
def test_rotary_positions_past_their_base_length(family, settings, rope, uniform):
    import transformers

    config = getattr(transformers, f"{family}Config")(
        **SIZES,
        **settings,
        num_attention_heads=8,
        max_position_embeddings=40,
        rope_parameters=rope | {"rope_theta": 1e4},
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    ids = torch.randint(3, 97, (1, 50))
    report, zeroed = cut_and_zeroed(model, ids[:, :8], uniform=uniform)
    assert report.params_after < 0.9 * report.params_before
    torch.testing.assert_close(model(ids).logits, zeroed(ids).logits)
