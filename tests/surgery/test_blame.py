import copy

import identities
import pytest
import torch
from torch import nn

import prunus

X = torch.randn(2, 4, 10)


class Gated(nn.Module):
    """``width`` also travels through a tensor, which no trace can follow."""

    def __init__(self):
        super().__init__()
        self.width = 32
        self.pre, self.wide = nn.Conv1d(4, 24, 1), nn.Conv1d(24, 64, 1)
        self.mix, self.post = nn.Conv1d(32, 64, 1), nn.Conv1d(32, 4, 1)

    def forward(self, x):
        n = torch.IntTensor([self.width])[0]
        y = self.wide(self.pre(x).relu())
        y = self.mix(y[:, :n].tanh() * y[:, n:].sigmoid())
        return self.post(y[:, : self.width] * y[:, self.width :])


@pytest.mark.parametrize(
    "options",
    [{"ratio": 0.5}, {"ratio": 0.5, "steps": 2, "data": [X, X.flip(2)]}, {"keep_params": 0.8}],
)
def test_a_group_whose_cut_fails_is_frozen_and_the_rest_goes(options):
    model = Gated().eval()
    report = prunus.prune(model, X, **options)
    assert "pre" in report.plan.keep and model.width == 32
    assert any(note.startswith("Froze mix, since the cut model fails") for note in report.notes)
    assert any(each.tensor == "mix.weight" and "trial" in each.reason for each in report.frozen)
    assert model(torch.randn(3, 4, 17)).shape == (3, 4, 17)


def test_a_plan_names_the_group_to_blame():
    model = Gated().eval()
    before = identities.state_of(model)
    with pytest.raises(prunus.PrunusError, match="Leave mix whole"):
        prunus.analyze(model, X).plan(ratio=0.5).apply(model)
    assert identities.state_of(model) == before


@pytest.mark.filterwarnings("ignore:The masks free")
def test_shrink_spares_a_group_whose_cut_moves_the_output():
    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * (0.1 * self[2].weight.shape[0])

    model = Scaled(nn.Linear(10, 8), nn.ReLU(), nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 3))
    for layer in model[0], model[2]:
        layer.weight.data[::2] = layer.bias.data[::2] = 0
    masked = copy.deepcopy(model)
    assert list(prunus.shrink(model, X).plan.keep) == ["0"]
    torch.testing.assert_close(model(X), masked(X))
