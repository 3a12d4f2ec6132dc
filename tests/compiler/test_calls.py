"""A compiled model is called as the model is, or says why it runs eagerly."""

import types
import warnings
from collections import deque, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from compiler_support import Function, Net, assert_close, assert_follows, images, operators
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import prunus
from prunus.compiler import private
from prunus.compiler.kernels import native
from prunus.compiler.runtime import building, cuda

Pair = namedtuple("Pair", "left right")


def test_nested_arguments_and_results_keep_their_types():
    def forward(m, pair, *, extras):
        y = m.layer(pair.left) * extras["gain"] + pair.right
        return {"pair": Pair(y, None), "again": [y, extras["name"]], "weight": m.layer.weight}

    model = Function(forward, layer=nn.Linear(3, 3))
    fast, x = prunus.compile(model, codegen=False), torch.randn(2, 3)
    got = assert_follows(fast, model, Pair(x, x + 1), extras={"gain": 2, "name": "n"})
    assert isinstance(got["pair"], Pair) and got["again"][1] == "n"
    got["weight"].zero_()
    assert_follows(fast, model, Pair(x, -x), extras={"gain": 2, "name": "n"})
    assert fast.compilations == 1
    assert_follows(fast, model, Pair(x, x), extras={"gain": 3, "name": "n"})


@pytest.mark.parametrize("codegen", [False, True])
def test_inputs_may_have_any_layout_and_results_have_the_eager_one(codegen, inductor):
    model = nn.Conv2d(3, 4, 3).eval()
    fast, x = prunus.compile(model, codegen=codegen), images()
    assert assert_follows(fast, model, x).is_contiguous()
    assert_follows(fast, model, x.transpose(2, 3))
    assert fast.compilations == 1


def test_the_compiled_module_stands_for_the_model():
    model = Net()
    fast = prunus.compile(model)
    assert isinstance(fast, nn.Module) and fast.head is model.head
    assert list(fast.state_dict()) == list(model.state_dict())
    assert list(map(id, fast.parameters())) == list(map(id, model.parameters()))
    fast.gain = 3.0
    assert model.gain == 3.0 and fast.train().training and model.training


def test_the_compiled_module_follows_a_container_that_loses_an_item():
    model = nn.Sequential(nn.ReLU(), nn.Linear(2, 2)).eval()
    fast = prunus.compile(model)
    del model[0]
    model.append(nn.Linear(2, 2))
    assert [name for name, _ in fast.named_parameters()] == list(model.state_dict())


def test_compiling_leaves_no_mark_on_a_model_that_caches():
    def forward(m, x):
        if m.cache.get("ramp") is None:
            m.cache["ramp"] = torch.arange(x.shape[-1]) * m.slope
        return x + m.cache["ramp"]

    model = Function(forward, cache={}, slope=nn.Parameter(torch.tensor(2.0)))
    fast, state = prunus.compile(model, codegen=False), torch.get_rng_state()
    assert fast(torch.zeros(3)).tolist() == [0, 2, 4] and fast.compilations == 1
    assert model.cache == {} and torch.equal(torch.get_rng_state(), state)


def test_a_model_that_adds_hooks_when_it_is_first_asked_for_hidden_states_compiles():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaModel(
        transformers.LlamaConfig(vocab_size=9, intermediate_size=8, **sizes)
    ).eval()
    fast = prunus.compile(model, codegen=False)
    assert_follows(fast, model, torch.tensor([[1, 2]]), output_hidden_states=True)


def test_the_graph_cache_is_bounded_and_drops_the_least_recently_used():
    model = nn.Linear(3, 2).eval()
    fast = prunus.compile(model, dynamic=False, max_graphs=2)
    for batch in 1, 2, 1:
        assert_follows(fast, model, torch.randn(batch, 3))
    with pytest.warns(UserWarning, match="max_graphs"):
        fast(torch.randn(3, 3))
    fast(torch.randn(1, 3))
    assert fast.compilations == 3
    fast(torch.randn(2, 3))
    assert fast.compilations == 4


