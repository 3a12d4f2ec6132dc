"""drop_blocks(refit=True), and what the ranking costs."""

import copy

import pytest
import torch
from calibration_support import batches, error, mlp, same_state
from corpus import CASES
from torch import nn

import prunus
from prunus.cuts.depth import ranking


class Residual(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def forward(self, x):
        return x + self.branch(x)


class Scaled(nn.Module):
    """Channels last inside, a layer scale, and the sum in place."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)
        self.scale = nn.Parameter(torch.linspace(0.3, 2, 8))

    def forward(self, x):
        y = self.down(self.up(x.permute(0, 2, 3, 1)).relu()) * self.scale
        y = y.permute(0, 3, 1, 2)
        y += x
        return y


def convolutional():
    norm = nn.BatchNorm2d(8)
    norm.running_var.uniform_(0.1, 2)
    return Residual(nn.Sequential(nn.Conv2d(8, 32, 1), nn.ReLU(), nn.Conv2d(32, 8, 1), norm))


def stack(depth):
    return nn.Sequential(*(Residual(mlp(8, 32, 8, seed=seed)) for seed in range(depth))).eval()


def dropped(dense, data, **options):
    model = copy.deepcopy(dense)
    return model, prunus.drop_blocks(model, data[0], data=data, **options)


@pytest.mark.parametrize("name", ["0", "1", "2"])
@pytest.mark.parametrize("block", [convolutional, Scaled])
def test_the_stream_meets_the_dense_one_again(block, name):
    torch.manual_seed(0)
    dense = nn.Sequential(block(), block(), block()).eval()
    data, fresh = batches(8, 8, 6, 6, count=8), batches(8, 8, 6, 6, seed=9)[0]
    plain, _ = dropped(dense, data, names=name)
    model, report = dropped(dense, data, names=name, refit=True)
    assert error(model, dense, fresh) < 0.65 * error(plain, dense, fresh)
    assert model.state_dict().keys() == plain.state_dict().keys() and not report.notes


@pytest.mark.parametrize("name", ["transformers/llama", "transformers/gpt2"])
def test_a_language_model_comes_nearer_and_its_layers_can_be_tuned(name):
    dense = CASES[name]().model.eval()
    data = list(torch.randint(3, 60, (9, 4, 16), generator=torch.Generator().manual_seed(0)))
    options = [{}, {"refit": True}, {"effort": "high"}]
    cuts = [dropped(dense, data[1:], ratio=0.5, whole_layers=True, **each) for each in options]
    plain, refitted, tuned = (error(model, dense, data[0]) for model, _ in cuts)
    assert tuned <= refitted < plain
    assert not cuts[2][1].notes


@pytest.mark.parametrize("windows", [8, 160])
def test_with_enough_tokens_the_norms_and_biases_are_tuned_too(windows):
    dense = CASES["transformers/llama"]().model.eval().requires_grad_(False)
    ids = torch.randint(3, 60, (windows, 32), generator=torch.Generator().manual_seed(0))
    options = dict(ratio=0.5, whole_layers=True, refit=True)
    (quick, before), (normal, after) = (
        dropped(dense, ids.split(4), effort=effort, **options) for effort in ("quick", "normal")
    )
    pairs = zip(quick.parameters(), normal.parameters(), strict=True)
    changed = {ours.dim() for ours, theirs in pairs if not torch.equal(ours, theirs)}
    assert changed == ({1} if windows == 160 else set())
    assert (after.quality.distance < before.quality.distance) == (windows == 160)
    assert not any(each.requires_grad or each.grad is not None for each in normal.parameters())


def test_an_interrupted_refit_changes_nothing():
    def progress(stage, done, total):
        if (stage, done) == ("Tuning block by block", 1):
            raise KeyboardInterrupt

    model, data = stack(3), batches(32, 8)
    with pytest.raises(KeyboardInterrupt):
        prunus.drop_blocks(model, data[0], names="0", data=data, effort="high", progress=progress)
    assert same_state(model, stack(3))
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    assert torch.equal(model(data[0]), stack(3)(data[0]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"refit": True}, "needs data"),
        ({"refit": "bias"}, "True or False"),
        ({"effort": "hihg"}, "high"),
        ({"effort": "high", "refit": False}, "Leave out one"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.drop_blocks(stack(2), torch.ones(2, 8), names="0", **options)


def test_a_deep_model_takes_no_more_trials_and_its_idle_blocks_are_found(monkeypatch):
    trials, distance = [], ranking._DropTrial.distance
    monkeypatch.setattr(ranking._DropTrial, "distance", lambda *a: trials.append(1) or distance(*a))
    dense, idle = stack(60), range(1, 60, 3)
    with torch.no_grad():
        for index, block in enumerate(dense):
            for parameter in block.branch[2].parameters():
                parameter *= 1e-3 if index in idle else 0.3
    _, report = dropped(dense, batches(16, 8, count=2), ratio=1 / 3)
    assert sorted(report.plan.dropped) == sorted(f"{index}.branch" for index in idle)
    assert len(trials) <= ranking.FIRST_TRIALS + ranking.LATER_TRIALS
