"""Each kernel against torch in float64, at sizes that leave every kind of remainder."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import fx

from prunus.compiler import private
from prunus.compiler.kernels import backends, native, sequences, tuning
from prunus.compiler.kernels.layers import ACTIVATIONS, FusedLayer, Geometry

pytestmark = pytest.mark.skipif(
    not (native.is_x86() and private.has_cpp_compiler()), reason="needs x86 and a C++ compiler"
)

thorough = settings(max_examples=150, derandomize=True, deadline=None)
activations = st.sampled_from(native.ACTIVATIONS)
widths = st.sampled_from([1, 3, 7, 8, 16, 17, 33, 70, 130])
threads = st.sampled_from([1, 1, 1, 2, 3])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.fixture(autouse=True)
def built():
    if not native.CORE.available() or not native.IMAGES.available():
        pytest.skip("needs AVX2")
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def activate(name, x):
    if name == "none":
        return x
    target, options = ACTIVATIONS[name]
    return target(x, **options)


def assert_near(got, want, scale=None):
    scale = want.abs().max() if scale is None else scale
    torch.testing.assert_close(got.double(), want, rtol=0, atol=1e-4 * max(float(scale), 1.0))


def check_layer(geometry, x, reference, bias, residual, activation):
    weight = torch.randn(geometry.weight) / torch.Size(geometry.weight[1:]).numel() ** 0.5
    bias = torch.randn(len(weight)) if bias else None
    sums = reference(x.double(), weight.double(), None if bias is None else bias.double())
    residual = torch.randn(sums.shape) if residual else None
    want = activate(activation, sums if residual is None else sums + residual)
    layer = FusedLayer(geometry, x, weight, bias, residual, activation)
    options = backends.candidates(geometry, list(x.shape), use_native=True)
    for kernel in [*options, backends.Plain()]:
        assert_near(kernel.apply(tuning.run, layer, kernel.pack(tuning.run, layer)), want)
    return options


def check_convolution(shape, outputs, window, stride, padding, dilation, groups, after):
    x, weight = torch.randn(shape), (outputs, shape[1] // groups, *window)
    geometry = Geometry(weight, x.dtype, x.device, stride, padding, dilation, groups)
    return check_layer(
        geometry, x, lambda *a: F.conv2d(*a, stride, padding, dilation, groups), *after
    )


epilogues = st.tuples(st.booleans(), st.booleans(), activations)


@thorough
@given(
    st.tuples(st.integers(1, 3), widths, st.integers(1, 14), st.integers(1, 14)),
    widths,
    st.tuples(pairs(1, 5), pairs(1, 3), pairs(0, 3), pairs(1, 2)),
    st.booleans(),
    epilogues,
    threads,
)
def test_convolutions(shape, outputs, window, depthwise, after, count):
    size, _, padding, dilation = window
    assume(all(shape[2 + i] + 2 * padding[i] > dilation[i] * (size[i] - 1) for i in range(2)))
    torch.set_num_threads(count)
    outputs, groups = (shape[1], shape[1]) if depthwise else (outputs, 1)
    assert isinstance(check_convolution(shape, outputs, *window, groups, after)[0], backends.Native)


@thorough
@given(st.integers(1, 3), widths, widths, pairs(1, 27), pairs(0, 2), epilogues, threads)
def test_winograd(batch, inputs, outputs, size, padding, after, count):
    assume(all(length + 2 * margin >= 3 for length, margin in zip(size, padding, strict=True)))
    torch.set_num_threads(count)
    shape = batch, inputs, *size
    tried = check_convolution(shape, outputs, (3, 3), (1, 1), padding, (1, 1), 1, after)
    assert {backends.Native("winograd2"), backends.Native("winograd4")} <= set(tried)


@thorough
@given(
    st.tuples(st.integers(1, 2), st.sampled_from([3, 8, 33]), *[st.integers(1, 30)] * 2),
    st.tuples(st.integers(1, 7), st.sampled_from([3, 5, 7])),
    st.tuples(pairs(1, 2), pairs(0, 4)),
    epilogues,
    threads,
)
def test_depthwise_windows_that_slide(shape, size, steps, after, count):
    assume(all(shape[2 + i] + 2 * steps[1][i] >= size[i] for i in range(2)))
    torch.set_num_threads(count)
    check_convolution(shape, shape[1], size, *steps, (1, 1), shape[1], after)


@settings(thorough, max_examples=60)
@given(
    st.tuples(st.integers(1, 3), st.sampled_from([3, 17]), st.integers(9, 40), st.integers(9, 40)),
    st.sampled_from([7, 130, 515]),
    st.tuples(pairs(1, 5), pairs(1, 3), pairs(0, 6), pairs(1, 2)),
    threads,
)
def test_a_sequence_of_an_inverted_block_with_a_gate(shape, wide, window, count):
    torch.set_num_threads(count)
    x, cpu = torch.randn(shape), (torch.float32, torch.device("cpu"))
    weights = torch.randn(wide, shape[1], 1, 1), torch.randn(wide, 1, *window[0])
    graph = fx.Graph()

    def emit(target, *args):
        return graph.call_function(target, args)

    node, packed = graph.placeholder("x"), [graph.placeholder(name) for name in "ab"]
    first = Geometry(weights[0].shape, *cpu, (1, 1), (0, 0), (1, 1))
    second = Geometry(weights[1].shape, *cpu, *window[1:], wide)
    node = backends.Native("direct").apply(
        emit, FusedLayer(first, node, 0, activation="relu"), packed[0]
    )
    node = backends.Native("depthwise").apply(emit, FusedLayer(second, node, 0), packed[1]).args[0]
    graph.output(emit(native.gate, node, emit(native.average, node)))
    sequences.join(graph)
    assert [node.target for node in graph.nodes][-2] == native.sequence
    got = fx.GraphModule({}, graph)(x, native.pack(weights[0], 0), native.pack(weights[1], 1))
    want = F.conv2d(x.double(), weights[0].double()).relu()
    want = F.conv2d(want, weights[1].double(), None, *window[1:], wide)
    assert_near(got.permute(0, 3, 1, 2), want * want.mean((2, 3), keepdim=True))


@thorough
@given(
    st.tuples(st.integers(1, 2), widths, st.integers(1, 9), st.integers(1, 9)),
    st.tuples(pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(1, 2)),
    threads,
)
def test_max_pooling(shape, window, count):
    size, stride, padding, dilation = window
    padding = tuple(min(margin, side // 2) for margin, side in zip(padding, size, strict=True))
    assume(all(shape[2 + i] + 2 * padding[i] > dilation[i] * (size[i] - 1) for i in range(2)))
    torch.set_num_threads(count)
    x = torch.randn(shape) - 1
    x[0, -1, 0, 0] = torch.nan
    got = native.max_pool(x.permute(0, 2, 3, 1), [*size, *stride, *padding, *dilation])
    want = F.max_pool2d(x, size, stride, padding, dilation).permute(0, 2, 3, 1)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_a_result_keeps_its_values_while_later_calls_reuse_memory():
    packed = native.pack_linear(torch.eye(64))
    results = [
        native.linear(torch.full((999, 64), n), packed, None, None, 0, 64) for n in (1.0, 2.0)
    ]
    address = results.pop().data_ptr()
    third = native.linear(torch.full((998, 64), 3.0), packed, None, None, 0, 64)
    assert third.data_ptr() == address and third.eq(3).all() and results[0].eq(1).all()
    assert third.resize_(5000, 64)[:998].eq(3).all()


def test_at_most_256_mib_stay_allocated_when_the_results_are_gone():
    class Usage(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    if not (usage := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("needs glibc")
    usage.restype = Usage

    def allocated():
        counts = usage().counts
        return (counts[4] + counts[7]) >> 20  # mapped, and in use on the heap

    x = torch.ones(1, 1, 1, (4 << 20) + 1)  # takes a block of 32 MiB
    results = [native.interleave(x) for _ in range(12)]
    before = allocated()
    results.clear()
    assert before - allocated() >= 12 * 32 - 256


@thorough
@given(
    st.lists(st.integers(1, 23), max_size=2),
    st.sampled_from([1, 5, 64, 769, 1601]),
    widths,
    epilogues,
    threads,
)
def test_linear_layers(leading, inputs, outputs, after, count):
    torch.set_num_threads(count)
    x = torch.randn(*leading, inputs)
    check_layer(Geometry((outputs, inputs), x.dtype, x.device), x, F.linear, *after)


@thorough
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 2)),
    pairs(1, 110),
    st.tuples(widths, widths),
    st.sampled_from(["none", "causal", "padding", "full", "queries"]),
    threads,
)
def test_attention(counts, lengths, features, masking, count):
    torch.set_num_threads(count)
    (batch, heads, shared), (queries, keys), (depth, width) = counts, lengths, features
    q = torch.randn(batch, queries, heads * shared, depth).transpose(1, 2)
    k, v = torch.randn(batch, heads, depth, keys).mT, torch.randn(batch, heads, keys, width)
    shapes = {"padding": (batch, 1, 1, keys), "full": (queries, keys), "queries": (queries, 1)}
    mask = torch.randn(shapes[masking]) if masking in shapes else None
    mask = mask if mask is None else mask.masked_fill(mask < 0, -torch.inf)
    causal, doubles = masking == "causal", [t if t is None else t.double() for t in (q, k, v, mask)]
    want = F.scaled_dot_product_attention(*doubles, is_causal=causal, scale=0.3, enable_gqa=True)
    assert_near(native.attend(q, k, v, mask, causal, 0.3).transpose(1, 2), want)


@thorough
@given(
    st.integers(1, 2),
    pairs(1, 9),
    pairs(2, 20),
    st.sampled_from([0, 100]),
    st.booleans(),
    activations,
    threads,
)
def test_group_norm(batch, grouping, size, offset, affine, activation, count):
    torch.set_num_threads(count)
    groups, channels = grouping[0], grouping[0] * grouping[1]
    x = torch.randn(batch, channels, *size) + offset
    weights = [torch.randn(channels) if affine else None for _ in range(2)]
    want = F.group_norm(x.double(), groups, *(w if w is None else w.double() for w in weights))
    code = native.ACTIVATIONS.index(activation)
    got = native.group_norm(x.permute(0, 2, 3, 1), *weights, groups, 1e-5, code)
    assert_near(got.permute(0, 3, 1, 2), activate(activation, want), want.abs().max())


@pytest.mark.parametrize("dtype", native.DTYPES)
@pytest.mark.parametrize("length", [1, 3, 4, 5, 8, 43])
def test_attention_of_one_query_reads_only_the_filled_part_of_a_cache(length, dtype):
    q = torch.randn(2, 6, 1, 20).to(dtype)
    k, v = torch.full((2, 2, 2, 50, 20), torch.nan, dtype=dtype)[..., :length, :].normal_()
    want = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), enable_gqa=True)
    got = native.attend(q, k, v, None, False, 20**-0.5)
    torch.testing.assert_close(got.transpose(1, 2), want.to(dtype))


@pytest.mark.parametrize("activation", native.ACTIVATIONS)
def test_activations_keep_nan_and_survive_extremes(activation):
    x = torch.tensor([[torch.nan], [-1e30], [-200.0], [-1e-3], [0.0], [200.0], [1e30]])
    code = native.ACTIVATIONS.index(activation)
    got = native.linear(x, native.pack_linear(torch.ones(1, 1)), None, None, code, 1)
    want = activate(activation, x.double()).float()
    torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-5, atol=1e-6)


def test_attention_of_one_query_ignores_what_an_earlier_call_left_in_memory():
    q, k = torch.ones(1, 1, 1, 4), torch.ones(1, 1, 64, 4)
    native.attend(q * torch.nan, k, k, None, False, 1.0)
    assert native.attend(q, k[:, :, :3], k[:, :, :3], None, False, 1.0).isfinite().all()


@thorough
@given(
    st.sampled_from([torch.bfloat16, torch.float16]),
    st.integers(1, 70),
    st.sampled_from([1, 5, 64, 801]),
    widths,
    epilogues,
    threads,
)
def test_linear_layers_in_half_precision(dtype, rows, inputs, outputs, after, count):
    torch.set_num_threads(count)
    geometry = Geometry((outputs, inputs), dtype, torch.device("cpu"))
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs) / inputs**0.5
    extras = torch.randn(outputs) * after[0], torch.randn(rows, outputs) * after[1]
    operands = [each.to(dtype) for each in (x, weight, *extras)]
    got = tuning.result(backends.Native("direct"), FusedLayer(geometry, *operands, after[2]))
    x, weight, bias, residual = (each.double() for each in operands)
    want = activate(after[2], F.linear(x, weight, bias) + residual)
    assert got.dtype == dtype
    torch.testing.assert_close(got.double(), want, rtol=torch.finfo(dtype).eps, atol=1e-4)


@thorough
@given(st.integers(1, 9), widths, st.booleans(), st.sampled_from([0, 100]))
def test_layer_and_rms_norm(rows, width, centered, offset):
    x, weight, bias = torch.randn(rows, width) + offset, torch.randn(width), torch.randn(width)
    norm = F.layer_norm if centered else F.rms_norm
    want = norm(x.double(), [width], weight.double(), eps=1e-5) + bias
    assert_near(native.normalize(x, weight, bias, 1e-5, centered), want)


@thorough
@given(pairs(1, 3), st.integers(1, 5), widths, st.booleans())
def test_rotation(counts, length, half, is_shared):
    x = torch.randn(counts[0], length, counts[1], 2 * half).transpose(1, 2)
    cos, sin = torch.randn(2, 1 if is_shared else counts[0], 1, length, 2 * half)
    want = x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin
    assert_near(native.rotate(x, cos, sin), want.double())


@thorough
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 25)), max_size=12), pairs(1, 2))
def test_appending_to_any_earlier_cache_changes_none_of_them(steps, counts):
    first = torch.randn(*counts, 2, 3)
    ours, theirs = [native.append(None, first)], [first]
    for age, length in steps:
        place = -1 - age % len(ours)
        fresh = torch.randn(counts[0], length, counts[1], 3).transpose(1, 2)
        ours.append(native.append(ours[place], fresh))
        theirs.append(torch.cat([theirs[place], fresh], 2))
    assert all(map(torch.equal, ours, theirs))


def test_the_latest_cache_grows_in_place():
    cache = native.append(None, torch.ones(1, 2, 3, 4))
    assert native.append(cache, torch.ones(1, 2, 1, 4)).data_ptr() == cache.data_ptr()


def test_attention_keeps_nan():
    q, k = torch.ones(1, 1, 2, 4), torch.ones(1, 1, 3, 4)
    q[0, 0, 1, 0] = torch.nan
    assert native.attend(q, k, k, None, False, 1.0).isnan().any(-1).flatten().tolist() == [0, 1]


def test_packed_weights_that_share_memory_outlive_their_neighbours():
    x, weights = torch.randn(1, 512), torch.randn(40, 500, 512)
    packed = [native.pack_linear(weight) for weight in weights]
    kept = packed[::7]
    packed = [native.pack_linear(-weight) for weight in weights]
    for ours, weight in zip(kept, weights[::7], strict=True):
        assert_near(native.linear(x, ours, None, None, 0, 500), x.double() @ weight.double().T)
