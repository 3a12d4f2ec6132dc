import copy

import pytest
import torch
from torch import nn

import prunus
from prunus.base import widening
from prunus.base.running import Watcher


class Products(Watcher):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def operate(self, func, args, kwargs):
        if func.overloadpacket.__name__ in ("mm", "addmm", "convolution", "convolution_backward"):
            self.dtypes.add(args[0].dtype)
        return func(*args, **kwargs)


def network(dtype):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 32), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(32, 4)).to(dtype), torch.randn(64, 3, 4, 4).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_lacking", [True, False])
def test_products_are_made_in_float32_where_the_processor_lacks_halves(
    dtype, is_lacking, monkeypatch
):
    monkeypatch.setattr(widening, "lacking_dtypes", lambda: [dtype] * is_lacking)
    model, x = network(dtype)
    want = torch.autograd.grad(model(x).sum(), model[0].weight)[0]
    with Products() as seen, widening.widening(model.parameters()):
        got = torch.autograd.grad(model(x).sum(), model[0].weight)[0]
    assert seen.dtypes == {torch.float32 if is_lacking else dtype}
    torch.testing.assert_close(got, want, rtol=0, atol=0.05 * float(want.abs().max()))


def test_a_model_is_pruned_as_well_and_keeps_its_dtype(monkeypatch):
    dense, x = network(torch.bfloat16)
    errors = []
    for lacking in [], [torch.bfloat16]:
        monkeypatch.setattr(widening, "lacking_dtypes", lacking.copy)
        model = copy.deepcopy(dense)
        report = prunus.prune(model, x, keep_macs=0.7, data=x.split(8), effort="high")
        assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
        errors.append(report.quality.after)
    assert errors[1] == pytest.approx(errors[0], rel=0.2)