@pytest.mark.parametrize("codegen", [False, True])
def test_one_dynamic_graph_serves_all_batches_and_lengths(codegen, inductor):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Function(lambda m, x: m.layer(x), layer=layer)
    fast = prunus.compile(model, dynamic=[0, 1], codegen=codegen)
    for batch, length in (2, 5), (3, 3), (7, 11):
        assert_follows(fast, model, torch.randn(batch, length, 8))
    assert fast.compilations == 1


def test_one_dynamic_graph_serves_all_images_although_the_model_reads_no_size(inductor):
    model = Net()
    fast = prunus.compile(model, dynamic=True)
    for shape in (2, 3, 6, 7), (5, 3, 4, 4):
        assert_follows(fast, model, torch.randn(shape))
    assert fast.compilations == 1


def test_slices_of_one_tensor_share_a_dynamic_graph():
    model, rows = nn.Linear(3, 2).eval(), torch.randn(12, 1, 3)
    fast = prunus.compile(model, dynamic=[0], codegen=False)
    for x in *rows.split(4), rows.view(1, 12, 3).transpose(0, 1):
        assert_follows(fast, model, x)
    assert fast.compilations == 1


def test_a_dynamic_graph_keeps_to_the_branch_that_it_traced():
    model = Function(lambda m, x: x * 2 if x.shape[0] > 4 else x * 3)
    fast = prunus.compile(model, dynamic=True, codegen=False)
    for size in 5, 9, 3, 4, 1:
        assert_follows(fast, model, torch.randn(size))
    assert fast.compilations == 3


def test_threads_may_call_while_others_compile_and_refresh():
    model = Net()
    fast = prunus.compile(model, dynamic=False)
    inputs = [images(1 + index % 3) for index in range(120)]
    wanted = [model(x) for x in inputs]

    def call(index):
        if index % 10 == 0:
            fast.refresh()
        return fast(inputs[index])

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(call, range(len(inputs)))), wanted)
    assert fast.compilations == 3


@pytest.mark.parametrize("missing", [(private, "has_cpp_compiler"), (native, "is_x86")])
def test_without_a_compiler_or_off_x86_the_rewritten_graph_runs(monkeypatch, missing):
    monkeypatch.setattr(*missing, lambda: False)
    monkeypatch.setattr(private, "inductor", None)
    model = Net()
    fast = prunus.compile(model)
    building._note_missing_compiler.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as said:
        for x in images(), images(3):
            assert_close(fast(x), model(x))
    notes = [str(each.message) for each in said if "prunus" in str(each.message)]
    assert ["no C++ compiler" in note for note in notes] == [True] * (missing[0] is private)
    left = [name for name in operators(fast) if "mkldnn" not in name]
    assert not any("batch_norm" in name or "prunus" in name for name in left)


def test_a_failure_of_inductor_costs_only_speed(monkeypatch, inductor):
    monkeypatch.setattr(private, "inductor", lambda *_: 1 / 0)
    model, x = Net(), images()
    with pytest.warns(UserWarning, match="uncompiled.*ZeroDivisionError"):
        assert_close(prunus.compile(model)(x), model(x))


def test_a_failure_to_prepare_a_weight_runs_eagerly():
    model, x = Function(lambda m, x: m.table.to_sparse() @ x, table=torch.eye(3)), torch.randn(3, 3)
    with pytest.warns(UserWarning, match="eagerly, because compiling failed with"):
        assert_close(prunus.compile(model, codegen=False)(x), x)


def count_calls(m, x):
    m.calls += 1
    return x


def keep_result(m, x):
    m.last = x * 2
    return x


def advance(m, x):
    m.total = m.total + 1
    return x


def hooked():
    model = Function(lambda m, x: m.layer(x), layer=nn.ReLU())
    model.layer.register_forward_hook(lambda *_: None)
    return model


def hooked_inside():
    inner = prunus.compile(nn.ReLU().eval())
    inner.register_forward_hook(lambda _, args, result: result * 2)
    return nn.Sequential(inner).eval()


def closure():
    layer = nn.Linear(3, 3)
    return Function(lambda m, x: layer(x), layer=layer)


