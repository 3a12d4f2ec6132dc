"""Budgets, floors and curves that count bits."""

import copy

import pytest
import torch
from quantization_support import batches, mlp, output, schemes, vectors

import prunus
from prunus.base.state import count_bytes


@pytest.mark.parametrize(("bits", "share"), [(8, 0.15), (4, 0.09), (8, 0.5)])
def test_a_budget_of_bytes(bits, share):
    model = mlp(64, 512, 16)
    dense = count_bytes(model)
    report = prunus.prune(model, vectors(), keep_bytes=share, bits=bits, data=batches(vectors))
    assert 0.75 * min(share, 0.27) * dense < count_bytes(model) <= share * dense
    assert report.to_dict()["bytes_before"] == dense
    assert (report.params_after == report.params_before) == (share == 0.5)
    assert bits == 8 or model[0].out_features % 32 == 0


def test_a_floor_is_met_by_the_quantised_model():
    def score(model):
        seen.append(len(schemes(model)))
        return -float((output(model, x) - want).norm() / want.norm())

    model, x, seen = mlp(64, 128, 16), vectors(), []
    want = output(model, x)
    prunus.prune(model, x, score=score, min_score=-0.3, bits=8, data=batches(vectors))
    assert set(seen[1:]) == {2}
    assert score(model) >= -0.3
    assert seen[-1] == 2


def test_a_floor_that_no_cut_meets_gives_the_model_that_is_only_quantised():
    def width(model):
        seen.append(model[0].out_features)
        return seen[-1]

    model, seen = mlp(64, 512, 16), []
    report = prunus.prune(model, vectors(), score=width, min_score=512, bits=8)
    assert report.params_after == report.params_before
    assert len(schemes(model)) == 2 and len(seen) <= 8


def test_the_points_of_a_curve_are_quantised_and_can_be_applied():
    model, x = mlp(64, 128, 16), vectors()
    options = dict(data=batches(vectors), score=lambda model: output(model, x).sum())
    dense, whole, half = prunus.trade_off(model, x, keep_macs=[0.5, 1], bits=4, **options)
    assert not schemes(model)
    assert dense.macs == whole.macs > half.macs
    assert 0.25 * dense.bytes > whole.bytes > half.bytes
    applied = copy.deepcopy(model)
    half.apply(applied)
    assert (count_bytes(applied), float(output(applied, x).sum())) == (half.bytes, half.score)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"keep_bytes": 0.5}, "goes with bits"),
        ({"keep_bytes": 0.001, "bits": 8}, "within reach"),
        ({"keep_bytes": 2, "bits": 8}, "share to keep"),
        ({"speedup": 2, "bits": 8}, "does not go with bits"),
        ({"ratio": 0.5, "bits": 5}, "8 or 4"),
    ],
)
def test_bad_requests(options, match):
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(prunus.PrunusError, match=match):
        prunus.prune(model, vectors(), **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_cut_that_the_groups_round_away_names_the_bits():
    with pytest.raises(prunus.PrunusError, match="At 4 bits, round_to is 32"):
        prunus.prune(mlp(64, 64, 16), vectors(), ratio=0.2, bits=4)


def test_a_lora_for_a_quantised_model_comes_with_a_warning():
    model = mlp(64, 128, 16)
    prunus.prune(model, vectors(), ratio=0.5, bits=8)
    lora = {"0.lora_A.weight": torch.ones(2, 64), "0.lora_B.weight": torch.ones(128, 2)}
    with pytest.warns(UserWarning, match="moved outliers"):
        prunus.convert_lora(model, lora)


def test_room_in_a_budget_raises_more_layers_from_four_bits():
    dense, x, errors, raised = mlp(*[64] * 9), vectors(), [], []
    for layer in dense[::2]:
        torch.nn.init.kaiming_normal_(layer.weight)
    for share in 0.17, 0.2, 0.23:
        model = copy.deepcopy(dense)
        report = prunus.prune(model, x, keep_bytes=share, bits=4, data=batches(vectors))
        assert count_bytes(model) <= share * count_bytes(dense)
        assert report.params_after == report.params_before
        errors.append((output(model, x) - output(dense, x)).norm())
        raised.append(sum(each["bits"] == 8 for each in report.to_dict()["quantized"]))
    assert raised[:2] == [1, 3] and raised[2] > 3 and errors[2] < errors[0]
