"""Each importance, and the options that go with them."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from calibration_support import batches, error, mlp, pruned, same_state, sliced
from corpus import CASES
from torch import nn

import prunus
from prunus.calibration import gradients
from prunus.cuts.width.importance import FROM_DATA, FROM_WEIGHTS, steepened


def normed():
    model = mlp(6, 16, 3)
    model.insert(1, nn.BatchNorm1d(16).eval())
    return model


@pytest.mark.parametrize("name", sorted({*FROM_DATA, *FROM_WEIGHTS} - {"random", "fpgm"}))
def test_faint_units_go_first(name):
    dense, faint = normed(), [2, 7, 8, 13]
    with torch.no_grad():
        dense[0].bias.fill_(1)
        for tensor in (*dense[0].parameters(), dense[1].weight, dense[3].weight.T):
            tensor[faint] *= 1e-3
    _, report = pruned(dense, batches(32, 6), ratio=0.25, importance=name.upper())
    assert sorted(set(range(16)) - set(report.plan.keep["0"])) == faint


def test_l1_l2_and_fpgm_differ_as_defined():
    dense = mlp(2, 4, 1, bias=False)
    with torch.no_grad():
        dense[0].weight.copy_(torch.tensor([[3.0, 0], [2, 2], [4, 4], [9, 9]]))
        dense[2].weight.zero_()
        dense[0].weight[1:3] = torch.tensor([[2.0, 2], [3, 2.5]])
    kept = [
        pruned(dense, batches(2, 2), data=None, ratio=0.25, importance=name)[1].plan.keep["0"]
        for name in ("l1", "l2", "fpgm")
    ]
    assert kept == [[1, 2, 3], [0, 2, 3], [0, 1, 3]]


def test_random_follows_the_seed():
    def keep(seed):
        model = mlp(6, 32, 3)
        torch.manual_seed(seed)
        return prunus.prune(model, torch.ones(1, 6), ratio=0.5, importance="random").plan.keep

    assert keep(0) == keep(0) != keep(1)


def test_a_function_ranks_and_the_refit_is_optional():
    dense, data = mlp(6, 16, 3), batches(64, 6)
    last = {"ratio": 0.5, "importance": lambda group: range(group.size)}
    models = {refit: pruned(dense, data, refit=refit, **last) for refit in (True, "bias", False)}
    assert all(report.plan.keep == {"0": list(range(8, 16))} for _, report in models.values())
    full, bias, none = (error(model, dense, data[0]) for model, _ in models.values())
    assert full < bias < none
    assert same_state(models[False][0], sliced(dense, models[False][1]))
    assert torch.equal(models["bias"][0][2].weight, dense[2].weight[:, 8:])


@pytest.mark.parametrize("name", ["taylor", "fisher", "hessian"])
def test_a_loss_says_which_outputs_matter(name):
    dense = mlp(6, 8, 2).requires_grad_(False)
    dense[0].bias.fill_(1)
    dense[2].weight.copy_(torch.block_diag(torch.ones(1, 4), torch.ones(1, 4)))
    for output in (0, 1):
        model, data = copy.deepcopy(dense), [(x, output) for x in batches(16, 6)]
        loss = lambda out, batch: F.mse_loss(out[:, batch[1]], torch.zeros(16))  # noqa: E731
        report = prunus.prune(model, data[0][0], ratio=0.5, data=data, importance=name, loss=loss)
        assert report.plan.keep["0"] == list(range(4 * output, 4 * output + 4))
        assert all(not p.requires_grad and p.grad is None for p in model.parameters())


class Detached(nn.Sequential):
    def forward(self, x):
        return super().forward(x).detach()


def test_a_model_without_gradients_still_gets_a_budget():
    dense, data = Detached(*mlp(6, 32, 32, 3)), batches(32, 6)
    _, report = pruned(dense, data, keep_macs=0.5)
    assert report.macs_after <= 0.5 * report.macs_before and "relative errors" in report.notes[0]
    with pytest.raises(prunus.PrunusError, match="no gradient"):
        pruned(dense, data, ratio=0.5, importance="taylor")


def test_the_probe_has_the_curvature_of_the_softmax():
    logits = torch.tensor([2.0, 0, -1, 1])
    probes = gradients._probe(logits.repeat(20000, 1), True, torch.Generator().manual_seed(0))
    want = torch.autograd.functional.hessian(lambda z: z.logsumexp(0), logits)
    torch.testing.assert_close(probes.T @ probes / 20000, want, atol=0.01, rtol=0)


def test_global_ranking_takes_the_lowest_scores_anywhere():
    scores = {"0": torch.arange(16.0), "2": torch.arange(16.0) + 7.5}
    options = {"data": None, "global_ranking": True, "importance": lambda g: scores[g.name]}
    _, report = pruned(mlp(6, 16, 16, 3), batches(2, 6), ratio=0.5, **options)
    assert report.plan.keep == {"0": list(range(12, 16)), "2": list(range(4, 16))}


@pytest.mark.parametrize("goal", [{"ratio": 0.5}, {"keep_params": 0.6}])
@pytest.mark.parametrize("name", ["transformers/llama", "pattern/split_stored_sizes"])
def test_steps_give_one_plan_in_the_dense_indices(name, goal):
    case = CASES[name]()
    data = [prunus.Inputs(*case.args, **case.kwargs)]
    model, report = pruned(case.model, data, data=None, steps=3, **goal)
    _, at_once = pruned(case.model, data, data=None, **goal)
    assert same_state(model, sliced(case.model, report))
    assert report.params_after == sum(p.numel() for p in model.parameters())
    slack = 0 if "ratio" in goal else 0.02
    assert report.params_after == pytest.approx(at_once.params_after, rel=slack)


def test_steps_rank_anew_and_fail_as_one():
    model, sizes = mlp(6, 32, 3), []

    def importance(group):
        sizes.append(group.size)
        return torch.ones(group.size if len(sizes) < 3 else 1)

    with pytest.raises(prunus.PrunusError, match="8 finite numbers"):
        prunus.prune(model, torch.ones(1, 6), ratio=7 / 8, steps=3, importance=importance)
    assert sizes == [32, 16, 8] and same_state(model, mlp(6, 32, 3))


def test_batch_norm_is_measured_again():
    data = [3 * batch + 2 for batch in batches(32, 6, count=8)]
    model, _ = pruned(normed(), data, ratio=0.5, reestimate_bn=True)
    del data[4]  # held out
    variance, mean = torch.var_mean(model[0](torch.cat(data)), 0, correction=0)
    torch.testing.assert_close((model[1].running_mean, model[1].running_var), (mean, variance))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"importance": "tailor"}, "Did you mean 'taylor'"),
        ({"importance": "obs"}, "needs data"),
        ({"importance": "bn_scale"}, "needs a norm layer"),
        ({"importance": lambda group: None}, "16 finite numbers"),
        ({"refit": True}, "needs data"),
        ({"refit": "all"}, "True, False or 'bias'"),
        ({"reestimate_bn": True}, "needs data"),
        ({"steps": 0}, "whole number"),
        ({"max_memory": 4}, "bytes"),
        ({"data": batches(2, 6), "importance": "taylor", "loss": lambda out, _: out}, "one number"),
        ({"data": batches(2, 6), "importance": "taylor", "loss": lambda out: out}, "output, batch"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.prune(mlp(6, 16, 3), torch.ones(1, 6), ratio=0.5, **options)


def conv_scores(images, pooled=False):
    torch.manual_seed(0)
    last = nn.AdaptiveAvgPool2d(1) if pooled else nn.Identity()
    model = nn.Sequential(nn.Conv2d(3, 24, 1), nn.ReLU(), nn.Conv2d(24, 4, 1), last)
    _, report = pruned(model, images, keep_macs=0.5)
    return float(report.plan.scores["0"].sort()[0][:8].sum())


def test_errors_that_add_up_in_a_pooling_count_for_more():
    flat = [x.expand(-1, -1, 4, 4) for x in batches(256, 3, 1, 1, count=3)]
    # The mean of 16 equal errors is as large as each, so a 16th of their summed squares.
    assert conv_scores(flat, pooled=True) / conv_scores(flat) == pytest.approx(1 / 16, rel=0.3)


def test_a_fit_to_few_images_is_judged_on_others():
    few = batches(4, 3, 1, 1)
    assert conv_scores([*few[:3], 20 * few[3]]) > 10 * conv_scores(few)


class FirstToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = mlp(16, 64, 8)

    def forward(self, x):
        return self.mlp(x)[:, 0]


def test_a_budget_fits_the_tokens_that_reach_the_output():
    dense, data = FirstToken(), batches(32, 50, 16, count=9)
    for batch in data:
        batch[:, 0, 3:] = 0
        batch[:, 1:, :3] = 0
    by_ratio, by_budget = (
        pruned(dense, data[1:], **goal)[0] for goal in ({"ratio": 0.5}, {"keep_macs": 0.505})
    )
    assert by_budget.mlp[0].out_features == by_ratio.mlp[0].out_features
    assert error(by_budget, dense, data[0]) < 0.5 * error(by_ratio, dense, data[0])


def test_a_unit_costs_more_as_its_section_runs_out():
    group = SimpleNamespace(name="heads", sections=2, section_size=4)
    scores = {"heads": torch.tensor([3.0, 1, 4, 2, 6, 6, 6, 6]).double()}
    found = steepened(scores, [group])["heads"]
    assert found.tolist() == pytest.approx([6, 1, 16, 8 / 3, 6, 8, 12, 24])