EAGER = {
    r"tensor values at .*test_calls.py:\d+": lambda: Function(lambda m, x: x if x.sum() else -x),
    "each call changes 'calls'": lambda: Function(count_calls, calls=0),
    "stores a result in 'last'": lambda: Function(keep_result),
    "each call changes 'total'": lambda: Function(
        lambda m, x: advance(m, x) + m.total * 0, total=torch.zeros(())
    ),
    "writes into 'seen'": lambda: Function(lambda m, x: x + 0 * m.seen.add_(1), seen=torch.ones(1)),
    "writes into an argument": lambda: Function(lambda m, x: x.relu_()),
    "'layer' has a forward hook": hooked,
    "'0' has a forward hook": hooked_inside,
    "the model is TorchScript": lambda: torch.jit.script(nn.Linear(3, 3).eval()),
    "through a closure": closure,
    "shared memory": lambda: nn.Linear(3, 3).eval().share_memory(),
}


@pytest.mark.parametrize("reason", EAGER)
def test_what_cannot_be_captured_runs_eagerly_and_says_why_once(reason, recwarn):
    model, x = EAGER[reason](), torch.randn(2, 3)
    fast = prunus.compile(model, codegen=False)
    with pytest.warns(UserWarning, match=reason):
        assert_close(fast(x), model(x))
    assert_follows(fast, model, x)
    assert fast.compilations == 0


def started(model, first):
    model.state = first if model.state is None else model.state
    return model.state


@pytest.mark.parametrize(
    ("forward", "state", "wanted"),
    [
        (lambda m, x: m.state.append(x) or sum(m.state), deque(maxlen=2), [1, 2, 2]),
        (lambda m, x: m.state.append(1) or x * len(m.state), [], [1, 2, 3]),
        (lambda m, x: x * m.state.pop(), [1, 2, 3], [3, 2, 1]),
        (lambda m, x: setattr(m, "state", m.state + "a") or x * len(m.state), "", [1, 2, 3]),
        (lambda m, x: setattr(m, "state", (m.state or 0) + 1) or x * m.state, None, [1, 2, 3]),
        (lambda m, x: started(m, []).append(1) or x * len(m.state), None, [1, 2, 3]),
        (lambda m, x: x * started(m, torch.zeros(())).add_(1), None, [1, 2, 3]),
        (
            lambda m, x: setattr(m, "state", started(m, torch.ones(())) * 2) or x * m.state,
            None,
            [2, 4],
        ),
    ],
)
def test_state_in_containers_and_text_advances_as_in_eager(forward, state, wanted):
    fast = prunus.compile(Function(forward, state=state), codegen=False)
    with pytest.warns(UserWarning, match="each call"):
        assert [fast(torch.ones(())).item() for _ in wanted] == wanted


def test_a_list_or_dict_of_the_caller_s_is_filled_as_in_eager():
    x, found, named = torch.ones(()), [], {"y": None}
    for fill, given in (lambda out, y: out.append(y), found), (lambda d, y: d.update(y=y), named):
        model = Function(lambda m, x, out: m.fill(out, x * 2) or x, fill=fill)
        fast = prunus.compile(model)
        fast(x, given)
        assert fast.compilations == 1
    assert found == [2] and named == {"y": 2}


def test_a_layer_that_leaves_train_mode_is_compiled_after_all():
    model = Net()
    fast = prunus.compile(model, codegen=False)
    model.norm.train()
    with pytest.warns(UserWarning, match="writes into 'norm"):
        fast(images())
    assert_follows(fast, model.eval(), images())
    assert fast.compilations == 1


def test_gradients_and_observers_get_the_eager_model():
    model, x = Net(), images()
    fast = prunus.compile(model)
    with torch.enable_grad(), pytest.warns(UserWarning, match="requires gradients"):
        assert fast(x.clone().requires_grad_()).requires_grad
    with FlopCounterMode(display=False) as counter:
        fast(x)
    assert_close(torch.vmap(fast)(x[None]), model(x)[None])
    assert counter.get_total_flops() > 0 and fast.compilations == 0


def test_a_wrong_input_raises_the_model_s_own_error_and_spoils_nothing():
    model = nn.Linear(3, 2).eval()
    fast = prunus.compile(model, codegen=False)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(torch.randn(2, 4))
    assert_follows(fast, model, torch.randn(2, 3))


