"""What is folded and fused, and the look-alikes that must not be."""

import pytest
import torch
import torch.nn.functional as F
from compiler_support import Function, Net, assert_close, assert_follows, images, operators
from torch import nn
from torch.nn.functional import adaptive_avg_pool2d as pool

import prunus
from prunus.compiler import private
from prunus.compiler.kernels import backends, checking, native, tuning
from prunus.compiler.kernels.layers import Geometry
from prunus.compiler.passes import lowering, rewrite

needs_native = pytest.mark.skipif(
    not (native.is_x86() and private.has_cpp_compiler()), reason="needs x86 and a C++ compiler"
)


def parts():
    return {
        "conv": nn.Conv2d(3, 6, 3, padding=1, bias=False),
        "other": nn.Conv2d(3, 6, 1),
        "mix": nn.Conv2d(6, 6, 1),
        "grouped": nn.Conv2d(6, 6, 3, groups=2),
        "norm": nn.BatchNorm2d(6),
        "bare": nn.BatchNorm2d(6, affine=False),
        "rows": nn.BatchNorm1d(6),
        "line": nn.Conv1d(3, 6, 2),
        "linear": nn.Linear(6, 6),
        "group_norm": nn.GroupNorm(2, 6),
        "vector": nn.Parameter(torch.rand(6) + 0.5),
        "matrix": nn.Parameter(torch.randn(6, 6)),
    }


def compiled(forward, x=None):
    model = Function(forward, **parts())
    fast = prunus.compile(model, codegen=False)
    assert_follows(fast, model, images() if x is None else x)
    return fast


FUSED = {
    "batch norm": lambda m, x: m.norm(m.conv(x)).relu(),
    "two norms": lambda m, x: m.bare(m.norm(m.conv(x))),
    "residual": lambda m, x: F.silu(m.norm(m.conv(x)) + m.other(x)),
    "frozen norm": lambda m, x: (m.conv(x) - m.vector[:, None, None]) / m.vector.view(1, 6, 1, 1),
    "layer scale": lambda m, x: x + m.vector * m.linear(x),
    "numbers": lambda m, x: F.relu6(m.other(x) * 0.5 + 2),
    "dropout": lambda m, x: F.gelu(F.dropout(m.linear(x), training=False), approximate="tanh"),
    "plain product": lambda m, x: x @ (m.matrix.exp() * 2) + m.vector,
    "group norm": lambda m, x: F.silu(m.group_norm(m.conv(x))),
    "gate": lambda m, x: m.mix((y := m.conv(x)) * m.mix(y.mean((-1, 2), True)).sigmoid()),
    "pooled gate": lambda m, x: m.mix(F.hardsigmoid(m.mix(pool(y := m.conv(x), 1))) * y),
    "open mask": lambda m, x: F.scaled_dot_product_attention(x, x, x, torch.arange(6)[None] >= 0),
}


@needs_native
@pytest.mark.parametrize("name", FUSED)
def test_only_kernels_are_left_to_run(name):
    moves = "aten.permute", "aten.transpose", "aten.clone"
    left = [op for op in operators(compiled(FUSED[name])) if not op.startswith(moves)]
    assert left and all(op.startswith("prunus.") for op in left), left


@needs_native
def test_a_run_of_kernels_is_one_call_unless_a_result_leaves_it():
    def calls(forward):
        return [op for op in operators(compiled(forward)) if op.startswith("prunus.")]

    assert len(calls(FUSED["gate"])) == 1
    assert len(calls(lambda m, x: ((y := m.mix(m.conv(x))), m.mix(m.mix(y))))) == 2


@torch.library.custom_op("prunus_tests::flat", mutates_args=())
def flat(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1) * 2


flat.register_fake(lambda x: x.new_empty(x.numel()))

