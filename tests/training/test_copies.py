"""Averaged copies follow every mask and cut."""

import copy
from types import SimpleNamespace

import pytest
import torch
from timm.utils import ModelEma, ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from training_support import EXAMPLE, Net, assert_same_weights, batch, mlp, train, zeros

from prunus import GradualPruner, PrunusError


class CachingAverage:
    """Keeps views of both models' weights from its first update on, as Ultralytics' EMA does."""

    def __init__(self, model):
        self.ema, self.pairs = copy.deepcopy(model), None

    def update(self, model):
        if self.pairs is None:
            self.pairs = [[p.detach() for p in each.parameters()] for each in (self.ema, model)]
        for ours, theirs in zip(*self.pairs, strict=True):
            ours.lerp_(theirs, 0.5)


AVERAGES = {
    "swa": AveragedModel,
    "ema": lambda m: AveragedModel(m, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True),
    "timm": lambda m: ModelEmaV3(m, 0.5),
    "old timm": lambda m: ModelEma(m, 0.5),
    "caching": CachingAverage,
}


def averaged(average):
    return getattr(average, "ema", None) or average.module


def start(name="ema", model=None, **options):
    model = model or Net()
    average, optimizer = AVERAGES[name](model), torch.optim.SGD(model.parameters(), 0.1)
    pruner = GradualPruner(model, EXAMPLE, optimizer=optimizer, copies=[average], **options)
    return pruner, model, optimizer, average


def run(parts, steps, source=None):
    pruner, model, optimizer, average = parts
    for step in steps:
        train(model, optimizer, pruner, [step])
        (getattr(average, "update", None) or average.update_parameters)(source or model)
    return averaged(average).eval()


@pytest.mark.parametrize("name", AVERAGES)
def test_a_cut_average_equals_a_masked_one(name):
    goal = {"ratio": 0.5, "end": 4, "every": 1}
    shrinking, masking = start(name, **goal), start(name, shrink=False, **goal)
    cut, masked = run(shrinking, range(6)), run(masking, range(6))
    assert cut.block[0].out_channels == 8 and zeros(masked.block[0].weight) == 0.5
    assert not torch.equal(cut.head[0].weight, shrinking[1].head[0].weight)
    torch.testing.assert_close(cut(batch(9)[0]), masked(batch(9)[0]))


@pytest.mark.parametrize("importance", ["magnitude", "movement"])
def test_an_average_has_the_models_zeros(importance):
    parts = start(sparsity=0.75, end=4, every=1, importance=importance)
    weight = run(parts, range(5)).block[0].weight
    assert zeros(weight) == 0.75 and torch.equal(weight == 0, parts[1].block[0].weight == 0)


@pytest.mark.parametrize("goal", ["ratio", "sparsity"])
def test_a_resumed_run_ends_with_the_same_average(goal):
    whole = start(**{goal: 0.5}, end=6, every=2)
    run(whole, range(3))
    saved = copy.deepcopy([part.state_dict() for part in whole])
    resumed = start(model=Net(1), **{goal: 0.5}, end=6, every=2)
    for part, state in zip(resumed, saved, strict=True):
        part.load_state_dict(state)
    assert_same_weights(run(resumed, range(3, 8)), run(whole, range(3, 8)))


def test_an_average_rewinds_with_the_model():
    pruner, model, _, average = parts = start(ratio=0.5, start=3, rewind_to=0)
    run(parts, range(2))
    assert not pruner.done and pruner.step() and pruner.done
    assert_same_weights(average.module, model)


def test_a_copy_may_join_later_and_others_stay_whole():
    model, copies = Net(), []
    teacher, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    pruner = GradualPruner(model, EXAMPLE, optimizer=optimizer, ratio=0.5, end=4, copies=copies)
    train(model, optimizer, pruner, range(1))
    copies += [Net(), SimpleNamespace(average=AveragedModel(model.head), model=model)]
    train(model, optimizer, pruner, range(3))
    assert copies[0].head[0].out_features == copies[1].average.module[0].out_features == 10
    assert_same_weights(teacher, Net())


@pytest.mark.parametrize("goal", ["ratio", "sparsity"])
@pytest.mark.filterwarnings("error")
def test_an_average_inside_the_model_follows_its_original(goal):
    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = Net()
            self.ema = ModelEmaV3(self.net, 0.5)

        def forward(self, x):
            return self.net(x)

    def begin(model):
        optimizer = torch.optim.SGD(model.net.parameters(), 0.1)
        pruner = GradualPruner(model, EXAMPLE, optimizer=optimizer, **options)
        return pruner, model, optimizer, model.ema

    options = {goal: 0.5, "end": 4, "every": 1}
    first, second = begin(Module()), begin(Module())
    run(first, range(2), first[1].net)
    for ours, theirs in zip(second, first, strict=True):
        ours.load_state_dict(theirs.state_dict())
    outside = run(start("timm", **options), range(5))
    assert_same_weights(run(second, range(2, 5), second[1].net), outside)
    options = {"keep_params": 0.8}
    with pytest.raises(PrunusError, match="would count the copy"):
        begin(Module())


def test_a_copy_is_rescaled_with_narrower_heads():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))

        def forward(self, x):
            parts = (f(x).unflatten(2, (2, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
            mixed = nn.functional.scaled_dot_product_attention(*parts)
            return self.out(mixed.transpose(1, 2).flatten(2))

    model = Attention()
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters())
    dense = {float(x) for layer in (model.q, model.k) for x in layer.bias.detach()}
    options = {"ratio": 0.5, "kinds": "head_dim", "copies": twin}
    GradualPruner(model, torch.randn(2, 3, 16), optimizer=optimizer, **options).step()
    assert not dense >= {float(x) for layer in (model.q, model.k) for x in layer.bias.detach()}
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: model, "no copy"),
        (lambda model: "ema", "no copy"),
        (lambda model: Net(), "no copy"),
        (lambda model: nn.Sequential(nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 4)), "other shapes"),
    ],
)
def test_an_unfit_copy_is_refused_and_nothing_changes(make, message):
    model, copies = mlp(), [mlp()]
    options = {"optimizer": torch.optim.SGD(model.parameters()), "ratio": 0.5, "copies": copies}
    pruner = GradualPruner(model, torch.zeros(2, 8), **options)
    copies.append(make(model))
    for attempt in (pruner.step, lambda: GradualPruner(model, torch.zeros(2, 8), **options)):
        with pytest.raises(PrunusError, match=message):
            attempt()
    assert model[0].out_features == copies[0][0].out_features == 16
