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
)
from torch import nn

import prunus
from prunus.compiler.runtime import cuda

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Convolutions in float32 use TF32 by default.
TOLERANCES = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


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
