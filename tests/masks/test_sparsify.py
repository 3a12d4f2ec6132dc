"""Patterns, importances and the weights that they apply to."""

import copy
import warnings

import model_folders
import pytest
import torch
from torch import nn

import prunus
from prunus.calibration.solver import damping
from prunus.masks.patterns import Pattern
from prunus.masks.sparsegpt import sparsegpt

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

METHODS = ["magnitude", "random", "taylor", "fisher", "wanda", "sparsegpt"]


def linear(rows):
    layer = nn.Linear(len(rows[0]), len(rows), bias=False)
    layer.weight.data = torch.tensor(rows, dtype=torch.float32)
    return layer


def mlp():
    return nn.Sequential(
        nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)
    )


def correlated(count=4):
    mixing = torch.randn(4, 16) * torch.logspace(-1, 0.5, 16)
    return [torch.randn(64, 4) @ mixing + 0.05 * torch.randn(64, 16) for _ in range(count)]


def names(masks):
    return [f"{module}.{key}" for module, targets in masks.items() for key in targets]


@pytest.mark.parametrize(
    ("pattern", "want"),
    [
        ("unstructured", [[0, 0, 0, 0], [1, 1, 1, 1]]),
        ("2:4", [[0, 1, 0, 1], [1, 1, 0, 0]]),
        ("2 X 1", [[1, 1, 0, 0], [1, 1, 0, 0]]),
    ],
)
def test_the_smallest_weights_go(pattern, want):
    layer = linear([[1, -4, 2, 3], [-9, 8, 6, 5]])
    before = layer.weight.detach().clone()
    mask = prunus.sparsify(layer, sparsity=0.5, pattern=pattern)[""]["weight"]
    assert mask.tolist() == want and torch.equal(layer.weight, before * mask)


def test_a_global_ranking_takes_more_from_small_layers_but_empties_none():
    model = nn.Sequential(linear([[1, 2], [3, 4]]), linear([[5, 6], [7, 8]]))
    prunus.sparsify(model, sparsity=0.5, global_ranking=True)
    assert [layer.weight.flatten().tolist() for layer in model] == [[0, 0, 0, 4], [0, 6, 7, 8]]


def test_equal_weights_still_give_the_exact_share():
    assert prunus.sparsify(linear([[1] * 10]), sparsity=0.3)[""]["weight"].sum() == 7


def test_weights_are_found_by_what_they_are(tmp_path):
    model = nn.ModuleDict(
        {
            "lstm": nn.LSTM(8, 8),  # its bias is a bool
            "attention": nn.MultiheadAttention(8, 2, add_bias_kv=True),
            "first": nn.Linear(8, 8, bias=False),
            "twin": nn.Linear(8, 8),
            "norm": nn.LayerNorm([8, 8]),
            "table": nn.Embedding(8, 8),
            "head": nn.Linear(8, 8),
        }
    )
    model.twin.weight, model.head.weight = model.first.weight, model.table.weight
    model.layer_scale = nn.Parameter(torch.ones(8, 1, 1))
    keys = list(model.state_dict())
    masks = prunus.sparsify(model, sparsity=0.5)
    assert names(masks) == [
        *("lstm.weight_ih_l0", "lstm.weight_hh_l0"),
        *("attention.in_proj_weight", "attention.out_proj.weight", "first.weight", "twin.weight"),
    ]
    assert list(copy.deepcopy(model).state_dict()) == keys
    assert model.twin.weight is model.first.weight and model.twin.weight.count_nonzero() == 32
    prunus.save_masks(masks, tmp_path / "m.safetensors")
    loaded = prunus.load_masks(tmp_path / "m.safetensors")
    assert torch.equal(loaded["twin"]["weight"], masks["first"]["weight"].bool())
    assert names(prunus.sparsify(model, sparsity=0.5, only="head")) == [
        "table.weight",
        "head.weight",
    ]


def test_an_example_shows_which_way_a_bare_matrix_multiplies():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix, self.offset = (nn.Parameter(torch.randn(8, 8)) for _ in range(2))

        def forward(self, x):
            return x @ self.matrix + self.offset

    masks = prunus.sparsify(Model(), torch.randn(8, 8), pattern="1:4")
    assert names(masks) == [".matrix"]
    assert (masks[""]["matrix"].T.reshape(-1, 4).sum(1) == 1).all()


def test_selectors_and_shares():
    model = mlp()
    masks = prunus.sparsify(model, sparsity={"*": 0.25, model[2]: 0.75}, ignore="4")
    assert {name: float(m["weight"].mean()) for name, m in masks.items()} == {"0": 0.75, "2": 0.25}


