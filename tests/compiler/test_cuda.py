import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compiler_support import (
    Function,
    Net,
    add_lora,
    assert_close,
    assert_follows,
    derived_weights,
    images,
    llama,
    strictly,
)
from torch import nn

import prunus
from prunus.compiler.runtime import cuda

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Convolutions in float32 use TF32 by default.
TOLERANCES = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def mlp(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)).eval()


@pytest.mark.parametrize("codegen", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_cuda_graph_follows_weights_and_loras_in_fixed_buffers(dtype, codegen):
    model, x = Net().to("cuda", dtype), images().to("cuda", dtype)
    fast = prunus.compile(model, codegen=codegen)

    def addresses():
        assert_close(fast(x), model(x), TOLERANCES[dtype])
        return [value.data_ptr() for value in derived_weights(fast)]

    first = addresses()
    assert isinstance(fast._engine._programs[0].recording, cuda.Recording)
    model.load_state_dict(Net().state_dict())
    assert addresses() == first
    add_lora(model, "a", ["conv", "head"]).to("cuda", dtype)
    assert addresses() == first and fast.compilations == 1


def test_results_outlive_later_calls_on_any_stream():
    model = nn.Linear(8, 8).cuda().eval()
    fast, inputs, results = prunus.compile(model), torch.randn(6, 2, 8, device="cuda"), []
    torch.cuda.synchronize()
    for x in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(fast(x))
    torch.cuda.synchronize()
    assert_close(torch.stack(results), model(inputs))


def test_work_on_the_cpu_and_dynamic_shapes_run_without_a_cuda_graph():
    model = Function(lambda m, x, step: m.layer(x) * step.to(x), layer=nn.Linear(8, 8)).cuda()
    for options in {}, {"dynamic": [0]}:
        fast = prunus.compile(model, **options)
        for step in 1.0, 2.0:
            assert_follows(fast, model, torch.randn(3, 8, device="cuda"), torch.tensor(step))
        assert not isinstance(fast._engine._programs[0].recording, cuda.Recording)


def test_moving_to_the_gpu_compiles_again():
    model = nn.Linear(8, 8).eval()
    fast, x = prunus.compile(model), torch.randn(2, 8)
    fast(x)
    assert_follows(fast.cuda(), model, x.cuda())
    assert fast.compilations == 2


@pytest.mark.parametrize("kind", ["fused", "foreach", "data"])
def test_a_step_by_a_kernel_that_keeps_the_mark_is_followed(kind):
    model, x = mlp().cuda(), torch.randn(2, 8, device="cuda")
    fast = prunus.compile(model)
    before = assert_follows(fast, model, x)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    if kind == "data":
        torch._foreach_mul_([weight.data for weight in model.parameters()], 2.0)
    else:
        torch.optim.AdamW(model.parameters(), lr=0.1, **{kind: True}).step()
    assert not torch.allclose(assert_follows(fast, model, x), before)
    assert fast.compilations == 1


def test_a_failed_capture_leaves_the_gpu_and_its_random_numbers_working(monkeypatch):
    model, x = mlp().cuda(), torch.randn(2, 8, device="cuda")
    record = cuda.Recording

    def waiting(run, *operands):
        return record(lambda *tensors: [tensors[0].sum().item(), run(*tensors)][1], *operands)

    monkeypatch.setattr(cuda, "Recording", waiting)
    fast = prunus.compile(model)
    with pytest.warns(match="without a CUDA graph"):
        fast(x)
    assert_follows(fast, model, torch.randn(2, 8, device="cuda"))


def test_a_stored_program_is_loaded_and_recorded(programs):
    x = torch.randn(2, 8, device="cuda")
    prunus.compile(mlp().cuda())(x)
    (stored,) = programs.glob("*.json")
    written, model = stored.stat().st_ino, mlp().cuda()
    fast = prunus.compile(model)
    assert_follows(fast, model, x)
    assert fast._engine._programs[0].recording and stored.stat().st_ino == written


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_generation_gives_the_eager_logits(dtype):
    model, ids = llama().to("cuda", dtype), torch.randint(3, 40, (2, 5), device="cuda")
    fast = prunus.compile(model)
    options = {"min_new_tokens": 40, "max_new_tokens": 40}
    with strictly():
        got = fast.generate(ids, **options, return_dict_in_generate=True, output_logits=True)
    want = model(got.sequences[:, :-1]).logits[:, 4:].float()
    assert_close(torch.stack(got.logits, 1), want, 2 * TOLERANCES[dtype])
    assert fast.compilations == 2


@pytest.mark.parametrize("options", [{"bits": 8}, {"activations": "dynamic"}, {"bits": 4}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_quantised_model_stays_small_and_follows_new_weights_and_a_lora(options, dtype):
    def quantized():
        model = nn.Sequential(nn.Embedding(50, 256), *mlp(256)).to("cuda", dtype).eval()
        prunus.quantize(model, ids, **options)
        return model

    def check():
        for x in ids, ids[:1, :1], ids[:2, :4]:
            with strictly():
                assert_close(fast(x), model(x), max(1e-2, TOLERANCES[dtype]))

    ids = torch.randint(50, (3, 9), device="cuda")
    model = quantized()
    fast = prunus.compile(model)
    check()
    count = fast.compilations
    model.load_state_dict(quantized().state_dict())
    check()
    assert fast.compilations == count
    assert sum(each.nbytes for each in derived_weights(fast)) < 1.1 * (2 * 256 + 50) * 256
    add_lora(model, "a", ["1"]).to("cuda", dtype)
    check()


def test_four_threads_get_right_results_with_a_weight_swap_between_rounds():
    model, inputs = mlp().cuda(), torch.randn(32, 2, 8, device="cuda")
    fast = prunus.compile(model)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(3):
            model.load_state_dict(mlp().state_dict())
            assert_close(torch.stack(list(pool.map(fast, inputs))), model(inputs))
    assert fast.compilations == 1


def test_compiling_two_shapes_holds_the_weights_about_twice():
    gc.collect()
    before = torch.cuda.memory_allocated()
    layers = (nn.Linear(4096, 4096, device="cuda", dtype=torch.bfloat16) for _ in range(40))
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 4096).to("cuda", torch.bfloat16)
    weights = torch.cuda.memory_allocated() - before
    torch.cuda.reset_peak_memory_stats()
    fast = prunus.compile(model)
    for each in x, x[:1]:
        assert_close(fast(each), model(each), 5e-2)
    assert (torch.cuda.max_memory_allocated() - before) / weights < 2.2
