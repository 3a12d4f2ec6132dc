import copy

import pytest
import torch
from torch import nn
from training_support import assert_same_weights, mlp

import prunus

DATA = list(torch.randn(6, 8, 8))


class Graph:
    def __init__(self, x):
        self.x = x


class Listing(Graph):
    def __call__(self, *keys):
        for key in keys:
            yield key, getattr(self, key)


class Calling(Graph):
    def __call__(self, key):
        return getattr(self, key)


class OnGraphs(nn.Sequential):
    def forward(self, graph):
        return super().forward(graph.x)


def pruned(model, example, data):
    model = copy.deepcopy(model)
    prunus.prune(model, example, ratio=0.5, data=data)
    return model


@pytest.mark.parametrize(("kind", "bare"), [(Graph, True), (Listing, True), (Calling, False)])
def test_a_batch_object_is_data(kind, bare):
    graphs = [kind(x) for x in DATA]
    model = pruned(OnGraphs(*mlp()), graphs[0] if bare else (graphs[0],), graphs)
    assert_same_weights(model, pruned(OnGraphs(*mlp()), (graphs[0],), [(g,) for g in graphs]))


def test_an_object_that_calls_the_model_is_a_function():
    class Caller(Graph):
        def __call__(self, model):
            return model(self.x)

    callers = [Caller(x) for x in DATA]
    functions = [caller.__call__ for caller in callers]
    assert_same_weights(pruned(mlp(), callers[0], callers), pruned(mlp(), DATA[0], functions))


@pytest.mark.parametrize("form", [lambda x: x, lambda x: {"input": x}, prunus.Inputs])
def test_an_iterator_may_refill_one_buffer(form):
    def stream():
        buffer = torch.empty(8, 8)
        batch = form(buffer)
        for x in DATA:
            buffer.copy_(x)
            yield batch

    assert_same_weights(pruned(mlp(), DATA[0], stream()), pruned(mlp(), DATA[0], DATA))


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_blank_data_is_refused(value):
    with pytest.raises(prunus.PrunusError, match="blank"):
        pruned(mlp(), DATA[0], [(torch.full((4, 8), value), torch.arange(4))] * 3)


def test_more_examples_may_be_a_generator():
    analysis = prunus.analyze(mlp(), DATA[0], more_examples=(x for x in DATA[1:3]))
    assert len(analysis.findings.tape.eval_runs) == 3
    with pytest.raises(prunus.PrunusError, match="even if there is only one"):
        prunus.analyze(mlp(), DATA[0], more_examples=DATA[1])