@pytest.mark.parametrize("importance", METHODS)
def test_n_of_m_runs_along_the_input_channels_of_convolutions(importance):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.Conv2d(8, 16, 3, groups=2), nn.ConvTranspose2d(16, 4, 2)
    ).to(memory_format=torch.channels_last)
    with pytest.warns(UserWarning, match="2:4 does not fit 0.weight"):
        prunus.sparsify(model, pattern="2:4", importance=importance, data=[torch.randn(4, 3, 9, 9)])
    assert model[0].weight.all()
    for weight, dim in (model[1].weight, 1), (model[2].weight, 0):
        assert (weight.movedim(dim, -1).reshape(-1, 4).count_nonzero(1) == 2).all()


@pytest.mark.parametrize("importance", ["magnitude", "sparsegpt"])
def test_gpt2_holds_its_inputs_in_the_rows(importance):
    model = model_folders.transformer("GPT2LMHeadModel")
    data = [torch.randint(16, (2, 16))] if importance == "sparsegpt" else None
    masks = prunus.sparsify(model, pattern="2:4", importance=importance, data=data)
    assert "lm_head" not in masks
    for name in masks:
        assert (model.get_submodule(name).weight.T.reshape(-1, 4).count_nonzero(1) == 2).all()


def test_wanda_weighs_by_the_inputs_and_compares_within_rows():
    layer, x = linear([[1, 2, 3, 4], [50, 60, 70, 80]]), torch.tensor([[10.0, 1, 1, 1]])
    prunus.sparsify(layer, sparsity=0.5, importance="wanda", data=[x])
    assert layer.weight.tolist() == [[1, 0, 0, 4], [50, 0, 0, 80]]


def test_taylor_follows_the_loss():
    layer, data = linear([[1, 2], [30, 40]]), [(torch.tensor([[1.0, 2.0]]), 0)]
    prunus.sparsify(
        layer, torch.ones(1, 2), sparsity=0.5, importance="taylor", data=data,
        loss=lambda output, batch: output[0, batch[1]],
    )  # fmt: skip
    assert layer.weight.tolist() == [[1, 2], [0, 0]] and layer.weight.grad is None


def test_sparsegpt_is_the_least_squares_fit_when_the_first_columns_go():
    x, weight = torch.randn(500, 200).double().cumsum(1), torch.randn(3, 200).double()
    moments, keep = x.T @ x, (torch.arange(200) >= 150).expand(3, 200)
    got, _ = sparsegpt(weight, moments, Pattern("unstructured"), 0, keep)
    damped = moments + damping(moments) * torch.eye(200)
    torch.testing.assert_close(
        got[:, 150:], torch.linalg.solve(damped[150:, 150:], damped[150:] @ weight.T).T
    )


@pytest.mark.parametrize(
    ("pattern", "pooled"),
    [
        ("unstructured", False),
        ("unstructured", True),
        ("2:4", False),
        ("2x2", False),
        ("channel", False),
    ],
)
def test_sparsegpt_keeps_the_output_closest(pattern, pooled):
    dense, (*data, held_out), errors = mlp(), correlated(5), {}
    for importance in METHODS:
        model = copy.deepcopy(dense)
        masks = prunus.sparsify(
            model,
            sparsity=0.5,
            pattern=pattern,
            global_ranking=pooled,
            importance=importance,
            data=data,
        )
        flat = torch.cat([targets["weight"].flatten() for targets in masks.values()])
        assert pattern == "channel" or flat.mean() == 0.5
        assert all(torch.equal(model[int(i)].weight != 0, masks[i]["weight"] == 1) for i in masks)
        errors[importance] = (model(held_out) - dense(held_out)).norm().item()
    assert errors.pop("sparsegpt") < 0.7 * min(errors.values())


def test_recurrent_weights_fall_back_to_magnitude_and_say_so():
    model = nn.Sequential(nn.Linear(4, 8), nn.GRU(8, 8))
    with pytest.warns(UserWarning, match="by magnitude: 1.weight_ih_l0 and 1 more"):
        masks = prunus.sparsify(model, sparsity=0.5, data=iter([torch.randn(5, 2, 4)]))
    assert masks["1"]["weight_hh_l0"].mean() == 0.5


