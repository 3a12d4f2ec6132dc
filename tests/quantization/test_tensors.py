"""A quantised weight acts as its floating-point value does, under any operator."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from quantization_support import batches, convnet, images, mlp, output, vectors
from torch import nn
from torchao.quantization import Int8Tensor

import prunus
from prunus.base.quantized import Scheme, quantized_parts, round_activation
from prunus.base.rounding import round_weight
from prunus.surgery.quantized_tensors import as_tensor, as_torchao

SCHEMES = [Scheme(8, (1,)), Scheme(8, (0,)), Scheme(4, (1,), 8), Scheme(4, (0,), 32)]
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@settings(deadline=None, max_examples=60, database=None, derandomize=True)
@given(
    shape=st.lists(st.integers(1, 9), min_size=2, max_size=4),
    group_size=st.sampled_from([None, 2, 6, 32]),
    size=st.sampled_from([0, 1e-30, 1, 1e30]),
    data=st.data(),
)
def test_any_weight_is_within_a_step_and_has_its_stated_size(shape, group_size, size, data):
    inputs = data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))
    scheme = Scheme(4 if group_size else 8, tuple(sorted(inputs)), group_size)
    weight = torch.randn(shape) * size
    parts = round_weight(weight, scheme)
    errors = scheme.grouped(scheme.matrix(parts.dequantize() - weight)).abs()
    assert (errors <= parts.scales().abs()[..., None] * (2 if group_size else 0.501)).all()
    assert scheme.limits[0] <= parts.integers().min() <= parts.integers().max() <= scheme.limits[1]
    assert sum(each.nbytes for each in parts.tensors().values()) == scheme.nbytes(shape)


def test_four_bits_are_laid_out_as_documented():
    weight = torch.tensor([[-8.0, 1, 2, 7, -4]])
    parts = round_weight(weight, Scheme(4, (1,), 4))
    assert parts.qdata.tolist() == [[0xA0, 0xF9, 0x80, 0x88]]
    assert parts.scales().tolist() == [[1, 0.5]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_operators_see_the_value(scheme, mode):
    parts = round_weight(torch.randn(12, 12), scheme)
    weight, x, ids = as_tensor(parts), torch.randn(3, 5, 12), torch.tensor([[3, 0], [11, 3]])
    uses = [
        lambda w: F.linear(x, w, x[0, 0]),
        lambda w: F.linear(x.transpose(0, 1), weight=w),
        lambda w: x @ w.T + x @ w,
        lambda w: w @ x.mT,
        lambda w: torch.addmm(x[0], x[1], w, alpha=2),
        lambda w: torch.einsum("bti,oi->bto", x, w),
        lambda w: F.embedding(ids, w),
        lambda w: F.embedding_bag(ids, w),
        lambda w: torch.cat([w[2:9:2], w[ids[0]], w[-1][None], w[:, 3][None], w[x[0, 0] > 0]]),
        lambda w: w[:0],
        lambda w: torch.stack(w.chunk(3)).flatten(1),
        lambda w: w.to(torch.float64) * w.contiguous().detach().norm(),
        lambda w: F.conv1d(x.mT, w[..., None]),
    ]
    with mode():
        for use in uses:
            torch.testing.assert_close(use(weight), use(parts.dequantize()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_every_form_of_a_linear_layer_rounds_its_input_as_torchao_does(mode):
    parts = round_weight(torch.randn(16, 24), Scheme(8, (1,), None, "dynamic"))
    weight, x = as_tensor(parts), torch.randn(5, 3, 24).transpose(0, 1)
    want = F.linear(round_activation(x), parts.dequantize())
    assert isinstance(weight, Int8Tensor)
    assert (want - F.linear(x, parts.dequantize())).abs().max() > 1e-2
    with mode():
        flat = torch.addmm(torch.zeros(16), x.flatten(0, 1), weight.t()).view_as(want)
        for got in (F.linear(x, weight), x @ weight.T, flat, F.linear(x, as_torchao(parts))):
            torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
        assert F.linear(x[:0], weight).shape == (0, 5, 16)


@pytest.mark.parametrize("mode", MODES)
def test_a_convolution_rounds_its_input_on_the_stored_grid(mode):
    model, x = convnet()[:1], images()
    prunus.quantize(model, x, data=batches(images))
    parts = quantized_parts(model[0].weight)
    grid = float(parts.act_quant_scale), int(parts.act_quant_zero_point)
    rounded = torch.fake_quantize_per_tensor_affine(2 * x, *grid, -128, 127)
    with mode():
        torch.testing.assert_close(model(2 * x), F.conv2d(rounded, parts.dequantize(), padding=1))


@pytest.mark.parametrize("bits", [8, 4])
def test_a_model_can_be_copied_cast_and_pickled(bits):
    model, x = mlp(), vectors()
    prunus.quantize(model, x, bits=bits, data=batches(vectors))
    want, file = output(model, x), io.BytesIO()
    torch.save(model.state_dict(), file)
    clone = copy.deepcopy(model)
    clone.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(output(clone, x), want)
    half = output(clone.bfloat16(), x.bfloat16())
    assert quantized_parts(clone[0].weight).dtype == half.dtype == torch.bfloat16
    with torch.autocast("cpu"):
        mixed = output(model, x)
    for got in (half, mixed):
        torch.testing.assert_close(got.float(), want, atol=0.02, rtol=0.05)


@pytest.mark.parametrize("bits", [8, 4])
def test_gradients_pass_through_to_the_input(bits):
    model, x = nn.Sequential(nn.Linear(64, 16)), vectors().requires_grad_()
    prunus.quantize(model, x, bits=bits, data=batches(vectors))
    model(x).sum().backward()
    torch.testing.assert_close(x.grad[0], model[0].weight.dequantize().sum(0))


@pytest.mark.parametrize("options", [{}, {"activations": "dynamic"}])
def test_load_state_dict_takes_another_quantised_model_exactly(options):
    model, other, x = mlp(), mlp(), vectors()
    prunus.quantize(model, x)
    prunus.quantize(other, x, **options)
    model.load_state_dict(other.state_dict())
    assert torch.equal(output(model, x), output(other, x))


def test_load_state_dict_rounds_floating_point_values_and_says_so():
    model, other, x = mlp(), mlp(), vectors()
    prunus.quantize(model, x, bits=4)
    with pytest.warns(UserWarning, match="rounded without data"):
        model.load_state_dict(other.state_dict())
    prunus.quantize(other, x, bits=4)
    assert torch.equal(output(model, x), output(other, x))


def test_edits_in_place_are_refused():
    model = mlp()
    prunus.quantize(model, vectors())
    weight = model[0].weight
    for edit in (lambda: weight.data.add_(1), lambda: weight.__setitem__(0, 1), weight.t().zero_):
        with pytest.raises(prunus.PrunusError, match="cannot be edited"):
            edit()