LOOK_ALIKES = {
    "gate of one image": lambda m, x: m.mix(m.conv(x) * m.mix(pool(m.other(x[:1]), 1))),
    "product of images": lambda m, x: m.mix(m.conv(x) * m.other(x)),
    "mean of rows": lambda m, x: m.mix(m.conv(x).mean(2, True)),
    "mean of channels": lambda m, x: m.conv(x).mean((1, 2), True),
    "max pool": lambda m, x: m.mix(F.max_pool2d(m.conv(x), 3, 2, 1)) + F.max_pool2d(m.other(x), 2),
    "max pool that rounds up": lambda m, x: F.max_pool2d(m.conv(x), 3, 2, ceil_mode=True),
    "coarser pool": lambda m, x: m.mix(pool(m.conv(x), 2)),
    "scale along the width": lambda m, x: m.conv(x) * m.vector,
    "scale that adds a dimension": lambda m, x: m.linear(x) * m.vector.view(1, 1, 1, 1, 6),
    "scale of another dtype": lambda m, x: m.linear(x) * m.vector.double(),
    "divisor": lambda m, x: m.vector / (m.linear(x) + 9),
    "subtrahend": lambda m, x: m.vector - m.linear(x),
    "scaled residual": lambda m, x: torch.add(m.linear(x), x, alpha=2),
    "broadcast residual": lambda m, x: m.linear(x) + x[:1],
    "doubled": lambda m, x: (y := m.linear(x)) + y,
    "read twice": lambda m, x: m.norm(y := m.conv(x)) + y.relu(),
    "returned too": lambda m, x: (y := m.conv(x), y.relu()),
    "norm along rows": lambda m, x: m.rows(m.linear(x[:, 0])),
    "other bounds": lambda m, x: F.hardtanh(m.linear(x)),
    "weight from the input": lambda m, x: F.linear(x, x[0, 0]),
    "view of a result": lambda m, x: m.conv(x).view(2, -1).view(2, 6, 36)[:, 1],
    "strided view": lambda m, x: m.conv(x).as_strided((4, 3), (5, 2)),
    "complex view": lambda m, x: torch.view_as_complex(m.conv(x).view(2, 6, 6, 3, 2)).abs(),
    "complex copy": lambda m, x: torch.view_as_complex(x.permute(1, 2, 3, 0).contiguous()).abs(),
    "bytes": lambda m, x: x.mT.contiguous().view(torch.uint8),
    "custom operator": lambda m, x: flat(m.conv(x).contiguous()),
    "grouped": lambda m, x: m.norm(m.grouped(m.conv(x))).relu(),
    "one dimension": lambda m, x: m.rows(m.line(x[:, :, 0])),
    "unbatched": lambda m, x: m.conv(x[0]),
    "same padding": lambda m, x: m.norm(F.conv2d(x, m.conv.weight, padding="same")),
    "empty batch": lambda m, x: m.linear(x[:0]),
    "split weight": lambda m, x: [F.linear(x, half) for half in m.matrix.chunk(2)],
    "closed mask": lambda m, x: F.scaled_dot_product_attention(x, x, x, torch.arange(6)[None] > 1),
    "broadcast heads": lambda m, x: F.scaled_dot_product_attention(x[:, :1], x, x),
    "sizes from values": lambda m, x: m.linear(x[x[..., 0] > 0]),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_keep_their_meaning(name):
    assert compiled(LOOK_ALIKES[name]).compilations == 1


def test_noise_is_drawn_for_each_call_as_in_eager():
    model = Function(lambda m, x: x + torch.randn(6) * m.vector, **parts())
    fast, x = prunus.compile(model, codegen=False), torch.zeros(6)
    fast(x)
    for seed in 1, 2:
        torch.manual_seed(seed)
        got = fast(x)
        torch.manual_seed(seed)
        assert_close(got, model(x))


def test_the_rewrites_for_a_gpu_hold_on_the_cpu(monkeypatch):
    def forward(m, x):
        y = m.norm(m.conv(x)).relu()
        return m.linear(y) * m.second(y).relu() + m.third(y)

    lower = lowering.lower
    monkeypatch.setattr(native, "is_x86", lambda: False)
    monkeypatch.setattr(
        lowering, "lower", lambda g, *a, **k: rewrite.join_linears(g) or lower(g, *a, **k)
    )
    model = Function(forward, second=nn.Linear(6, 6), third=nn.Linear(6, 1), **parts())
    fast = prunus.compile(model)
    assert_follows(fast, model, images())
    model.second.bias.add_(1)
    assert_follows(fast, model, images())
    assert operators(fast).count("aten.linear.default") == 1


@needs_native
@pytest.mark.parametrize("codegen", [False, True])
def test_a_graph_takes_weights_that_onednn_has_packed(monkeypatch, inductor, codegen):
    def onednn(layer, use_native):
        return backends.OneDnn(tuple(layer.example_shape()))

    monkeypatch.setattr(tuning, "choose", onednn)
    model = Net()
    fast = prunus.compile(model, codegen=codegen)
    assert_follows(fast, model, images())
    model.load_state_dict(Net().state_dict())
    assert_follows(fast, model, images())
    assert sum("dnn" in name for name in operators(fast)) == 4


@needs_native
@pytest.mark.parametrize("activation", [F.relu, F.relu6, F.hardsigmoid, F.silu])
def test_onednn_keeps_nan(activation, inductor):
    model, x = Function(lambda m, x: activation(m.grouped(x)), **parts()), torch.randn(1, 6, 5, 5)
    x[0, 0, 0, 0] = torch.nan
    fast = prunus.compile(model, codegen=activation is F.relu)
    torch.testing.assert_close(fast(x), model(x), equal_nan=True)
    assert any("mkldnn" in name for name in operators(fast))


@needs_native
@pytest.mark.parametrize(
    ("operator", "case", "check", "message"),
    [
        ("linear", "layer scale", "layer_works", r"direct kernel.*a weight of shape \[6, 6\]"),
        ("attend", "open mask", "attention_works", "attention kernel"),
        ("group_norm", "group norm", "group_norm_works", "group norm kernel"),
        ("sequence", "gate", "sequences_work", "sequence kernel"),
    ],
)
def test_a_kernel_that_was_built_wrong_is_left_out(monkeypatch, operator, case, check, message):
    real = getattr(native, operator)
    monkeypatch.setattr(native, operator, lambda *operands: real(*operands).roll(1, -1))
    monkeypatch.setattr(checking, check, getattr(checking, check).__wrapped__)
    model, x = Function(FUSED[case], **parts()), images()
    with pytest.warns(UserWarning, match=message):
        assert_close(prunus.compile(model, codegen=False)(x), model(x))


@needs_native
def test_a_cache_that_cannot_be_written_only_forgets_the_choice(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(private, "cache_folder", lambda: tmp_path / "file" / "folder")
    model = nn.Conv2d(16, 16, 3).eval()
    assert_follows(prunus.compile(model), model, torch.randn(1, 16, 16, 16))


@needs_native
def test_the_fastest_kernel_is_chosen_and_remembered(monkeypatch, tmp_path):
    class Example:
        geometry = Geometry((32, 32, 3, 3), torch.float32, torch.device("cpu"), *[(1, 1)] * 3)
        activation, residual = "none", None

        def example_shape(self):
            return [1, 32, 12, 12]

    monkeypatch.setattr(private, "cache_folder", lambda: tmp_path)
    times = tuning._measure(
        backends.candidates(Example.geometry, [1, 32, 12, 12], use_native=True),
        tuning.example(Example.geometry, [1, 32, 12, 12], "relu", True),
    )
    assert len(times) == 4 and all(0 < time < 10 for time in times)
    monkeypatch.setattr(tuning, "_measure", lambda *_: [1.0, 0.5, 0.49, 0.9])
    assert tuning.choose(Example(), use_native=True) == backends.Native("winograd2")
    monkeypatch.setattr(tuning, "_measure", None)
    assert tuning.choose(Example(), use_native=True) == backends.Native("winograd2")
