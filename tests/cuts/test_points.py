"""A floor on quality, and the curve of quality against size."""

import copy
import json
from xml.etree import ElementTree

import pytest
import torch
from calibration_support import batches, error, mlp, pruned, same_state
from corpus import CASES
from identities import state_of

import prunus
from prunus.cuts.width import speed

DATA, FRESH = batches(64, 6, count=8), batches(256, 6, seed=9)[0]


@pytest.fixture(autouse=True)
def short_timings(monkeypatch):
    monkeypatch.setattr(speed, "SECONDS", 0)


def dense():
    return mlp(6, 64, 64, 3)


def closeness(model):
    return 1 - error(model, dense(), FRESH)


def test_the_smallest_model_above_the_floor_is_found_in_few_calls():
    widths = []

    def score(model):
        widths.append(sum(layer.weight.numel() for layer in model[::2]))
        return torch.tensor(widths[-1])

    _, report = pruned(dense(), DATA, score=score, min_score=1500, effort="quick")
    assert 1500 <= report.params_after <= 1500 * 1.15 and len(widths) <= 8


def test_the_model_that_is_left_is_the_one_that_was_scored():
    scores = []

    def score(model):
        scores.append(closeness(model))
        return scores[-1]

    model, report = pruned(dense().train(), DATA, score=score, min_score=0.9)
    assert closeness(model) in scores and closeness(model) >= 0.9 > min(scores)
    assert report.macs_after < 0.6 * report.macs_before and model.training
    assert "By share of the MACs, the score was" in report.notes[-1]


def test_a_floor_on_the_agreement_needs_no_score():
    loose, tight = (pruned(dense(), DATA, min_agreement=floor)[1] for floor in (0.8, 0.95))
    assert loose.quality.agreement >= 0.8 and tight.quality.agreement >= 0.95
    assert loose.macs_after < tight.macs_after < tight.macs_before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": closeness, "min_score": 1}, "No smaller model was found"),
        ({"score": closeness, "min_score": 2}, "dense model's own score is 1"),
        ({"score": lambda model: "good", "min_score": 0}, "one number"),
        ({"score": closeness}, "go together"),
        ({"score": closeness, "min_score": 0.5, "ratio": 0.5}, "not ratio and min_score"),
        ({"min_agreement": 95}, "such as 0.95"),
        ({"min_agreement": 0.9, "data": None}, "needs data"),
    ],
)
def test_a_floor_that_is_not_met_changes_nothing(options, message):
    model = dense()
    before = state_of(model)
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.prune(model, DATA[0], **{"data": DATA[:2], "effort": "quick", **options})
    assert state_of(model) == before


def test_the_curve_leaves_the_model_alone_and_each_point_can_be_applied():
    model, stages = dense(), []
    before = state_of(model)
    curve = prunus.trade_off(
        model, DATA[0], data=DATA, score=closeness, progress=lambda *step: stages.append(step[:2])
    )
    assert state_of(model) == before
    assert stages.count(("Measuring gradients", 0)) == stages.count(("Ranking", 0)) == 1
    assert len(curve) == 6 and curve[0].score == 1 > curve[1].score > curve[-1].score
    for point in curve:
        model = dense()
        report = point.apply(model)
        assert closeness(model) == point.score and report.quality == point.quality
        assert 4 * sum(p.numel() for p in model.parameters()) == point.bytes == 4 * point.params
        assert point.seconds > 0


def test_a_point_with_dropped_layers_is_the_model_that_prune_makes(tmp_path):
    model = CASES["transformers/llama"]().model
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight *= 1e-3
        model.model.layers[0].mlp.down_proj.weight *= 1e-3
    data = list(torch.randint(3, 60, (4, 4, 16), generator=torch.Generator().manual_seed(0)))
    options = {"kinds": ["hidden", "layers"], "keep_macs": 0.5}
    want, _ = pruned(model, data, **options)
    curve = prunus.trade_off(model, data[0], data=data, **options)
    got = copy.deepcopy(model)
    assert curve[1].apply(got).plan.dropped and same_state(got, want)
    prunus.save(got, tmp_path / "small")
    assert same_state(prunus.load(tmp_path / "small"), want)


def test_the_curve_is_a_table_a_plot_and_json(tmp_path):
    curve = prunus.trade_off(dense(), DATA[0], data=DATA, keep_macs=[0.3, 0.7], effort="quick")
    assert "Relative error" in " ".join(str(curve).split()) and "dense" in str(curve)
    curve.export(tmp_path / "curve.svg"), curve.export(tmp_path / "curve.json")
    assert ElementTree.parse(tmp_path / "curve.svg").getroot().tag.endswith("svg")
    macs = [p["macs"] for p in json.loads((tmp_path / "curve.json").read_text())["points"]]
    assert macs[2] <= 0.3 * macs[0] < macs[1] <= 0.7 * macs[0]
    with pytest.raises(prunus.PrunusError, match=r"\.svg or \.json"):
        curve.export(tmp_path / "curve.png")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "without data or a score"),
        ({"keep_macs": []}, "list of 1 to 100"),
        ({"keep_macs": [50]}, "share to keep"),
        ({"keep_macs": [0.5, 0.001]}, "cannot be reached"),
    ],
)
def test_bad_curves(options, message):
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.trade_off(dense(), DATA[0], **{"data": DATA, **options})


class Block(torch.nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(("max_ratio", "most"), [(0.3, 1), ({"0": 0, "1": 0.5}, 2)])
def test_max_ratio_holds_for_blocks(max_ratio, most):
    model = torch.nn.Sequential(*(Block(*mlp(6, 32, 6)) for _ in range(4)))
    options = dict(data=DATA, kinds="blocks", max_ratio=max_ratio, effort="quick")
    with pytest.raises(prunus.PrunusError, match="reach"):
        prunus.prune(model, DATA[0], keep_macs=0.9 - most / 4, **options)
    report = prunus.prune(model, DATA[0], keep_macs=1 - most / 4, **options)
    assert len(report.plan.dropped) == most


def test_a_point_refuses_a_model_with_other_weights():
    model = dense()
    point = prunus.trade_off(model, DATA[0], data=DATA, keep_macs=[0.5])[1]
    model[2].weight.data *= 1.01
    with pytest.raises(prunus.PrunusError, match="not those that the point was refitted to"):
        point.apply(model)
    assert model[2].in_features == 64


def test_a_loss_that_is_never_called_is_pointed_out():
    with pytest.warns(UserWarning, match="loss had no effect"):
        pruned(dense(), DATA, ratio=0.5, loss=lambda output, batch: output.sum())


def test_selectors_may_be_generators():
    model = torch.nn.Sequential(*(Block(*mlp(6, 32, 6)) for _ in range(3)))
    options = dict(data=DATA, keep_macs=[0.6], kinds=["hidden", "blocks"])
    plan = prunus.trade_off(model, DATA[0], ignore=iter(["0"]), **options)[1].report.plan
    assert not any(name.startswith("0") for name in (*plan.keep, *plan.dropped))
