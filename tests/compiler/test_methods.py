"""A model's other methods run compiled, and objects among the arguments work as in eager."""

import copy
from dataclasses import dataclass

import pytest
import torch
from compiler_support import Function, assert_close, assert_follows, strictly
from torch import nn

import prunus


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
        self.head = nn.Linear(3, 2)
        self.last_count = None

    def forward(self, x):
        return self.head(self.layers[0](x))

    def encode(self, rows):
        self.eval()
        return self(torch.tensor(rows)) + self.forward(torch.tensor(rows))

    def features(self, x):
        for layer in self.layers[:2]:
            x = layer(x).relu()
            yield x

    def note(self, count):
        self.last_count = count
        return self

    def wrap_head(self):
        self.head = nn.Sequential(self.head, nn.Tanh())
        self.layers.append(self.layers[0])
        return [type(module) for module in self.modules()], copy.deepcopy(self)


def test_a_method_that_calls_the_model_shares_its_graph():
    model, rows = Encoder().eval(), [[1.0, 2.0, 3.0]]
    fast = prunus.compile(model)
    with strictly():
        assert_close(fast.encode(rows), model.encode(rows))
    assert fast.compilations == 1
    assert_follows(fast, model, torch.tensor(rows))
    assert fast.compilations == 1 and "forward" not in vars(model)


def test_a_method_that_calls_parts_has_them_compiled_and_follows_weights():
    model, x = Encoder().eval(), torch.randn(2, 3)
    fast = prunus.compile(model)
    for _ in range(2):
        with strictly():
            assert_close(list(fast.features(x)), list(model.features(x)))
        model.load_state_dict(Encoder().state_dict())
    assert fast.compilations == 2


def test_a_method_changes_the_model_itself_and_leaves_no_stand_in_there():
    model = Encoder().eval()
    fast, head = prunus.compile(model), model.head
    assert fast.note(3) is model and model.last_count == 3
    kinds, twin = fast.wrap_head()
    assert model.head[0] is head and model.layers[2] is model.layers[0]
    assert kinds == [type(module) for module in twin.modules()]
    assert set(kinds) == {Encoder, nn.ModuleList, nn.Linear, nn.Sequential, nn.Tanh}


def test_in_train_mode_a_method_has_gradients():
    model = Encoder().eval()
    fast = prunus.compile(model).train()
    with torch.enable_grad():
        assert next(fast.features(torch.ones(3))).requires_grad
    assert fast.compilations == 0


@dataclass
class Memory:
    rows: torch.Tensor
    count: int = 0


def test_an_object_is_changed_as_in_eager_and_its_counter_becomes_an_input():
    def forward(m, x, memory):
        memory.rows = torch.cat([memory.rows, x])
        memory.count += 3
        return memory.rows.sum(0) / memory.count, memory

    model = Function(forward)
    fast, ours, theirs = prunus.compile(model), Memory(torch.ones(2, 3)), Memory(torch.ones(2, 3))
    for x in torch.randn(7, 1, 3):
        with strictly():
            got, returned = fast(x, ours)
        assert_close(got, model(x, theirs)[0])
        assert returned is ours and ours.count == theirs.count
    assert fast.compilations == 2


def test_an_argument_that_no_graph_can_hold_may_be_passed_but_not_read():
    generator, x = torch.Generator(), torch.ones(2)
    unread = Function(lambda m, x, g: (x * isinstance(g, torch.Generator), g))
    with strictly():
        got = prunus.compile(unread)(x, generator)
    assert got[0].tolist() == [1, 1] and got[1] is generator
    with pytest.warns(UserWarning, match="argument that is a set"):
        assert prunus.compile(Function(lambda m, x, s: x * len(s)))(x, {1, 2}).tolist() == [2, 2]


def test_a_result_with_slots_is_made_anew_for_each_call():
    @dataclass(slots=True)
    class Result:
        y: torch.Tensor

    fast = prunus.compile(Function(lambda m, x: Result(x * 2)))
    with strictly():
        results = [fast(torch.full((), value)) for value in (1.0, 2.0)]
    assert [result.y for result in results] == [2, 4]
