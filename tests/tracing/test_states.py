import copy

import identities
import pytest
import torch
from torch import nn

import prunus

X = torch.randn(3, 5, 8)


class Streaming(nn.Module):
    def __init__(self, layer, width=32):
        super().__init__()
        self.first, self.layer, self.last = nn.Linear(8, 16), layer, nn.Linear(width, 4)

    def forward(self, x, state=None):
        x = self.first(x).relu()
        if isinstance(self.layer, nn.RNNCellBase):
            state = self.layer(x[:, 0], state)
            return self.last(state[0] if isinstance(state, tuple) else state), state
        y, state = self.layer(x, state)
        return self.last(y), state


MODELS = {
    "gru": lambda: Streaming(nn.GRU(16, 32, 2, batch_first=True)),
    "lstm": lambda: Streaming(nn.LSTM(16, 32, batch_first=True, bidirectional=True), 64),
    "projected": lambda: Streaming(nn.LSTM(16, 48, proj_size=32, batch_first=True)),
    "gru cell": lambda: Streaming(nn.GRUCell(16, 32)),
    "lstm cell": lambda: Streaming(nn.LSTMCell(16, 32)),
}


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_state_shrinks_on_request(name, given):
    model = MODELS[name]().eval()
    example = (X, model(X)[1]) if given else X
    dense, groups = copy.deepcopy(model), prunus.analyze(model, example).groups
    assert list(prunus.prune(copy.deepcopy(model), example, ratio=0.5).plan.keep) == ["first"]
    keep = prunus.prune(model, example, ratio=0.5, kinds=["hidden", "state"]).plan.keep
    assert model.layer.hidden_size == dense.layer.hidden_size // 2
    zeroed = identities.zeroed(dense, groups, keep)
    torch.testing.assert_close(model(X, model(X)[1])[0], zeroed(X, zeroed(X)[1])[0])


@torch.no_grad()
def test_data_may_hold_states_of_the_dense_width():
    model = MODELS["lstm"]().eval()
    data = [(x, model(x)[1]) for x in torch.randn(4, 3, 5, 8)]
    prunus.prune(model, data[0], ratio=0.5, kinds=["hidden", "state"], data=data, steps=2)
    assert model(X)[1][0].shape[-1] == 16


def test_a_state_that_other_code_reads_stays():
    class Reads(Streaming):
        def forward(self, x, state):
            y, after = super().forward(x, state)
            return y + state[..., 31].sum(), after

    model = Reads(nn.GRU(16, 32, batch_first=True))
    assert [group.kind for group in prunus.analyze(model, (X, torch.ones(1, 3, 32))).groups] == [
        "hidden"
    ]


@pytest.mark.filterwarnings("ignore:The masks free")
def test_shrink_leaves_the_width_of_a_state():
    model = MODELS["gru"]().eval()
    prunus.sparsify(model, X, sparsity=0.5, pattern="channel", kinds=["hidden", "state"])
    prunus.shrink(model, X)
    assert (model.layer.input_size, model.layer.hidden_size) == (8, 32)
