"""Operators and forms of model that users bring."""

import copy

import identities
import pytest
import torch
import torch.ao.quantization as ao
import torch.nn.functional as F
from torch import nn

import prunus


class Between(nn.Module):
    def __init__(self, middle, *layers):
        super().__init__()
        self.middle, self.layers = middle, nn.ModuleList(layers)

    def forward(self, x, *more):
        return self.middle(*self.layers, x, *more)


def halved(model, example, other, share=0.45, tolerance=2e-3, **options):
    other = prunus.Inputs(*other) if isinstance(other, tuple) else prunus.Inputs(other)
    analysis = prunus.analyze(model, example)
    identities.check_permutation(model, analysis.groups, other, tolerance)
    identities.check_zeroing(model, analysis, other, tolerance)
    dense = copy.deepcopy(model)
    report = prunus.prune(model, example, ratio=0.5, **options)
    assert report.params_after < share * report.params_before and len(report.notes) == 1
    identities.check_abilities(dense, model, [other])
    return report


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fused", [0, 1])
def test_quantisation_aware_training_of_torch(fused):
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 4, 1)
    model, x = nn.Sequential(ao.QuantStub(), *layers, ao.DeQuantStub()), torch.randn(2, 3, 9, 9)
    model.qconfig = ao.get_default_qat_qconfig("x86", fused)
    ao.prepare_qat(model, inplace=True)(x)
    scales = model[3].weight_fake_quant.scale.clone()
    kept = prunus.prune(model, x, ratio=0.5).plan.keep["3"]
    assert len(kept) == 16 and torch.equal(model[3].weight_fake_quant.scale, scales[kept])
    model(x).sum().backward()
    assert ao.convert(model.eval())(x).shape == (2, 4, 5, 5)


@pytest.mark.parametrize("in_groups", [False, True])
def test_quantisation_aware_training_of_torchao(in_groups):
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig as Rounding
    from torchao.quantization.qat import QATConfig

    layers = nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)
    model = nn.Sequential(*layers)
    tokens = Rounding(torch.int8, "per_token", is_symmetric=False)
    weights = (
        Rounding(torch.int4, group_size=16) if in_groups else Rounding(torch.int8, "per_channel")
    )
    quantize_(model, QATConfig(activation_config=tokens, weight_config=weights, step="prepare"))
    halved(model, torch.randn(3, 32), torch.randn(5, 32), tolerance=2e-2)


@pytest.mark.parametrize(("groups", "offsets"), [(1, 1), (2, 1), (1, 2), (2, 4)])
def test_deformable_convolution(groups, offsets):
    from torchvision.ops import DeformConv2d

    def middle(stem, where, deform, head, x):
        x = stem(x).relu()
        offset, mask = where(x).split([18 * offsets, 9 * offsets], 1)
        return head(deform(x, offset, mask.sigmoid()).relu())

    deform = DeformConv2d(32, 256, 3, padding=1, groups=groups, bias=groups == 1)
    layers = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 27 * offsets, 1), deform, nn.Conv2d(256, 5, 1)
    halved(Between(middle, *layers), torch.randn(1, 3, 7, 7), torch.randn(2, 3, 8, 8))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("product", [torch.sparse.mm, torch.spmm, torch.matmul])
def test_sparse_products(product, layout):
    def middle(a, b, out, x, edges):
        return out(product(edges, b(product(edges, a(x)).relu())).relu())

    def graph(nodes):
        return torch.randn(nodes, 12), torch.rand(nodes, nodes).round().to_sparse(layout=layout)

    model = Between(middle, nn.Linear(12, 64), nn.Linear(64, 64), nn.Linear(64, 3))
    halved(model, graph(20), graph(31))


def windows(a, b, x, literal=False):
    h = a(x)
    batch, length, width = h.shape
    strides = (length * 16, 16, 16, 1) if literal else (h.stride(0), h.stride(1), *h.stride()[1:])
    return b(h.as_strided((batch, length - 2, 3, width), strides).amax(2))


def test_strided_windows():
    model = Between(windows, nn.Linear(6, 16), nn.Linear(16, 4))
    halved(model, torch.randn(2, 7, 6), torch.randn(3, 9, 6), share=0.55)


def test_literal_strides_freeze_the_width():
    model = Between(windows, nn.Linear(6, 16), nn.Linear(16, 4))
    assert not prunus.analyze(model, (torch.randn(2, 7, 6), True)).groups


def test_sliding_window_attention_loses_heads():
    from transformers import LongformerConfig, LongformerForMaskedLM

    def inputs(length):
        first = F.one_hot(torch.tensor([0, 1]), length)
        return dict(input_ids=torch.randint(3, 60, (2, length)), global_attention_mask=first)

    sizes = dict(vocab_size=64, hidden_size=32, num_hidden_layers=1, intermediate_size=48)
    model = LongformerForMaskedLM(
        LongformerConfig(**sizes, num_attention_heads=4, attention_window=4)
    )
    groups, longer = prunus.analyze(model.eval(), inputs(12)).groups, prunus.Inputs(**inputs(20))
    identities.check_permutation(model, groups, longer)
    prunus.prune(model, inputs(12), ratio=0.5, kinds=identities.WIDTHS)
    assert model.longformer.encoder.layer[0].attention.self.num_heads == 2
    assert longer(model).logits.shape == (2, 20, 64)


