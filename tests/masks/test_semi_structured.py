"""Compression of 2:4 weights. Only the refusals can run without a GPU."""

import copy

import pytest
import torch
from torch import nn

import prunus

SUPPORTED = (
    torch.cuda.is_available()
    and torch.cuda.get_device_capability() >= (8, 0)
    and torch.backends.cusparselt.is_available()
)


@pytest.mark.parametrize(
    ("width", "dtype", "pattern", "message"),
    [
        (32, torch.float16, "unstructured", "No nn.Linear has 2:4 zeros"),
        (24, torch.float16, "2:4", "multiples of 16"),
        (32, torch.float32, "2:4", "float16 or bfloat16"),
        (32, torch.bfloat16, "2:4", "CUDA GPU"),
    ],
)
def test_refusals(width, dtype, pattern, message):
    model = nn.Sequential(nn.Linear(width, 32, dtype=dtype))
    prunus.sparsify(model, sparsity=0.5, pattern=pattern)
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.to_semi_structured(model)
    assert type(model[0].weight) is nn.Parameter


@pytest.mark.skipif(not SUPPORTED, reason="needs a GPU with sparse tensor cores, and cuSPARSELt")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_compressed_layers_equal_the_masked_ones(dtype):
    layers = nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128, bias=False), nn.Linear(128, 10)
    model = nn.Sequential(*layers).to("cuda", dtype)
    prunus.sparsify(model, pattern="2:4")
    masked = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="3: its widths"):
        assert prunus.to_semi_structured(model) == ["0", "2"]
    assert isinstance(model[0].weight, torch.sparse.SparseSemiStructuredTensor)
    x = torch.randn(7, 3, 128, device="cuda", dtype=dtype).transpose(0, 1)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            torch.testing.assert_close(model(x), masked(x), atol=2e-2, rtol=2e-2)
