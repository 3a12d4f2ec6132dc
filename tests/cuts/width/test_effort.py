"""What each effort adds, and a budget over width and depth."""

import copy

import pytest
import torch
from calibration_support import batches, error, mlp, pruned, same_state
from corpus import CASES
from torch import nn

import prunus
from prunus.base.state import count_parameters
from prunus.calibration import tuning
from prunus.cuts.width.method import PruningStep


class Block(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.branch = mlp(8, 32, 8, seed=seed)

    def forward(self, x):
        return x + self.branch(x)


def residual(depth=4, idle=()):
    model = nn.Sequential(*map(Block, range(depth))).eval()
    with torch.no_grad():
        for index in idle:
            for parameter in model[index].branch[2].parameters():
                parameter *= 1e-3
    return model


def tokens(count):
    return list(torch.randint(3, 60, (count, 4, 16), generator=torch.Generator().manual_seed(0)))


def errors(dense, data, fresh, efforts, **options):
    cuts = [pruned(dense, data, effort=effort, **options) for effort in efforts]
    assert not [note for _, report in cuts for note in report.notes if "not tuned" in note]
    return [error(model, dense, fresh) for model, _ in cuts]


def test_each_effort_comes_nearer_to_the_dense_model():
    data, fresh = batches(64, 8, count=8), batches(256, 8, seed=9)[0]
    quick, normal, high = errors(residual(), data, fresh, ["quick", "normal", "high"], ratio=0.6)
    assert high < 0.95 * normal and normal < 0.99 * quick


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_without_blocks_is_tuned_through_its_nonlinearities(dtype):
    dense = mlp(6, *[32] * 7, 4).to(dtype)
    with torch.no_grad():
        for layer in dense[::2]:
            layer.weight *= 2.5
    data = [batch.to(dtype) for batch in batches(64, 6, count=9)]
    normal, high = errors(dense, data[1:], data[0], ["normal", "high"], ratio=0.6)
    assert high < 0.98 * normal


def test_a_narrower_stream_is_held_against_the_channels_that_stay():
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Linear(4, 8), *residual(3), nn.Linear(8, 3)).eval()
    data, options = batches(64, 4, count=9), {"ratio": 0.3, "kinds": ["hidden", "residual"]}
    quick, high = errors(dense, data[1:], data[0], ["quick", "high"], **options)
    assert high < 0.995 * quick


def test_pictures_are_tuned_on_with_their_mirror_images(monkeypatch):
    monkeypatch.setattr(tuning, "FEWEST_STEPS", 10)
    dense = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3)).eval()
    seen, ramp = set(), torch.arange(16.0).expand(8, 3, 16, 16)
    dense.register_forward_pre_hook(lambda _, x: seen.add(float(x[0].diff().median())))
    pruned(dense, [ramp] * 2, ratio=0.5, effort="high")
    assert seen == {1, -1}


def test_tuning_that_does_harm_is_not_kept(monkeypatch):
    monkeypatch.setattr(tuning, "RATES", (50.0,))
    data = batches(32, 8, count=8)
    normal, high = (pruned(residual(2), data, ratio=0.5, effort=e)[0] for e in ("normal", "high"))
    assert same_state(normal, high)


def test_one_block_has_gradients_at_a_time(monkeypatch):
    monkeypatch.setattr(tuning, "FEWEST_STEPS", 2)
    sizes, grad = set(), torch.autograd.grad

    def spy(outputs, inputs, *args, **kwargs):
        sizes.add(sum(each.numel() for each in inputs))
        return grad(outputs, inputs, *args, **kwargs)

    monkeypatch.setattr(torch.autograd, "grad", spy)
    model, _ = pruned(residual().train(), batches(32, 8), ratio=0.5, effort="high")
    assert max(sizes) == count_parameters(model[0])
    assert model.training and all(p.grad is None and p.requires_grad for p in model.parameters())