def test_placeholders_beside_weights_are_cut_with_them():
    from transformers import IBertConfig, IBertModel

    sizes = dict(vocab_size=64, hidden_size=32, num_hidden_layers=1, intermediate_size=48)
    model = IBertModel(IBertConfig(**sizes, num_attention_heads=4)).eval()
    halved(model, torch.randint(60, (2, 7)), torch.randint(60, (1, 9)), share=0.9)
    layer = model.encoder.layer[0].intermediate.dense
    assert layer.weight_integer.shape == layer.weight.shape == (24, 32)


def test_a_whole_shape_as_an_argument():
    def middle(first, mid, last, x):
        x = first(x).relu()
        small, where = F.max_pool2d(x, 2, return_indices=True)
        return last(F.max_unpool2d(mid(small).relu(), where, 2, output_size=x.size()))

    layers = nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 9, 1)
    halved(Between(middle, *layers), torch.randn(1, 1, 8, 8), torch.randn(2, 1, 11, 11))


@pytest.mark.parametrize("kinds", [None, "hidden", "residual"])
def test_a_sum_with_no_shortcut_is_hidden_and_answers_to_residual(kinds):
    def middle(own, others, out, x):
        return out((own(x) + others(x.flip(0))).tanh())

    model = Between(middle, nn.Linear(12, 64), nn.Linear(12, 64), nn.Linear(64, 3))
    halved(model, torch.randn(5, 12), torch.randn(7, 12), share=0.55, kinds=kinds)


def test_a_sum_with_a_projected_shortcut_is_residual():
    def middle(short, a, b, out, x):
        return out((short(x) + b(a(x).relu())).tanh())

    layers = nn.Linear(12, 32), nn.Linear(12, 8), nn.Linear(8, 32), nn.Linear(32, 3)
    groups = prunus.analyze(Between(middle, *layers), torch.randn(5, 12)).groups
    assert {group.size: group.kind for group in groups} == {32: "residual", 8: "hidden"}


@pytest.mark.parametrize(
    "number",
    [
        lambda a, h: h.abs().mean().item(),
        lambda a, h: float(h.amax()),
        lambda a, h: h.std(1).tolist()[0],
        lambda a, h: 1 + bool(h.mean() > 0),
        lambda a, h: len(a.weight),
        lambda a, h: len(h[0]),
    ],
)
def test_a_width_that_reaches_the_output_through_python_is_not_exact(number):
    model = Between(lambda a, b, x: b(a(x)) / number(a, a(x)), nn.Linear(6, 16), nn.Linear(16, 4))
    assert [group.exact for group in prunus.analyze(model, torch.randn(2, 6)).groups] == [False]


def test_a_custom_operator_is_not_taken_to_keep_zeros():
    @torch.library.custom_op("tests::plus_one", mutates_args=())
    def plus_one(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    prunus.register_rule(plus_one, "...c -> ...c")
    (node,) = prunus.analyze(Between(plus_one), torch.ones(2)).findings.tape.runs[0].nodes[-1:]
    assert node.name == "tests::plus_one" and not node.traits

    def middle(a, b, x):
        return x + plus_one(b(a(x).relu()))

    model = Between(middle, nn.Linear(6, 16), nn.Linear(16, 6))
    assert prunus.analyze(model, torch.ones(2, 6)).blocks[0].droppable is False


def test_a_literal_is_not_taken_for_a_size_of_the_same_value():
    def middle(a, b, c, part, whole, x):
        second = b(x)
        joined = torch.cat([a(x), second, c(x)], 1).relu()
        return part(joined.narrow(1, 8, second.shape[1])) + whole(joined)

    layers = [nn.Linear(4, 8) for _ in range(3)]
    model, x = Between(middle, *layers, nn.Linear(8, 2), nn.Linear(24, 2)), torch.randn(3, 4)
    prunus.prune(model, x, ratio=0.25)
    assert [layer.out_features for layer in layers] == [8, 6, 6]


def test_a_width_that_is_compared_with_a_float_is_frozen():
    def middle(first, last, x):
        hidden = first(x)
        return last(hidden.relu() if hidden.shape[1] > 1e1 else -hidden)

    model = Between(middle, nn.Linear(4, 16), nn.Linear(16, 2))
    with pytest.raises(prunus.PrunusError, match="compares this size with a float"):
        prunus.prune(model, torch.randn(3, 4), ratio=0.5)


@pytest.mark.parametrize("change", [lambda q: q + 1, lambda q: q * q, lambda q: q * q.sigmoid()])
def test_the_scale_of_attention_is_kept_where_queries_are_not_linear(change):
    def middle(q, k, v, out, x):
        q, k, v = (each(x).unflatten(-1, (2, -1)).transpose(1, 2) for each in (q, k, v))
        return out(F.scaled_dot_product_attention(change(q), k, v).transpose(1, 2).flatten(2))

    layers, last = [nn.Linear(8, 32) for _ in range(3)], nn.Linear(32, 8)
    model, x = Between(middle, *layers, last), torch.randn(2, 5, 8) * 3
    with torch.no_grad():
        for tensor in (tensor for layer in layers for tensor in layer.parameters()):
            tensor[::2] = 0
        last.weight[:, ::2] = 0
    want = model(x)
    prunus.prune(model, x, ratio=0.5, kinds="head_dim")
    assert layers[0].out_features == 16 and torch.allclose(model(x), want, atol=1e-4)
