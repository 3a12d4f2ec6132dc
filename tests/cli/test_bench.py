import json

import pytest
import torch

import prunus
from prunus.cli import main

FACTORIES = """
from torch import nn

def plain():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh())

def hooked():
    model = plain()
    model[0].register_forward_hook(lambda *_: None)
    return model
"""


@pytest.fixture
def bench(tmp_path, capsys):
    (tmp_path / "nets.py").write_text(FACTORIES)

    def run(factory, *arguments):
        with pytest.raises(SystemExit) as stop:
            main(["bench", f"{tmp_path}/nets.py:{factory}", "--seconds", "0", *arguments])
        return stop.value.code, *capsys.readouterr()

    return run


def test_json_holds_both_timings_and_the_error(bench):
    code, out, _ = bench("plain", "--input", "2x3", "--json")
    report = json.loads(out)
    assert code == 0 and report["compiled"] and report["example"] == {"0": [2, 3]}
    assert report["results"]["eager"]["speedup"] == 1
    ours = report["results"]["prunus"]
    assert ours["latency_ms"] > 0 and ours["error"] < 1e-5
    assert set(report) == {"model", "example", "device", "threads", "compiled", "results"}
    assert set(ours) == {"latency_ms", "latency_spread_ms", "speedup", "first_call_s", "error"}


def test_the_table_says_when_nothing_was_compiled(bench):
    code, out, err = bench("hooked", "--input", "2x3")
    assert code == 0 and "Speed-up" in out
    assert "forward hook" in err and "Nothing was compiled" in err


def test_an_input_that_does_not_fit_is_named(bench):
    code, _, err = bench("plain", "--input", "2x5")
    assert code == 1 and "--input" in err


def test_nan_from_the_compiled_model_is_the_largest_error(bench, monkeypatch):
    def spoiled(model):
        fast = real(model)
        fast.register_forward_hook(lambda _, args, output: output * torch.nan)
        return fast

    real = prunus.compile
    monkeypatch.setattr(prunus, "compile", spoiled)
    _, out, _ = bench("plain", "--input", "2x3", "--json")
    assert json.loads(out)["results"]["prunus"]["error"] > 1e300