def test_channel_masks_shrink_to_what_prune_gives():
    model, ids = model_folders.transformer("LlamaForCausalLM"), torch.randint(16, (2, 8))
    pruned = copy.deepcopy(model)
    want = prunus.prune(pruned, ids, ratio=0.5).plan.keep
    prunus.sparsify(model, ids, sparsity=0.5, pattern="channel")
    assert prunus.shrink(model, ids).plan.keep == want
    torch.testing.assert_close(model(ids).logits, pruned(ids).logits)


def test_channel_masks_cover_the_weakest_units_and_nothing_else():
    model, x = mlp(), torch.randn(1, 16)
    weak = {0: list(range(1, 32, 2)), 2: list(range(16))}
    for index, units in weak.items():
        for tensor in model[index].weight, model[index].bias, model[index + 2].weight.T:
            tensor.data[units] *= 0.1
    want = copy.deepcopy(model)
    for index, units in weak.items():
        for tensor in want[index].weight, want[index].bias, want[index + 2].weight.T:
            tensor.data[units] = 0
    prunus.sparsify(model, x, sparsity=0.5, pattern="channel")
    torch.testing.assert_close(model.state_dict(), want.state_dict(), rtol=0, atol=0)


def test_global_channels_go_where_units_are_weak():
    model, x = mlp(), torch.randn(1, 16)
    for tensor in model[2].weight, model[2].bias, model[4].weight.T:
        tensor.data[:24] *= 1e-3
    masks = prunus.sparsify(model, x, sparsity=0.375, pattern="channel", global_ranking=True)
    assert "0" not in masks and masks["2"]["bias"].tolist() == [0] * 24 + [1] * 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "how much"),
        ({"sparsity": 50}, "share to remove"),
        ({"sparsity": 0.3, "pattern": "2:4"}, "sparsity of 0.5"),
        ({"pattern": "4:2"}, "no pattern"),
        ({"pattern": "2:5"}, "does not fit"),
        ({"pattern": "2:4", "global_ranking": True}, "every layer alike"),
        ({"sparsity": 0.5, "loss": max}, "needs data"),
        ({"sparsity": 0.5, "pattern": "channel"}, "takes an example"),
        ({"sparsity": 0.5, "importance": "wanda"}, "needs data"),
        ({"sparsity": 0.5, "importance": "best"}, "is unknown"),
        ({"sparsity": 0.5, "importance": "fpgm"}, "whole channels only"),
        ({"sparsity": 0.5, "kinds": "heads"}, "for pattern='channel'"),
        ({"sparsity": 0.5, "only": "fc"}, "'fc' matches no parameter"),
        ({"sparsity": 0.5, "only": "1"}, "No weight is selected"),
        ({"sparsity": 0.5, "data": [torch.eye(16), torch.ones(1, 3)]}, "rejects batch 1"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = mlp()
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.sparsify(model, **options)
    assert all(parameter.all() for parameter in model.parameters())


def test_sparsegpt_holds_the_pattern_across_panels():
    layer = nn.Linear(400, 6)
    prunus.sparsify(layer, pattern="2:4", data=[torch.randn(64, 400).cumsum(1)])
    assert (layer.weight.view(-1, 4).count_nonzero(1) == 2).all()


@pytest.mark.parametrize("options", [{"global_ranking": True}, {"importance": "obs"}], ids=str)
def test_channel_masks_are_the_units_and_the_refit_of_prune(options):
    model, ids = model_folders.transformer("LlamaForCausalLM"), torch.randint(16, (1, 32))
    pruned = copy.deepcopy(model)  # of a single sample, prune can hold out nothing
    options = options | {"data": [ids] if "importance" in options else None}
    prunus.prune(pruned, ids, ratio=0.5, effort="quick", **options)
    prunus.sparsify(model, ids, sparsity=0.5, pattern="channel", **options)
    torch.testing.assert_close(model(ids).logits, pruned(ids).logits)


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 16, 16))

    def forward(self, x):
        rows = (x[x[:, 0] < 100], x[x[:, 0] >= 100])
        return torch.cat([nn.functional.linear(rows[e], self.weight[e]) for e in range(2)])


@pytest.mark.parametrize("importance", ["wanda", "sparsegpt"])
@pytest.mark.parametrize("goal", [dict(pattern="2:4"), dict(sparsity=0.5, global_ranking=True)])
def test_an_expert_that_no_data_reaches_is_masked_by_magnitude(importance, goal):
    model, data = Stacked(), list(torch.randn(4, 32, 16))
    with warnings.catch_warnings(action="ignore"):
        prunus.sparsify(model, data[0], data=data, importance=importance, **goal)
    for expert in model.weight:
        assert 0.4 < (expert == 0).float().mean() < 0.6
