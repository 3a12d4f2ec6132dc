"""keep_params, keep_macs and speedup."""

import json
import random
import re

import pytest
import torch
from calibration_support import batches, error, mlp, pruned, same_state
from corpus import CASES
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import prunus
from prunus.base.state import count_parameters
from prunus.cli import main
from prunus.cuts.plan.plan import Speedup
from prunus.cuts.width import latency, speed


def flops(model, call):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # noqa: SIM117
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            call(model)
    return counter.get_total_flops()


@pytest.mark.parametrize("option", ["keep_params", "keep_macs"])
@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("transformers/llama", None),
        ("transformers/gpt2", ["hidden", "heads", "residual"]),
        ("pattern/c2f_chunk", None),
        ("pattern/grouped_conv", None),
    ],
)
def test_lands_within_two_percent_under(name, kinds, option):
    case = CASES[name]()
    call = prunus.Inputs(*case.args, **case.kwargs)
    model, _ = pruned(case.model, [call], data=None, kinds=kinds, **{option: 0.6})
    size = count_parameters if option == "keep_params" else lambda each: flops(each, call)
    assert 0.6 * 0.98 <= size(model) / size(case.model) <= 0.6


def test_default_rounding_gives_way_to_the_budget_but_round_to_does_not():
    dense, data = mlp(6, 64, 3), batches(2, 6)
    assert pruned(dense, data, keep_macs=0.7)[0][0].out_features == 44
    assert pruned(dense, data, keep_macs=0.7, round_to=8)[0][0].out_features == 40


class TwoBranches(nn.Module):
    """The branch with the large weights and activations hardly reaches the output."""

    def __init__(self):
        super().__init__()
        self.faint, self.vital = mlp(24, 32, 8, seed=0), mlp(24, 32, 8, seed=1)
        with torch.no_grad():
            self.faint[0].weight *= 30

    def forward(self, x):
        return torch.cat([1e-4 * self.faint(x), self.vital(x)], dim=1)


@pytest.mark.parametrize("importance", [None, "l2", "activation", "hessian"])
def test_the_budget_follows_the_effect_on_the_output(importance):
    dense, data = TwoBranches(), batches(64, 24)
    model, report = pruned(dense, data, keep_macs=0.6, importance=importance)
    assert list(report.plan.keep) == ["faint.0"]
    assert error(model, dense, data[0]) < 0.1 * error(
        pruned(dense, data, ratio=0.4)[0], dense, data[0]
    )


def test_a_branch_that_the_data_never_takes_is_not_taken_for_worthless():
    model, x = nn.ModuleList([mlp(24, 32, 8), mlp(24, 32, 8, seed=1)]), batches(64, 24)[0]
    first, second = (lambda m: m[0](x)), (lambda m: m[1](x))
    report = prunus.prune(model, first, more_examples=[second], keep_params=0.6, data=[first])
    assert model[1][0].out_features > 10 and "shows no effect: 1.0" in report.notes[0]


def test_max_ratio_holds_for_each_group():
    dense, data = TwoBranches(), batches(64, 24)
    model, _ = pruned(dense, data, keep_macs=0.625, max_ratio=0.5)
    assert (model.faint[0].out_features, model.vital[0].out_features) == (16, 24)
    model, _ = pruned(dense, data, keep_macs=0.625, max_ratio={"faint": 0.25})
    assert (model.faint[0].out_features, model.vital[0].out_features) == (24, 16)


@pytest.mark.parametrize("option", ["keep_params", "keep_macs"])
def test_an_unreachable_budget_names_one_that_works(option):
    model, x = mlp(6, 32, 32, 3), torch.ones(1, 6)
    with pytest.raises(prunus.PrunusError, match="cannot be reached") as caught:
        prunus.prune(model, x, only="0", **{option: 0.1})
    assert same_state(model, mlp(6, 32, 32, 3))
    best = float(re.search(rf"best is {option}=([\d.]+\d)", str(caught.value))[1])
    prunus.prune(model, x, only="0", **{option: best})
    assert model[0].out_features == 4


def test_a_uniform_budget_is_one_that_the_config_states():
    case = CASES["transformers/llama"]()
    call = prunus.Inputs(*case.args, **case.kwargs)
    model, report = pruned(case.model, [call], keep_params=0.8, uniform=True)
    assert count_parameters(type(model)(model.config)) == report.params_after
    assert 0.78 < report.params_after / report.params_before <= 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say how much"),
        ({"ratio": 0.5, "keep_macs": 0.5}, "not ratio and keep_macs"),
        ({"keep_params": 50}, "share to keep"),
        ({"keep_macs": float("nan")}, "share to keep"),
        ({"speedup": 0.5}, "above 1"),
        ({"keep_macs": 0.5, "max_ratio": 1}, "max_ratio"),
        ({"keep_macs": 0.5, "kinds": "heads"}, "Nothing is selected"),
    ],
)
def test_bad_goals(options, message):
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.prune(mlp(6, 16, 3), torch.ones(1, 6), **options)


