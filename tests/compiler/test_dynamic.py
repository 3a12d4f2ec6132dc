"""Sizes and floats that change become inputs of the graph."""

import math

import pytest
import torch
from compiler_support import Function, Net, assert_close, assert_follows, images, operators
from torch import nn

import prunus
from prunus.compiler import expressions


def test_a_second_shape_makes_one_graph_for_all_with_the_same_kernels():
    model = Net()
    fast = prunus.compile(model)
    assert_follows(fast, model, images(2, 6))
    kernels = [name for name in operators(fast) if name.startswith("prunus.")]
    for batch, size in (3, 7), (5, 4), (2, 9):
        assert_follows(fast, model, images(batch, size))
    assert fast.compilations == 2
    assert [name for name in operators(fast) if name.startswith("prunus.")] == kernels


def test_tokens_vary_in_batch_and_length_as_soon_as_in_either():
    model = Function(lambda m, ids: m.words(ids).mean(1), words=nn.Embedding(5, 3))
    fast = prunus.compile(model)
    for shape in (1, 4), (2, 4), (3, 9), (1, 7), (4, 2), (1, 3):
        assert_follows(fast, model, torch.randint(5, shape))
    assert fast.compilations == 3


def test_without_dynamic_shapes_each_has_its_graph():
    fast = prunus.compile(nn.ReLU().eval(), dynamic=False)
    for size in 2, 3, 4:
        fast(torch.ones(size))
    assert fast.compilations == 3


def test_a_size_may_be_returned_and_may_scale():
    model = Function(lambda m, x: (x / x.shape[0] ** 0.5, x[: x.shape[0] // 2], x.shape[0] + 1))
    fast = prunus.compile(model)
    for size in 4, 6, 9:
        assert assert_follows(fast, model, torch.randn(size))[2] == size + 1
    assert fast.compilations == 2


AS_INPUT = {
    "product": lambda x, s: x * s + s * x,
    "arithmetic first": lambda x, s: (1 - s) * x + x / (2 * s + 1) - (-s),
    "in place": lambda x, s: x.clone().mul_(s),
    "class and bounds": lambda x, s: x * s if isinstance(s, float) and 0 < s < 1 else x,
    "truth": lambda x, s: x * s if s else x,
    "integers": lambda x, s: (x * 9).long() * s,
    "no dimensions": lambda x, s: x.sum().half() * s,
    "filled": lambda x, s: x * torch.full([3], s) + torch.tensor([s]) + torch.tensor(s),
}
AS_CONSTANT = {
    "math": lambda x, s: x * math.sqrt(s),
    "power": lambda x, s: x * s**2,
    "setting": lambda x, s: nn.functional.leaky_relu(x, s),
    "rounded": lambda x, s: x[: int(s * 4)],
    "text": lambda x, s: x * float(f"{s:.1f}"),
    "exact type": lambda x, s: x * s if type(s) is float else x,
    "branch": lambda x, s: x if s > 0.6 else -x * s,
}


@pytest.mark.parametrize("use", AS_INPUT | AS_CONSTANT)
def test_a_float_argument_that_changes(use):
    function = (AS_INPUT | AS_CONSTANT)[use]
    model, x = Function(lambda m, x, s: function(x, s)), torch.randn(3)
    fast = prunus.compile(model)
    for strength in 0.875, 0.25, 0.5, 0.75:
        assert_follows(fast, model, x, strength)
    assert use in AS_CONSTANT or fast.compilations == 2


def test_a_float_attribute_that_changes_keeps_to_its_branch():
    def forward(m, x):
        return x if m.scale[0] == 0 else x + m.scale[0] * m.layer(x)

    model, x = Function(forward, layer=nn.Linear(3, 3), scale=[1.0]), torch.randn(2, 3)
    fast = prunus.compile(model)
    for scale, count in (1.0, 1), (0.3, 2), (0.7, 2), (0.0, 3), (1.0, 3):
        model.scale[0] = scale
        assert_follows(fast, model, x)
        assert fast.compilations == count


def test_a_model_that_never_repeats_itself_runs_eagerly_until_it_does():
    model, x = Function(lambda m, x: x * m.step, step=0), torch.ones(2)
    fast = prunus.compile(model)
    with pytest.warns(UserWarning, match="graph of its own"):
        for model.step in range(20):
            assert_close(fast(x), model(x))
    assert fast.compilations == 12
    assert_follows(fast, model, x)
    assert fast.compilations == 13


@pytest.mark.parametrize("text", ["n.__class__", "open('x')", "[a for a in n]", "(lambda: 1)()"])
def test_an_expression_is_only_arithmetic(text):
    with pytest.raises(ValueError, match="not arithmetic"):
        expressions.all_of([text])
