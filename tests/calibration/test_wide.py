"""Layers whose statistics do not fit in max_memory are solved in blocks."""

import copy

import pytest
import torch
from calibration_support import batches, error, mlp, pruned, sliced
from torch import nn

import prunus
from prunus.base.ranks import ALONE
from prunus.calibration import solver
from prunus.calibration.statistics import Statistics
from prunus.calibration.wide import WideMoments

WIDTH = 256
TIGHT = 80 * 80 * 20 * 4 // 3  # for blocks of 80 columns


def both_statistics(width=150):
    torch.manual_seed(0)
    mixing = torch.randn(40, width)
    rows = [(torch.randn(200, 40) @ mixing).relu() + 1 for _ in range(3)]
    chunks = [(each, torch.rand(200).softmax(0) * 200) for each in rows]
    return [Statistics.of(lambda: chunks, width, mixing, ALONE, True, most) for most in (None, 48)]


@pytest.mark.parametrize("centred", [False, True])
def test_blocks_and_products_are_those_of_the_whole_matrix(centred):
    whole, wide = (each.moments(centred) for each in both_statistics())
    some, other = torch.randperm(150)[:30], torch.randn(150, 4)
    close = {"rtol": 1e-4, "atol": 2e-3}
    torch.testing.assert_close(wide.among(some).dense(), whole[some][:, some], **close)
    torch.testing.assert_close(wide @ other, whole @ other, **close)
    torch.testing.assert_close(wide.diagonal(), whole.diagonal(), **close)


def test_a_regression_in_blocks_explains_as_much():
    whole, wide = both_statistics()
    moments = whole.moments(centred=True)

    def unexplained(statistics):
        residual = torch.cat([-solver.regress(statistics, 140, True)[0], torch.eye(10)], dim=1)
        return float((residual @ moments * residual).sum())

    assert unexplained(wide) < 1.05 * unexplained(whole)


@pytest.fixture
def blocks(monkeypatch):
    sizes, dense = [], WideMoments.dense
    monkeypatch.setattr(WideMoments, "dense", lambda self: sizes.append(len(self)) or dense(self))
    return sizes


class Residual(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.branches = nn.ModuleList(mlp(12, WIDTH, 12) for _ in range(depth))

    def forward(self, x):
        for branch in self.branches:
            x = x + branch(x)
        return x


@pytest.mark.parametrize("goal", [{"ratio": 0.5}, {"keep_params": 0.5}])
@pytest.mark.parametrize("build", [lambda: mlp(12, WIDTH, 5), Residual])
def test_a_wide_layer_keeps_its_refit(build, goal, blocks):
    torch.manual_seed(0)
    dense, data = build(), batches(2048, 12, count=1)
    exact, _ = pruned(dense, data, **goal)
    assert not blocks
    model, report = pruned(dense, data, **goal, max_memory=TIGHT)
    assert 0 < max(blocks) <= 80
    assert any("solved in blocks" in note for note in report.notes)
    x = torch.randn(512, 12)
    assert error(model, dense, x) < 1.5 * error(exact, dense, x)
    assert error(model, dense, x) < 0.3 * error(sliced(dense, report), dense, x)


@pytest.mark.parametrize("pattern", ["unstructured", "2:4"])
def test_sparsegpt_in_blocks_keeps_its_pattern_and_its_gain(pattern, blocks):
    torch.manual_seed(0)
    dense, data = mlp(12, WIDTH, 32), batches(2048, 12, count=1)

    def masked(**options):
        model = copy.deepcopy(dense)
        prunus.sparsify(model, sparsity=0.5, pattern=pattern, only="2", **options)
        return model

    model = masked(data=data, max_memory=TIGHT)
    assert blocks
    zeros = (model[2].weight == 0).view(32, -1, 4 if pattern == "2:4" else WIDTH)
    assert zeros.float().mean() == 0.5
    assert pattern != "2:4" or (zeros.sum(-1) == 2).all()
    assert error(model, dense, data[0]) < 0.5 * error(masked(), dense, data[0])


def test_rounding_in_blocks_beats_plain_rounding(blocks):
    pytest.importorskip("torchao")
    torch.manual_seed(0)
    dense, data = mlp(12, WIDTH, 32), batches(2048, 12, count=1)
    plain, model = copy.deepcopy(dense), copy.deepcopy(dense)
    prunus.quantize(plain, data[0], bits=4, only="2")
    prunus.quantize(model, data[0], bits=4, only="2", data=data, max_memory=TIGHT)
    assert blocks
    assert error(model, dense, data[0]) < 0.7 * error(plain, dense, data[0])