def test_a_sequence_that_is_too_long_raises_and_spoils_nothing():
    model = Function(lambda m, x: x + m.places(torch.arange(len(x))), places=nn.Embedding(4, 3))
    fast = prunus.compile(model, dynamic=False)
    fast(torch.randn(4, 3))
    with pytest.raises(IndexError):
        fast(torch.randn(5, 3))
    assert_follows(fast, model, torch.randn(4, 3))
    assert fast.compilations == 1


def test_an_index_out_of_range_raises_torch_s_own_error(inductor):
    def forward(m, ids, rows, columns):
        return m.words(ids)[rows].gather(1, columns) * 2

    model = Function(forward, words=nn.Embedding(5, 4))
    fast = prunus.compile(model)
    good = [torch.tensor([4, 0, 2]), torch.tensor([-1, 0]), torch.tensor([[3], [1]])]
    assert_follows(fast, model, *good)
    for at in range(3):
        bad = [*good[:at], good[at] + 9, *good[at + 1 :]]
        with pytest.raises((IndexError, RuntimeError)) as eager:
            model(*bad)
        with pytest.raises(eager.type) as ours:
            fast(*bad)
        assert str(ours.value) == str(eager.value)


def test_train_mode_is_refused_when_compiling_and_when_calling():
    model = Net()
    fast = prunus.compile(model)
    model.train()
    for attempt in lambda: prunus.compile(model), lambda: fast(images()):
        with pytest.raises(prunus.PrunusError, match=r"model\.eval\(\)"):
            attempt()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("resnet18", {}, "Cannot compile a str"),
        (nn.ReLU().eval(), {"dynamic": "batch"}, "list of input dimensions"),
        (nn.ReLU().eval(), {"dynamic": 0}, "list of input dimensions"),
        (nn.ReLU().eval(), {"max_graphs": 0}, "1 or more"),
    ],
)
def test_bad_arguments_are_named(model, options, message):
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.compile(model, **options)


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_cuda_graphs_may_be_off_and_a_failed_capture_costs_only_speed(cuda_graphs, monkeypatch):
    def fail(*_):
        attempts.append(1)
        raise RuntimeError("operation not permitted when stream is capturing")

    attempts, model, x = [], nn.Tanh().eval(), torch.randn(3)
    monkeypatch.setattr(native, "is_x86", lambda: False)
    monkeypatch.setattr(cuda, "can_record", lambda _: True)
    monkeypatch.setattr(cuda, "Recording", fail)
    fast = prunus.compile(model, cuda_graphs=cuda_graphs)
    with warnings.catch_warnings(record=True, action="always") as said:
        assert_close([fast(x), fast(x)], [model(x)] * 2)
    notes = [each for each in said if "without a CUDA graph" in str(each.message)]
    assert len(attempts) == len(notes) == cuda_graphs and fast.compilations == 1


def test_a_write_into_an_opaque_argument_reaches_the_caller():
    context = types.SimpleNamespace()
    fast = prunus.compile(Function(lambda m, x, context: setattr(context, "hidden", -x) or x + 1))
    with pytest.warns(UserWarning, match="SimpleNamespace"):
        fast(torch.ones(2), context)
    assert context.hidden.tolist() == [-1, -1]


def test_a_random_tensor_that_the_model_keeps_is_drawn_once():
    def forward(m, x):
        m.noise = torch.randn(2) if m.noise is None else m.noise
        return x + m.noise

    fast = prunus.compile(Function(forward, noise=None))
    with pytest.warns(UserWarning, match="noise"):
        assert torch.equal(fast(torch.ones(2)), fast(torch.ones(2)))


@pytest.mark.parametrize("state", [[0], (0,), np.zeros(1, int)])
def test_state_that_is_replaced_by_a_new_container_advances(state):
    def forward(m, x):
        m.state = m.state + 1 if isinstance(state, np.ndarray) else type(state)([m.state[0] + 1])
        return x * int(m.state[0])

    fast = prunus.compile(Function(forward, state=state))
    with pytest.warns(UserWarning, match="each call changes"):
        assert [int(fast(torch.ones(1))) for _ in range(3)] == [1, 2, 3]