def test_a_deep_budget_corrects_a_wrong_estimate_by_trying_it(monkeypatch):
    damage = PruningStep.damage

    def misjudged(self, groups):
        return {n: s / 6 if n.startswith("0") else s for n, s in damage(self, groups).items()}

    monkeypatch.setattr(PruningStep, "damage", misjudged)
    data = batches(128, 8, count=8)
    quick, normal = (pruned(residual(), data, keep_macs=0.5, effort=e) for e in ("quick", "normal"))
    assert normal[0][0].branch[0].out_features > quick[0][0].branch[0].out_features


@pytest.mark.parametrize("option", ["keep_macs", "keep_params"])
@pytest.mark.parametrize("kind", ["blocks", "layers"])
def test_a_budget_drops_an_idle_block_and_narrows_the_rest(kind, option):
    dense, data = residual(idle=[2]), batches(64, 8, count=8)
    model, report = pruned(dense, data, kinds=["hidden", kind], max_ratio=0.5, **{option: 0.6})
    assert report.plan.dropped == ["2.branch"] and len(model) == 3
    assert report.plan.keep and "2.branch.0" not in report.plan.keep
    assert report.params_after == count_parameters(model)
    figures = report.to_dict()
    assert 0.57 < figures[f"{option[5:]}_after"] / figures[f"{option[5:]}_before"] <= 0.6
    again = copy.deepcopy(dense)
    prunus.Plan.from_json(report.plan.to_json()).apply(again)
    again.load_state_dict(model.state_dict())


def test_a_budget_keeps_blocks_where_widths_cost_less():
    dense = residual()
    with torch.no_grad():
        for block in dense:
            block.branch[2].weight[:, 16:] = 0
    _, report = pruned(dense, batches(64, 8), keep_macs=0.6, kinds=["hidden", "blocks"])
    assert not report.plan.dropped


def test_a_budget_of_blocks_alone_heeds_ignore():
    dense, data = residual(idle=[1, 2]), batches(64, 8)
    _, report = pruned(dense, data, keep_macs=0.8, kinds="blocks", ignore="1")
    assert report.plan.dropped == ["2.branch"] and not report.plan.keep
    with pytest.raises(prunus.PrunusError, match=r"best is keep_macs=0\.25"):
        pruned(dense, data, keep_macs=0.1, kinds="blocks")


@pytest.mark.parametrize("faint", ["self_attn.o_proj", "mlp.down_proj"])
def test_a_uniform_budget_weighs_heads_against_the_mlp(faint):
    dense = CASES["transformers/llama"]().model
    with torch.no_grad():
        for layer in dense.model.layers:
            layer.get_submodule(faint).weight *= 1e-3
    model, _ = pruned(dense, tokens(4), keep_params=0.92, uniform=True, effort="quick", round_to=8)
    lost_heads = model.config.num_attention_heads < dense.config.num_attention_heads
    assert lost_heads == faint.startswith("self_attn")


def test_a_uniform_budget_drops_whole_layers():
    dense = CASES["transformers/llama"]().model
    with torch.no_grad():
        dense.model.layers[1].self_attn.o_proj.weight *= 1e-3
        dense.model.layers[1].mlp.down_proj.weight *= 1e-3
    model, report = pruned(
        dense, tokens(4), keep_macs=0.5, kinds=["hidden", "blocks"], uniform=True
    )
    assert report.to_dict()["dropped_layers"] == ["model.layers.1"]
    assert count_parameters(type(model)(model.config)) == report.params_after
    assert report.macs_after <= 0.5 * report.macs_before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": 0.5, "effort": "highest"}, "Did you mean 'high'"),
        ({"ratio": 0.5, "effort": "high", "data": None}, "needs data"),
        ({"ratio": 0.5, "kinds": "blocks"}, "use drop_blocks"),
        ({"keep_macs": 0.5, "kinds": "block"}, "Did you mean 'blocks'"),
        ({"keep_macs": 0.5, "kinds": "blocks", "data": None}, "need data"),
        ({"keep_macs": 0.5, "kinds": "layers", "steps": 2}, "one step"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(prunus.PrunusError, match=message):
        pruned(residual(), batches(4, 8), **options)
