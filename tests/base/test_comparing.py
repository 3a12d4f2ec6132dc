import math

import pytest
import torch
from torch import nn, tensor

import prunus
from prunus.base.comparing import difference


@pytest.mark.parametrize(
    ("got", "want", "result"),
    [
        ([1.0, 3.0], [1.0, 4.0], 0.25),
        ([1.0, math.nan, -math.inf], [1.0, math.nan, -math.inf], 0),
        ([1.0, math.nan], [1.0, 0.0], math.inf),
        ([1, 2], [1, 3], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
    ],
)
def test_difference(got, want, result):
    assert difference([tensor(got)], [tensor(want)]) == result


@pytest.mark.filterwarnings("ignore:The masks free")
def test_an_exact_shrink_in_bfloat16_notices_three_percent():
    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * (1 / 32 * self[0].weight.shape[0])

    model = Scaled(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3)).bfloat16()
    model[0].weight.data[0] = model[0].bias.data[0] = 0
    with pytest.raises(prunus.PrunusError, match=r"differs from the masked one by 0\.03"):
        prunus.shrink(model, torch.randn(2, 4).bfloat16())


def test_nan_and_the_two_infinities_differ():
    values = [torch.tensor([each, 1.0]) for each in (math.nan, math.inf, -math.inf)]
    for got in values:
        assert [difference([got], [want]) for want in values].count(0) == 1
