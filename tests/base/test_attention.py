import copy
import itertools

import identities
import pytest
import torch
from torch import nn

import prunus
from prunus.base.attention import MultiheadAttention


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True},
        {"bias": False},
        {"kdim": 6, "vdim": 10},
        {"add_bias_kv": True, "add_zero_attn": True},
    ],
)
def test_the_subclass_computes_what_torch_does(options):
    torch.manual_seed(0)
    stock = nn.MultiheadAttention(8, 2, **options).double()
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    ours = copy.deepcopy(stock)
    ours.__class__ = MultiheadAttention
    for batch, masked, need, average in itertools.product([(3,), ()], *[[True, False]] * 3):
        sizes = (4, 8), (5, stock.kdim), (5, stock.vdim)
        inputs = [torch.randn(*batch, *size).double() for size in sizes]
        inputs = [x.transpose(0, 1) if batch and not stock.batch_first else x for x in inputs]
        kwargs = dict(need_weights=need, average_attn_weights=average)
        if masked:
            kwargs["key_padding_mask"] = (torch.arange(5) > 3).expand(*batch, 5)
            kwargs["attn_mask"] = (torch.rand(6 if batch else 2, 4, 5) > 0.5) & (
                torch.arange(5) > 0
            )
        torch.testing.assert_close(ours(*inputs, **kwargs), stock(*inputs, **kwargs))


@pytest.mark.filterwarnings("ignore:.*nested")
@torch.no_grad()
def test_a_transformer_loses_heads_and_keeps_its_width_and_keys():
    torch.manual_seed(0)
    model = nn.Transformer(16, 4, 2, 1, 24, batch_first=True).eval()
    padding = torch.arange(5) > torch.tensor([[4], [2]])
    masks = dict(src_key_padding_mask=padding, memory_key_padding_mask=padding)
    call = prunus.Inputs(torch.randn(2, 5, 16), torch.randn(2, 3, 16), **masks)
    analysis = prunus.analyze(model, call.args)
    plan = analysis.plan(ratio=0.5, kinds=["heads"])
    want, keys = (
        call(identities.zeroed(model, analysis.groups, plan.keep)),
        list(model.state_dict()),
    )
    plan.apply(model)
    attention = model.encoder.layers[1].self_attn
    assert (attention.num_heads, attention.in_proj_weight.shape) == (2, (24, 16))
    assert list(model.state_dict()) == keys
    torch.testing.assert_close(call(model), want)
    prunus.prune(model, call, ratio=0.5, kinds=["heads"])
    assert attention.num_heads == 1


@torch.no_grad()
def test_an_encoder_with_an_odd_number_of_heads_takes_padded_batches():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 8, batch_first=True), 1)
    model, x = (
        nn.Sequential(nn.Linear(3, 16), encoder, nn.Linear(16, 2)).eval(),
        torch.randn(2, 5, 3),
    )
    prunus.prune(model, x, ratio=0.25, kinds=["residual", "heads"])
    padding = torch.arange(5) > torch.tensor([[4], [2]])
    assert encoder(model[0](x), src_key_padding_mask=padding).shape == (2, 5, 12)
