import pytest
import torch
from torch import nn

import prunus

X = torch.randn(4, 16, 8, generator=torch.Generator().manual_seed(0))


class Mixture(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.n, self.top_k = style, 8, 2
        self.gate = nn.Linear(8, 8)
        layers = ([nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 8)] for _ in range(8))
        self.experts = nn.ModuleList(nn.Sequential(*each) for each in layers)

    def forward(self, x):
        rows = x.flatten(0, 1)
        gates = self.gate(rows).softmax(1)
        if self.style == "cast":
            weight, bias = self.gate.weight.double(), self.gate.bias.double()
            gates = nn.functional.linear(rows.double(), weight, bias).softmax(1).float()
        if self.style == "dense":
            every = torch.stack([expert(rows) for expert in self.experts], 1)
            return (gates[..., None] * every).sum(1).view_as(x)
        if self.style != "sorted":
            weights, chosen = gates.topk(self.top_k)
        else:
            weights, chosen = (each[:, :2] for each in gates.sort(descending=True))
        out = torch.zeros_like(rows)
        count = {"attribute": self.n, "literal": 8}.get(self.style, len(self.experts))
        for index in range(count):
            token, slot = torch.where(chosen == index)
            out.index_add_(0, token, self.experts[index](rows[token]) * weights[token, slot, None])
        return out.view_as(x)


def net(style):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Mixture(style), Mixture(style), nn.Linear(8, 3)).eval()


@pytest.mark.parametrize("style", ["dense", "list", "attribute", "cast"])
def test_the_experts_that_the_data_never_picks_go_for_free(style):
    model = net(style)
    model[1].gate.bias.data[::2] = model[2].gate.bias.data[:4] = -50
    want, stays = model(X), list(model[1].experts[1::2])
    report = prunus.prune(model, X, ratio=0.5, kinds="experts", data=X.split(1))
    assert list(model[1].experts) == stays and model[2].gate.out_features == 4
    assert (model[1].top_k, model[1].gate.in_features) == (2, 8)
    assert report.params_after == sum(p.numel() for p in model.parameters())
    torch.testing.assert_close(model(X), want)


def test_experts_and_widths_replay_and_load(tmp_path):
    model = net("attribute")
    report = prunus.prune(model, X, ratio=0.5, kinds=["experts", "hidden"], ignore="2")
    assert (len(model[1].experts), len(model[2].experts)) == (4, 8)
    assert model[1].experts[0][0].out_features == 6
    again = net("attribute")
    prunus.Plan.from_json(report.plan.to_json()).apply(again, X)
    prunus.save(model, tmp_path / "small")
    for other in again, prunus.load(tmp_path / "small", model=net("attribute")):
        torch.testing.assert_close(other(X), model(X))


def test_a_list_with_an_ignored_expert_stays_whole():
    model = net("list")
    prunus.prune(model, X, ratio=0.5, kinds="experts", ignore="1.experts.7")
    assert (len(model[1].experts), len(model[2].experts)) == (8, 4)


@pytest.mark.parametrize("style", ["list", "sorted"])
def test_as_many_stay_as_a_token_uses(style):
    model = net(style)
    prunus.prune(model, X, ratio={"experts": 0.9})
    assert len(model[1].experts) == 2


def test_a_literal_count_is_refused():
    model = net("literal")
    with pytest.raises(prunus.PrunusError, match="number from the list"):
        prunus.prune(model, X, ratio=0.5, kinds="experts")
    torch.testing.assert_close(model(X), net("literal")(X))


def test_a_list_of_layers_is_no_list_of_experts():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(8, 4), nn.Linear(4, 8)
            self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

        def forward(self, x):
            return sum(layer(self.last(self.first(x))) for layer in self.layers)

    with pytest.raises(prunus.PrunusError, match="Nothing is selected"):
        prunus.prune(Stack(), X, ratio=0.5, kinds="experts")


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        (dict(ratio=0.75, kinds="experts", max_ratio=0.3), (6, 6)),
        (dict(ratio=0.75, kinds="experts", max_ratio={"1": 0.5}), (4, 2)),
        (dict(ratio={"experts": 0.5, "1": 0}), (8, 4)),
        (dict(ratio={"experts": 0.5, "1.experts.3": 0.5}), (8, 4)),
    ],
)
def test_each_list_has_its_own_share_and_cap(options, counts):
    model = net("list")
    prunus.prune(model, X, **options)
    assert (len(model[1].experts), len(model[2].experts)) == counts


def test_a_budget_says_that_it_keeps_the_experts_of_a_list():
    with pytest.warns(UserWarning, match="only for a ratio"):
        prunus.prune(
            net("list"), torch.randn(2, 5, 8), keep_params=0.7, kinds=["hidden", "experts"]
        )


@pytest.mark.filterwarnings("ignore:Left as they were")
def test_widths_that_are_cut_after_the_experts_are_not_left_alone():
    report = prunus.prune(
        net("dense"), torch.randn(2, 5, 8), ratio=0.5, kinds=["hidden", "experts"]
    )
    assert report.plan.cuts[-1].keep and not report.plan.cuts[-1].keep.keys() & report.left_alone


def test_a_budget_says_that_it_leaves_the_experts_of_a_list():
    model = net("list")
    with pytest.warns(UserWarning, match="all stay"):
        prunus.prune(model, X, keep_params=0.8, kinds=["experts", "hidden"])
    assert len(model[1].experts) == 8