@pytest.fixture
def device(monkeypatch):
    """A machine on which a fifth of the time is overhead and the rest grows as a root of size."""

    def measure(dense, model, findings):
        seconds = 0.2 + 0.8 * (count_parameters(model) / count_parameters(dense)) ** 0.5
        return Speedup(1 / seconds, 0.01, 1, seconds)

    monkeypatch.setattr(speed, "measure_speedup", measure)
    monkeypatch.setattr("prunus.cuts.width.steps.measure_speedup", measure)
    return measure


@pytest.mark.parametrize("steps", [1, 2])
def test_speedup_follows_what_is_measured(device, steps):
    dense = mlp(32, 256, 256, 256, 8)
    model, report = pruned(dense, batches(256, 32), data=None, speedup=1.6, steps=steps)
    assert report.speedup == device(dense, model, None)
    assert report.speedup.factor == pytest.approx(1.6, rel=0.1)
    assert report.to_dict()["speedup"]["spread"] == 0.01 and "Measured speed-up" in str(report)


@pytest.mark.parametrize("seed", range(12))
def test_speedup_survives_disturbed_timings_of_layers(device, monkeypatch, seed):
    def seconds(bench, node, shapes):
        size = sum(torch.Size(shape).numel() for shape in shapes.values())
        return (size + 20_000) * generator.choice([1, 1, 1, 5])

    generator = random.Random(seed)
    monkeypatch.setattr(latency._Bench, "_run", seconds)
    report = prunus.prune(mlp(32, 256, 256, 8), torch.ones(4, 32), speedup=1.6, round_to=16)
    assert report.speedup.factor == pytest.approx(1.6, rel=0.1)


def test_the_speedup_of_a_compiled_model_is_measured_compiled(device, monkeypatch):
    def measure(dense, model, findings):
        for each in dense, model:
            findings.tape.runs[0].call(each)
            assert each.compilations == 1
        return device(dense, model, findings)

    monkeypatch.setattr(speed, "measure_speedup", measure)
    monkeypatch.setattr("prunus.cuts.width.steps.measure_speedup", measure)
    model, x = mlp(32, 256, 256, 8).eval(), torch.randn(4, 32)
    fast = prunus.compile(model, codegen=False)
    fast(x)
    assert prunus.prune(fast, x, speedup=1.6).speedup.factor == pytest.approx(1.6, rel=0.1)
    assert model[0].out_features < 256 and model[0].out_features % 16 == 0
    torch.testing.assert_close(fast(x), model(x))


def test_an_unreachable_speedup_is_refused_with_the_measured_best(monkeypatch):
    monkeypatch.setattr(speed, "SECONDS", 0)
    model = mlp(6, 16, 3)
    with pytest.raises(prunus.PrunusError, match=r"the speed-up is \d+\.\d\d"):
        prunus.prune(model, torch.ones(1, 6), speedup=1e6)
    assert same_state(model, mlp(6, 16, 3))


FACTORY = """
import torch
def model():
    layers = torch.nn.Linear(4, 40), torch.nn.ReLU(), torch.nn.Linear(40, 3)
    return torch.nn.Sequential(*layers), torch.randn(2, 4)
def data():
    return [torch.randn(8, 4)] * 2
"""


@pytest.mark.parametrize(
    ("flags", "result"),
    [
        ("--keep-macs 50% --refit Bias --steps 2 --importance fisher", 20),
        ("--keep-params 0,51 --max-memory 1", 20),
        ("--ratio 0.25 --global-ranking --reestimate-bn", 30),
        ("--keep-macs 0.5 --max-ratio 25%", "best is keep_macs=0.75"),
        ("--ratio 0.5 --speedup 2x", "only one"),
        ("--speedup fast", "not a factor"),
    ],
)
def test_command_line(flags, result, tmp_path, capsys):
    (code := tmp_path / "mine.py").write_text(FACTORY)
    arguments = [f"{code}:model", "--data", f"{code}:data", "--out", str(tmp_path / "out")]
    with pytest.raises(SystemExit):
        main(["prune", *arguments, "--json", *flags.split()])
    out, err = capsys.readouterr()
    if isinstance(result, str):
        assert result in " ".join(err.split())
    else:
        assert json.loads(out)["groups"][0]["kept"] == result
