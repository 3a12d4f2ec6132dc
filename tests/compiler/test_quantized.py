"""The kernels for 8 and 4 bits against a plain reference, and quantised models when compiled."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from compiler_support import (
    Function,
    add_lora,
    assert_close,
    derived_weights,
    llama,
    operators,
    strictly,
)
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from quantization_support import balanced, error, loud
from torch import nn

import prunus
from prunus.base.nested import tensors_in
from prunus.base.quantized import QuantizedParts, Scheme, round_activation
from prunus.base.rounding import round_weight, with_span
from prunus.compiler import graphs, private
from prunus.compiler.kernels import backends, checking, native, portable, tuning
from prunus.compiler.kernels.layers import FusedLayer, Geometry
from prunus.compiler.runtime import building

LINEAR_SCHEMES = [
    Scheme(8, (1,)),
    Scheme(8, (1,), None, "dynamic"),
    Scheme(4, (1,), 32),
    Scheme(4, (1,), 96),
]
STATIC = Scheme(8, (1, 2, 3), None, "static")
CPU = torch.float32, torch.device("cpu")

thorough = settings(max_examples=150, derandomize=True, deadline=None)
widths = st.sampled_from([1, 3, 16, 33, 64, 70, 130])
epilogues = st.tuples(st.booleans(), st.sampled_from(native.ACTIVATIONS))
grids = st.tuples(st.sampled_from([1e-6, 0.013, 0.25, 40.0]), st.sampled_from([-128, -5, 0, 127]))
pairs = lambda low, high: st.tuples(st.integers(low, high), st.integers(low, high))  # noqa: E731


@pytest.fixture(scope="module")
def kernels():
    can_build = native.is_x86() and private.has_cpp_compiler()
    if not (can_build and all(library.available() for library in native.LIBRARIES)):
        pytest.skip("needs AVX2 and a C++ compiler")
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def assert_matches_reference(parts, layer):
    exact = {"x": parts.rounded_input(layer.x), "weight": parts.dequantize()}
    exact |= {"bias": layer.bias, "residual": layer.residual}
    exact = {name: each if each is None else each.double() for name, each in exact.items()}
    want = tuning.result(backends.Plain(), replace(layer, **exact))
    scale = max(float(want.abs().max()), 1)
    got = checking.quantized_result(parts, layer)
    torch.testing.assert_close(got.double(), want, rtol=0, atol=1e-4 * scale)


@thorough
@given(
    st.sampled_from(LINEAR_SCHEMES),
    st.lists(st.integers(1, 19), max_size=2),
    st.sampled_from([1, 5, 64, 100, 769, 1601]),
    widths,
    epilogues,
    st.integers(1, 3),
)
def test_linear_layers(kernels, scheme, leading, inputs, outputs, after, threads):
    torch.set_num_threads(threads)
    layer = tuning.example(Geometry((outputs, inputs), *CPU), [*leading, inputs], *after[::-1])
    assert_matches_reference(round_weight(layer.weight, scheme), layer)


@thorough
@given(
    st.tuples(st.integers(1, 3), widths, st.integers(1, 12), st.integers(1, 12)),
    widths,
    st.tuples(pairs(1, 4), pairs(1, 3), pairs(0, 3), pairs(1, 2)),
    st.sampled_from([(-2.0, 2.0), (0.0, 1.0), (-0.3, 0.0)]),
    epilogues,
    st.integers(1, 3),
)
def test_convolutions(kernels, shape, outputs, window, span, after, threads):
    size, _, padding, dilation = window
    assume(all(shape[2 + i] + 2 * padding[i] > dilation[i] * (size[i] - 1) for i in range(2)))
    torch.set_num_threads(threads)
    geometry = Geometry((outputs, shape[1], *size), *CPU, *window[1:])
    layer = tuning.example(geometry, shape, *after[::-1])
    assert_matches_reference(with_span(round_weight(layer.weight, STATIC), span), layer)


@thorough
@given(st.tuples(*[st.integers(1, 5)] * 3, widths), grids, st.integers(1, 3))
def test_rounding_images(kernels, shape, grid, threads):
    torch.set_num_threads(threads)
    x = tuning.noise(*shape) * 3
    extremes = torch.tensor([torch.inf, -torch.inf, 3e38, -3e38, 1e-40, 0.125, 0.375])
    x.view(-1)[-len(extremes) :] = extremes[: x.numel()]
    scale, zero = grid = torch.tensor(grid)
    got, scales = native.round_images(x, grid)
    assert torch.equal((got - 128.0 - zero) * scale, round_activation(x, scale, zero))
    assert torch.equal(scales, scale.expand(len(x)))


@thorough
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)),
    widths,
    grids,
    epilogues,
    st.booleans(),
    st.integers(1, 3),
)
def test_a_convolution_rounds_its_result_as_the_next_would(
    kernels, size, outputs, next_grid, after, has_nan, threads
):
    torch.set_num_threads(threads)
    x, grid, next_grid = tuning.noise(*size, 8), torch.tensor([0.02, 3]), torch.tensor(next_grid)
    x[-1, 0, 0, 0] = torch.nan if has_nan else 0
    parts = round_weight(tuning.noise(outputs, 8, 1, 1), STATIC)
    packed = native.pack_quantized(parts.integers(), parts.scales(), torch.ones(outputs), 0)
    residual = tuning.noise(*size, outputs) if after[0] else None
    operands = *native.round_images(x, grid), grid, packed, tuning.noise(outputs), residual
    settings = [0, native.ACTIVATIONS.index(after[1]), outputs, 1, 1, 1, 1, 0, 0, 1, 1]
    floats, _, _ = native.convolve_quantized(*operands, None, True, settings)
    want = native.round_images(floats, next_grid)
    assert want[1].isnan().tolist() == [False] * (len(x) - 1) + [has_nan]
    for keeps in True, False:
        kept, *got = native.convolve_quantized(*operands, next_grid, keeps, settings)
        wanted = floats if keeps else floats[:0], *want
        torch.testing.assert_close((kept, *got), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_integers_of_a_convolution_do_not_saturate(kernels, sign):
    geometry = Geometry((2, 900, 3, 3), *CPU, (1, 1), (1, 1), (1, 1))
    integers = torch.tensor(STATIC.limits)[:, None].expand(2, 8100)
    parts = QuantizedParts.of(torch.empty(geometry.weight), STATIC, integers, torch.ones(2, 1))
    layer = FusedLayer(geometry, torch.full((1, 900, 3, 4), sign * 1e20), None)
    assert_matches_reference(with_span(parts, (-1.0, 1.0)), layer)


@pytest.mark.parametrize("scheme", LINEAR_SCHEMES)
@pytest.mark.parametrize("rows", [192, 193, 389])
def test_more_rows_than_one_block_holds(kernels, scheme, rows):
    layer = tuning.example(Geometry((70, 100), *CPU), [rows, 100], "relu", True)
    assert_matches_reference(round_weight(layer.weight, scheme), layer)


@pytest.mark.parametrize("scheme", LINEAR_SCHEMES)
@pytest.mark.parametrize("rows", [1, 4, 40])
def test_the_largest_integers_do_not_saturate(kernels, scheme, rows):
    integers = torch.tensor(scheme.limits)[:, None].expand(2, 8192)
    scales = torch.ones(2, -(-8192 // (scheme.group_size or 8192)))
    parts = QuantizedParts.of(torch.empty(2, 8192), scheme, integers, scales)
    for number in 1e20, -3.0, 1e-30, 0.0:
        x = torch.full((rows, 8192), number)
        assert_matches_reference(parts, FusedLayer(Geometry((2, 8192), *CPU), x, None))


@pytest.mark.parametrize("size", [1, 15, 16, 17, 21, 31, 32, 42, 43])
def test_sums_in_16_bits_hold_for_the_worst_input_of_each_weight(kernels, size):
    signs = torch.randn(40, 1000).sign()
    signs[:2] = torch.tensor([[1], [-1]])
    parts = QuantizedParts.of(signs, LINEAR_SCHEMES[1], size * signs, torch.ones(40, 1))
    x = torch.cat([signs, -signs])
    assert_matches_reference(parts, FusedLayer(Geometry((40, 1000), *CPU), x, None))


@pytest.mark.parametrize("rows", [4, 40])
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_float_inputs_keep_16_bits_beside_an_outlier(kernels, rows, size):
    x = size * tuning.noise(rows, 70)
    x[:, 3] = 100 * size
    parts = round_weight(torch.eye(70), LINEAR_SCHEMES[0])
    got = checking.quantized_result(parts, FusedLayer(Geometry((70, 70), *CPU), x, None))
    torch.testing.assert_close(got, x @ parts.dequantize().T, rtol=0, atol=2e-5 * 100 * size)


@pytest.mark.parametrize("rows", [9, 40])
@pytest.mark.parametrize("scheme", [*LINEAR_SCHEMES, STATIC])
def test_nan_stays_nan_and_spoils_no_other_sample(kernels, scheme, rows):
    geometry, shape, span = Geometry((5, 20), *CPU), (rows, 20), None
    if scheme is STATIC:
        geometry, shape = Geometry((5, 20, 1, 1), *CPU, (1, 1), (0, 0), (1, 1)), (rows, 20, 1, 1)
        span = -2.0, 2.0
    layer = tuning.example(geometry, shape, "relu", False)
    layer.x[1, 17] = torch.nan
    got = checking.quantized_result(with_span(round_weight(layer.weight, scheme), span), layer)
    assert got.flatten(1).isnan().sum(1).tolist() == [0, 5] + [0] * (rows - 2)


def quantized(model, example, **options):
    pytest.importorskip("torchao")
    prunus.quantize(model, example, **options)
    return model


def assert_near(fast, model, *args, tolerance=1e-4):
    with strictly():
        assert_close(fast(*args), model(*args), tolerance)


def assert_follows(fast, model, other, x, operator):
    assert_near(fast, model, x, tolerance=2e-2)
    model.load_state_dict(other.state_dict())
    assert_near(fast, model, x, tolerance=2e-2)
    assert any(operator in name for name in operators(fast))


def assert_nan_stays_in_its_sample(fast, x):
    x[1].view(-1)[0] = torch.nan
    assert tensors_in(fast(x))[0].flatten(1).isnan().any(1).tolist() == [False, True, False]
    assert fast.compilations == 1


OPTIONS = [{"bits": 8}, {"bits": 8, "activations": "dynamic"}, {"bits": 4}]


def mlp():
    def forward(m, x):
        y = x + m.scale * m.second(F.gelu(m.first(x)))
        return y, x @ m.matrix

    layers = {"first": nn.Linear(64, 96), "second": nn.Linear(96, 64)}
    parts = {"matrix": nn.Parameter(torch.randn(64, 70)), "scale": nn.Parameter(torch.rand(64))}
    return Function(forward, **layers, **parts)


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("options", [*OPTIONS, {"bits": 4, "group_size": 16}])
def test_a_model_follows_new_weights_without_compiling(options, has_kernels, monkeypatch):
    x = torch.randn(5, 64)
    model, other = (quantized(mlp(), x, **options) for _ in range(2))
    if not has_kernels:
        monkeypatch.setattr(native, "is_x86", lambda: False)
    for fast in prunus.compile(model), prunus.compile(model):  # the second is from the disk
        for state in copy.deepcopy(model.state_dict()), other.state_dict():
            for assign in False, True:
                model.load_state_dict(copy.deepcopy(state), assign=assign)
                assert_near(fast, model, x, tolerance=2e-3)
        assert fast.compilations == 1
    if fast._engine._programs[0].blueprint.is_native and "group_size" not in options:
        assert operators(fast).count("prunus.linear_quantized.default") == 3


@pytest.mark.parametrize("options", OPTIONS)
def test_the_graph_of_a_gpu_keeps_the_weights_in_integers(options, monkeypatch):
    monkeypatch.setattr(building, "GPU", "cpu")
    monkeypatch.setattr(building, "_can_build_cpp", lambda: False)
    monkeypatch.setattr(building.ProgramBuilder, "_generate", lambda *_: (None, None))

    def build():
        parts = {"table": nn.Embedding(50, 64), "body": mlp()}
        return quantized(Function(lambda m, x: m.body(m.table(x)), **parts), ids, **options)

    ids = torch.randint(50, (3, 9))
    model = build()
    fast = prunus.compile(model, cache=False)
    for _ in range(2):
        for x in ids, ids[:1, :1], ids[:2, :4]:
            assert_near(fast, model, x, tolerance=2e-3)
        model.load_state_dict(build().state_dict())
    assert ("aten._int_mm.default" in operators(fast)) == ("activations" in options)
    assert max(each.numel() for each in derived_weights(fast) if each.is_floating_point()) < 500


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("machine", ["kernels", "other cpu", "floats", "gpu"])
def test_balanced_layers_follow_new_factors_and_loras(machine, dtype, request, monkeypatch):
    pytest.importorskip("torchao")
    pytest.importorskip("peft")
    if machine == "gpu":
        monkeypatch.setattr(building, "GPU", "cpu")
        monkeypatch.setattr(building, "_can_build_cpp", lambda: False)
        monkeypatch.setattr(building.ProgramBuilder, "_generate", lambda *_: (None, None))
    elif machine == "kernels":
        request.getfixturevalue("kernels")
    else:
        request.getfixturevalue("other_cpu")(1 if machine == "other cpu" else 0)
    model, other, x = balanced().to(dtype), balanced().to(dtype), loud(3, 5).to(dtype)
    other.first.weight.act_pre_scale[5:9] /= 4
    fast = prunus.compile(model, cache=False)
    with strictly():
        assert error(fast, model, x) < 0.03
        model.load_state_dict(other.state_dict())
        assert error(fast, model, x) < 0.03 and fast.compilations == 1
        add_lora(model, "a", ["first"])
        assert error(model, other, x) > 0.3
        if machine == "gpu":  # only a weight on a real GPU makes its first LoRA compile again
            fast = prunus.compile(model, cache=False)
        assert error(fast, model, x) < 0.03


@pytest.mark.parametrize("options", OPTIONS)
def test_loras_of_any_rank_come_and_go_without_compiling(kernels, options):
    pytest.importorskip("peft")
    x = torch.randn(5, 64)
    model = quantized(mlp(), x, **options)
    fast = prunus.compile(model)
    before = fast(x)[0]
    for name, rank in ("a", 2), ("b", 5):
        add_lora(model, name, ["first", "second"], rank)
        assert_near(fast, model, x, tolerance=2e-3)
    assert not torch.allclose(fast(x)[0], before, atol=1e-2)
    for layer in model.first, model.second:
        layer.enable_adapters(False)
    assert torch.equal(fast(x)[0], before) and fast.compilations == 1


@pytest.mark.parametrize("has_kernels", [True, False])
def test_convolutions_with_static_activations(has_kernels, monkeypatch):
    layers = nn.Conv2d(8, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 1)
    model, x = (
        Function(lambda m, x: m.body(x), body=nn.Sequential(*layers)),
        torch.randn(2, 8, 6, 6),
    )
    quantized(model, x, data=[x])
    if not has_kernels:
        monkeypatch.setattr(native, "is_x86", lambda: False)
    fast = prunus.compile(model)
    assert_near(fast, model, x, tolerance=2e-3)
    is_native = fast._engine._programs[0].blueprint.is_native
    assert (
        "prunus.convolve_quantized.default" if is_native else "aten.round.default"
    ) in operators(fast)


@pytest.mark.parametrize("kind", ["linear", "convolutions", "convolutions in Inductor"])
def test_onednn_runs_the_layers_where_it_is_faster(kernels, kind, request, monkeypatch):
    if "Inductor" in kind:
        request.getfixturevalue("inductor")
    monkeypatch.setattr(tuning, "fastest", lambda _, race, rivals: int(isinstance(race, Scheme)))
    build, shape = (mlp, (3, 5, 64)) if kind == "linear" else (residual_network, (3, 3, 21, 21))
    x = torch.randn(shape)
    model, other = (quantized(build(), x, data=[x]) for _ in range(2))
    for fast in prunus.compile(model), prunus.compile(model):  # the second is from the disk
        assert_follows(fast, model, other, x, "onednn_q")
    if kind == "linear":
        assert_near(fast, add_lora(model, "a", ["first", "second"]), x, tolerance=2e-2)
    assert_nan_stays_in_its_sample(fast, x)


@pytest.fixture
def other_cpu(monkeypatch, tmp_path):
    """Its races are run, and won by the kernel at this place."""

    def won_by(place):
        def measure(options, layer):
            times = [float("inf") if each is None else 2.0 for each in options]
            times[place] /= 2
            return times

        monkeypatch.setattr(tuning, "_measure", measure)

    monkeypatch.setattr(native, "is_x86", lambda: False)
    monkeypatch.setattr(private, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(tuning, "MIN_MACS", 0)
    return won_by


@pytest.mark.parametrize(
    ("options", "place", "operator", "dtype"),
    [
        (OPTIONS[0], 1, "int8pack_mm", torch.float32),
        (OPTIONS[0], 1, "int8pack_mm", torch.float16),
        (OPTIONS[1], 1, "onednn_qlinear", torch.float32),
        (OPTIONS[1], -1, "int8pack_mm", torch.float32),
        (OPTIONS[2], 1, "int4pack_mm", torch.float32),
        (OPTIONS[2], 1, "int4pack_mm", torch.bfloat16),
    ],
)
def test_other_cpus_multiply_in_integers_and_stay_live(other_cpu, options, place, operator, dtype):
    other_cpu(place)
    x, tolerance = torch.randn(3, 5, 64, dtype=dtype), 2e-2 if dtype == torch.float32 else 6e-2
    model, other = (quantized(mlp().to(dtype), x, **options) for _ in range(2))
    for fast in prunus.compile(model, dynamic=[0]), prunus.compile(model, dynamic=[0]):
        assert_near(fast, model, x, tolerance=tolerance)
        model.load_state_dict(other.state_dict())
        assert_near(fast, model, x[:2], tolerance=tolerance)
        assert sum(operator in name for name in operators(fast)) >= 2
    for name, rank in ("a", 2), ("b", 5):
        add_lora(model, name, ["first", "second"], rank)
        assert_near(fast, model, x, tolerance=tolerance)
    assert_nan_stays_in_its_sample(fast, x)


def test_other_cpus_convolve_in_integers(other_cpu):
    other_cpu(1)
    x = torch.randn(3, 3, 21, 21)
    model, other = (quantized(residual_network(), x, data=[x * size]) for size in (1, 2))
    fast = prunus.compile(model, dynamic=[0])
    assert_follows(fast, model, other, x, "onednn_qconv")
    assert_near(fast, model, x[:2], tolerance=2e-2)
    assert_nan_stays_in_its_sample(fast, x)


@pytest.mark.parametrize("fault", ["slow", "wrong", "missing"])
def test_other_cpus_keep_to_floats_where_a_kernel_fails(other_cpu, fault, monkeypatch):
    def apply(self, emit, layer, packed):
        if fault == "missing":
            raise RuntimeError("could not create a primitive")
        return layer.x

    other_cpu(0 if fault == "slow" else 1)
    if fault != "slow":
        monkeypatch.setattr(portable.WeightOnly, "apply", apply)
    x = torch.randn(8, 64)
    model = quantized(nn.Linear(64, 64).eval(), x, bits=4)
    fast = prunus.compile(model)
    assert_near(fast, model, x)
    assert "aten.linear.default" in operators(fast)


def test_a_slow_integer_kernel_loses_its_race(kernels, monkeypatch, tmp_path):
    monkeypatch.setattr(private, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(tuning, "_measure", lambda options, layer: times[: len(options)])
    for width, times in (256, [2, 1]), (512, [1, 2]):
        x = torch.randn(8, width)
        fast = prunus.compile(quantized(nn.Linear(width, 256).eval(), x, activations="dynamic"))
        fast(x)
        assert ("prunus.round_rows.default" in operators(fast)) == (times[1] < times[0])


def residual_network():
    def forward(m, x):
        x = F.max_pool2d(m.stem(x).relu(), 3, 2, 1)
        x = (x + m.widen(m.narrow(x).relu())).relu()
        return m.left(x) + m.right(m.depthwise(x))

    layers = {"stem": nn.Conv2d(3, 40, 5), "narrow": nn.Conv2d(40, 18, 3, padding=1)}
    layers |= {"widen": nn.Conv2d(18, 40, 1), "depthwise": nn.Conv2d(40, 40, 3, 1, 1, groups=40)}
    return Function(forward, left=nn.Conv2d(40, 7, 1), right=nn.Conv2d(40, 7, 1), **layers)


@pytest.mark.parametrize("generates", [False, True])
def test_integers_pass_between_convolutions(kernels, generates, request, monkeypatch):
    monkeypatch.setattr("prunus.quantization.steps.measure_damage", lambda *_: None)
    if generates:
        request.getfixturevalue("inductor")
    x = torch.randn(3, 3, 14, 13)
    model, other = (quantized(residual_network(), x, data=[x * size]) for size in (1, 2))
    fast = prunus.compile(model, dynamic=[0])
    assert_near(fast, model, x, tolerance=5e-3)
    model.load_state_dict(other.state_dict())
    assert_near(fast, model, x[:2], tolerance=5e-3)
    x[1, 2, 3, 4] = torch.nan
    assert fast(x).isnan().flatten(1).any(1).tolist() == [False, True, False]
    assert fast.compilations == 1
    steps = fast._engine._programs[0].blueprint.listing.steps
    layers = [graphs.arguments(s) for s in steps if s.target == native.convolve_quantized]
    results = [(layer["next_grid"] is not None, layer["keeps_floats"]) for layer in layers]
    assert results[:3] == [(False, True), (True, False), (True, True)]
    assert operators(fast).count("prunus.round_images.default") == len(layers) - 2 == 3


def test_a_residual_is_overwritten_only_by_its_last_reader(kernels, monkeypatch):
    def forward(m, x):
        kept = m.first(x)
        y = m.second(x) + kept
        return m.third(x) + y, kept.flatten(2)

    monkeypatch.setattr("prunus.quantization.steps.measure_damage", lambda *_: None)
    x = torch.randn(2, 16, 24, 24)  # results of this size come from the pool
    layers = {name: nn.Conv2d(16, 32, 1) for name in ("first", "second", "third")}
    model = quantized(Function(forward, **layers), x, data=[x])
    assert_near(prunus.compile(model), model, x)


def test_a_language_model_generates_in_four_bits():
    ids = torch.randint(3, 40, (1, 5))
    model = quantized(llama(layers=1, hidden=64), ids, bits=4)
    options = {"min_new_tokens": 6, "max_new_tokens": 6}
    with strictly():
        got = prunus.compile(model).generate(ids, **options)
    assert torch.equal(got, model.generate(ids, **options))
