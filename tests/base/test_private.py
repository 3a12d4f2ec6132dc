"""What prunus relies on in torch's private APIs, and what happens if one has moved."""

import pytest
import torch
from training_support import assert_same_weights, mlp

import prunus
from prunus.base import private

aten = torch.ops.aten


def test_a_dispatch_mode_below_autograd_sees_linear_whole():
    class Names(private.DispatchMode):
        def dispatch(self, func, args, kwargs):
            seen.append(private.schema(func).name)
            return func(*args, **kwargs)

    seen, x = [], torch.ones(2, 2)
    with torch.no_grad(), private.below_autograd(), Names():
        torch.nn.functional.linear(x, x)
    assert seen == ["aten::linear"]


def test_operators():
    assert private.as_overload(aten.relu) is aten.relu.default
    assert private.as_overload(torch.relu) is None
    assert private.overload_name(aten.add.Tensor) == "Tensor"
    assert private.schema(aten.add_.Tensor).is_mutable


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_storages_and_views(device):
    x, y = torch.ones(4, device=device), torch.ones(4, device=device)
    assert private.storage_id(x[1:]) == private.storage_id(x) != private.storage_id(y)
    assert private.view_base(x[1:]) is x


def test_versions_and_products_in_place():
    x = torch.ones(2)
    before = private.version(x)
    private.multiply_each([x], [torch.tensor([2.0, 0.0])])
    assert x.tolist() == [2, 0] and private.version(x) > before
    private.set_version(x, before)
    assert private.version(x) == before


def test_the_base_classes_of_layers():
    norm = torch.nn.BatchNorm1d(2, affine=False)
    assert isinstance(norm, private.BatchNorm) and isinstance(norm, private.Norm)
    assert issubclass(torch.nn.ConvTranspose1d, private.TransposedConvolution)
    assert issubclass(private.TransposedConvolution, private.Convolution)
    assert {"weight", "running_mean"} <= private.registered_tensors(norm).keys()


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch._C, "_AutoDispatchBelowAutograd"), (torch._C._autograd, "_unsafe_set_version_counter")],
)
def test_a_moved_api_is_named_and_nothing_changes(monkeypatch, owner, name):
    model = mlp()
    monkeypatch.delattr(owner, name)
    with pytest.raises(prunus.PrunusError, match=name):
        prunus.prune(model, torch.ones(1, 8), ratio=0.5)
    assert_same_weights(model, mlp())
