"""The executor overwrites values that nothing else holds, and must never touch any other."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prunus.compiler.kernels import native
from prunus.compiler.passes.prepare import WeightList
from prunus.compiler.runtime.executor import Executor
from prunus.compiler.steps import Listing, Step, StepInput

aten = torch.ops.aten
SIDE = 6

# Each takes two square matrices, and gives steps. `own` refers to the first step's result.
MOVES = {
    "transpose": lambda a, b, own: [(aten.transpose.int, a, -1, 0)],
    "reshape": lambda a, b, own: [
        (aten.reshape.default, a, [-1, 4]),
        (aten.reshape.default, own, [SIDE, SIDE]),
    ],
    "product": lambda a, b, own: [(aten.mul.Tensor, a, b)],
    "square": lambda a, b, own: [(aten.mul.Tensor, a, a)],
    "by a number": lambda a, b, own: [(aten.mul.Tensor, a, 0.5)],
    "by a row": lambda a, b, own: [(aten.sum.dim_IntList, a, [0]), (aten.mul.Tensor, own, b)],
    "by a mask": lambda a, b, own: [(aten.gt.Scalar, a, 0), (aten.mul.Tensor, own, b)],
    "stack": lambda a, b, own: [(aten.stack.default, [a, b, a]), (aten.select.int, own, 0, 2)],
    "view": lambda a, b, own: [(aten.alias.default, a)],
    "itself": lambda a, b, own: [(aten.to.dtype, a, torch.float32)],
    "fresh": lambda a, b, own: [(aten.sin.default, a)],
}
picks = st.integers(0, 3)


@pytest.fixture(autouse=True, scope="module")
def kernels():
    if not native.CORE.available():
        pytest.skip("needs x86 and a C++ compiler")


@settings(max_examples=1000, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(list(MOVES)), picks, picks), min_size=1, max_size=8),
    st.lists(picks, min_size=1, max_size=3),
)
def test_any_program_gives_torchs_results_and_leaves_inputs_and_weights(moves, wanted):
    inputs = [torch.randn(SIDE, SIDE), torch.randn(SIDE, SIDE)]
    values, steps = [tensor.clone() for tensor in inputs], []
    matrices = [StepInput(0), StepInput(1)]

    def recent(age):
        return matrices[-1 - age % len(matrices)]

    for name, first, second in moves:
        for target, *args in MOVES[name](recent(first), recent(second), StepInput(len(values))):
            steps.append(Step(target, tuple(args), {}))
            values.append(target(*steps[-1].operands(values)[0]))
        matrices.append(StepInput(len(values) - 1))
    outputs = [recent(age) for age in wanted]

    executor = Executor(Listing([], 2, steps, outputs))
    got = executor([], inputs[:1], WeightList(inputs[1:]))

    expected = [values[output.place] for output in outputs]
    torch.testing.assert_close(list(got), expected, rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(inputs, values[:2], rtol=0, atol=0, check_stride=True)


def test_a_product_with_zeros_that_have_no_memory():
    steps = [
        Step(aten.sin.default, (StepInput(0),), {}),
        Step(aten._efficientzerotensor.default, ([2, 3],), {}),
        Step(aten.mul.Tensor, (StepInput(1), StepInput(2)), {}),
    ]
    executor = Executor(Listing([], 1, steps, [StepInput(3)]))
    (got,) = executor([], [torch.ones(2, 3)], WeightList())
    assert torch.equal(got.clone(), torch.zeros(2, 3))


def test_a_reshape_that_does_not_fit_raises():
    steps = [
        Step(aten.sin.default, (StepInput(0),), {}),
        Step(aten.reshape.default, (StepInput(1), [5, 2]), {}),
    ]
    executor = Executor(Listing([], 1, steps, [StepInput(2)]))
    with pytest.raises(RuntimeError, match="invalid for input of size 6"):
        executor([], [torch.ones(2, 3)], WeightList())
