"""Narrower heads give the same scores, whichever way the code scales them, or they stay whole."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prunus


class Attention(nn.Module):
    """Half of each head is dead, so cutting that half must change nothing."""

    def __init__(self, attend):
        super().__init__()
        self.attend, self.inputs = attend, nn.ModuleList(nn.Linear(8, 32) for _ in range(3))
        self.out = nn.Sequential(nn.Linear(32, 16), nn.Linear(16, 8))
        with torch.no_grad():
            for tensor in (*self.inputs.parameters(), *self.out[0].parameters()):
                tensor[::2] = 0

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (2, -1)).transpose(1, 2) for each in self.inputs)
        return self.out(self.attend(q, k, v, q.shape[-1]).transpose(1, 2).flatten(2))


def by_hand(scores):
    return lambda q, k, v, d: scores(q, k.mT, d).softmax(-1) @ v


FOLLOWED = [
    by_hand(lambda q, k, d: q @ k / math.sqrt(d)),
    by_hand(lambda q, k, d: (q * d**-0.25) @ (k * d**-0.25)),
    by_hand(lambda q, k, d: (q @ k).mul_(0.5 * d**-0.5) + 1),
    by_hand(lambda q, k, d: q @ k * 0.1),
    lambda q, k, v, d: F.scaled_dot_product_attention(q, k, v),
    lambda q, k, v, d: F.scaled_dot_product_attention(q, k, v, scale=0.1),
]
OTHERS = [
    by_hand(lambda q, k, d: q @ k / d),
    by_hand(lambda q, k, d: torch.ones(5, 5).triu(1) * -1e4 + q @ k / d),
    by_hand(lambda q, k, d: q @ k * (d**-0.5 * math.sqrt(d))),
    by_hand(lambda q, k, d: (q / math.sqrt(2.0 * d)) @ k),
    by_hand(lambda q, k, d: q @ k * torch.full([], 1 / d)),
    lambda q, k, v, d: F.scaled_dot_product_attention(q, k, v, scale=1 / d),
]


@pytest.mark.parametrize("attend", FOLLOWED + OTHERS)
def test_the_output_stays_the_same(attend):
    model, x = Attention(attend), torch.randn(2, 5, 8) * 3
    want = model(x)
    report = prunus.prune(model, x, ratio=0.5, kinds=["head_dim", "hidden"])
    assert torch.allclose(model(x), want, atol=1e-4)
    assert model.out[0].out_features == 8
    assert model.inputs[0].out_features == (16 if attend in FOLLOWED else 32)
    assert any("scales attention's scores" in note for note in report.notes) == (attend in OTHERS)


def test_a_plan_that_would_change_the_scale_is_refused():
    model, x = Attention(OTHERS[0]), torch.randn(2, 5, 8)
    want = model(x)
    with pytest.raises(prunus.PrunusError, match=r"by 0\.0884 in place of 0\.0625"):
        prunus.analyze(model, x).plan(ratio=0.5, kinds="head_dim").apply(model)
    assert torch.equal(model(x), want)


def test_each_attention_is_judged_by_its_own_weights():
    model, x = nn.Sequential(Attention(FOLLOWED[0]), Attention(OTHERS[3])), torch.randn(2, 5, 8)
    prunus.prune(model, x, ratio=0.5, kinds="head_dim")
    assert [each.inputs[0].out_features for each in model] == [16, 32]


def test_the_reason_is_given_where_nothing_else_can_be_cut():
    model = Attention(lambda q, k, v, d: OTHERS[0](q, k, v + q, d))
    with pytest.raises(prunus.PrunusError, match="scales attention's scores"):
        prunus.prune(model, torch.randn(2, 5, 8), ratio=0.5, kinds="head_dim")


class Standardised(nn.Module):
    def forward(self, x):
        for _ in range(12):
            x = 0.5 * x * x.pow(2).mean(-1, keepdim=True).rsqrt()
        return (x / x.std()).softmax(-1)


def test_fused_layers_and_other_softmaxes_raise_no_alarm():
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    model = nn.Sequential(layer, nn.Linear(16, 3), Standardised()).eval()
    prunus.prune(model, torch.randn(2, 5, 16), ratio=0.5, kinds="head_dim")
    assert layer.self_attn.head_dim == 4


class Tied(nn.Module):
    """Its head size is the width over the heads, and that quotient gives the scale."""

    def __init__(self):
        super().__init__()
        self.first, self.qkv, self.last = nn.Linear(8, 32), nn.Linear(32, 96), nn.Linear(32, 8)
        self.heads = 2

    def forward(self, x):
        x = self.first(x)
        size = x.shape[-1] // self.heads
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, size)).permute(2, 0, 3, 1, 4)
        return self.last(((q * size**-0.5 @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))


@torch.no_grad()
def test_a_scale_from_the_width_over_the_heads_is_followed():
    model, x = Tied(), torch.randn(2, 5, 8) * 3
    readers = model.qkv.weight.T, model.last.weight.T
    for tensor in (*model.first.parameters(), *model.qkv.parameters(), *readers):
        tensor[::2] = 0
    want = model(x)
    prunus.prune(model, x, ratio=0.5, kinds=["head_dim", "hidden"])
    assert model.qkv.out_features == 48 and torch.allclose(model(x), want, atol=1e-4)
