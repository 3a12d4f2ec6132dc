"""Which channels are free, and what moving outliers along them gains."""

import copy

import pytest
import quantization_support as support
import torch
from quantization_support import batches, error, output, tokens
from torch import nn

import prunus
from prunus.quantization.channels import find_channels


def changed_by_random_factors(model, x):
    """The tensors that free channels touch. Any factors on those must leave the output alone."""
    tensors, before = dict(model.named_parameters()), output(model, x)
    channels = find_channels(prunus.analyze(model, x).findings.tape, tensors, ())
    factors = torch.rand(len(channels.is_free)).add(0.5).where(channels.is_free, 1)
    changed = set()
    for side, power in ((channels.makers, 1), (channels.users, -1)):
        for name, numbers in side.items():
            tensors[name].data *= factors[numbers] ** power
            changed |= {name} if channels.is_free[numbers].any() else set()
    torch.testing.assert_close(output(model, x), before, atol=1e-5, rtol=1e-4)
    return changed


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_decoder_has_free_channels_after_norms_and_in_values_and_gates(attention):
    changed = changed_by_random_factors(support.llama(attn_implementation=attention), tokens())
    layer = {name for name, _ in support.llama().named_parameters() if ".layers." in name}
    assert changed == layer


def test_fused_projections_are_followed_piece_by_piece():
    assert "transformer.h.0.attn.c_proj.weight" in changed_by_random_factors(
        support.gpt2(), tokens()
    )
    changed = changed_by_random_factors(support.encoder(), support.sequences())
    assert {"norm1.bias", "self_attn.in_proj_weight", "self_attn.out_proj.weight"} <= changed


def test_convolutions_are_followed_through_pooling_and_groups():
    changed = changed_by_random_factors(support.convnet(), support.images())
    assert changed == {"1.weight", "1.bias", "4.weight", "4.bias", "6.weight", "6.bias", "8.weight"}


class Between(nn.Module):
    def __init__(self, join, idle=False):
        super().__init__()
        self.first, self.second, self.last = (nn.Linear(64, 64) for _ in range(3))
        self.join, self.idle = join, nn.Linear(64, 64) if idle else None

    def forward(self, x):
        return self.last(self.join(self, self.first(x)).tanh())


@pytest.mark.parametrize(
    ("join", "is_free"),
    [
        (lambda m, h: m.second(h.relu_()), True),
        (lambda m, h: m.second(torch.cat(h.chunk(2, -1)[::-1], -1) / 2), True),
        (lambda m, h: m.second(h.mean(1)), True),
        (lambda m, h: m.second(h.relu()) + m.second(h.abs()), True),
        (lambda m, h: m.second(nn.functional.gelu(h)), False),
        (lambda m, h: m.second(h * h), False),
        (lambda m, h: m.second(h) + h, False),
        (lambda m, h: m.second(h + 1), False),
        (lambda m, h: m.second(h / h.sum(-1, keepdim=True).exp()), False),
        (lambda m, h: m.second(m.second(h)), False),
        (lambda m, h: m.second(h) + m.second.weight.sum(), False),
        (lambda m, h: m.second(h.mT), False),
    ],
)
def test_only_what_lets_a_factor_pass_leaves_a_channel_free(join, is_free):
    changed = changed_by_random_factors(Between(join), torch.randn(2, 64, 64))
    assert ("first.weight" in changed) == is_free


def test_a_layer_that_did_not_run_holds_the_channels_that_it_might_read():
    model = Between(lambda m, h: m.second(h), idle=True)
    assert not changed_by_random_factors(model, support.vectors())


@pytest.mark.parametrize("bits", [8, 4])
def test_moving_outliers_cuts_the_error(bits):
    dense, data, errors = Between(lambda m, h: m.second(h.relu())), batches(support.vectors), {}
    dense.first.weight.data[::16] *= 64
    dense.second.weight.data[:, ::16] /= 64
    options = dict(bits=bits, data=data, only=["first", "second"])
    for move in (False, True):
        model = copy.deepcopy(dense)
        activations = "dynamic" if bits == 8 else "float"
        report = prunus.quantize(
            model, data[0], move_outliers=move, activations=activations, **options
        )
        assert any("Outliers were moved" in note for note in report.notes) == move
        errors[move] = error(model, dense, support.vectors())
    assert errors[True] < 0.6 * errors[False]
