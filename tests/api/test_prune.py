import copy
import itertools
import json
import pickle
import types

import identities
import numpy as np
import pytest
import torch
from corpus import CASES
from torch import nn

import prunus
from prunus.surgery import History, history

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def mlp(*widths):
    torch.manual_seed(0)
    pairs = itertools.pairwise([4, *(widths or (8,)), 2])
    layers = [module for pair in pairs for module in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def widths(model):
    return [layer.out_features for layer in model[:-1:2]]


@torch.no_grad()
def test_each_section_drops_its_own_weakest_channels():
    model = nn.Sequential(nn.Conv1d(3, 8, 1), nn.GroupNorm(2, 8), nn.Conv1d(8, 2, 1))
    for tensor in (
        model[0].weight,
        model[0].bias,
        model[1].weight,
        model[2].weight.transpose(0, 1),
    ):
        tensor[[0, 1, 5, 7]] *= 1e-3
    report = prunus.prune(model, torch.randn(2, 3, 5), ratio=0.5)
    assert list(report.plan.keep.values()) == [[2, 3, 4, 6]]
    assert (model[1].num_groups, model[1].num_channels) == (2, 4)


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"ratio": 0.3}, [7, 21, 72, 208]),
        ({"ratio": 0.3, "round_to": 1}, [7, 21, 70, 210]),
        ({"ratio": 0.1, "round_to": 8}, [8, 24, 88, 272]),
        ({"ratio": 0.99}, [1, 1, 8, 16]),
        ({"ratio": 0}, [10, 30, 100, 300]),
        ({"ratio": 0.5, "only": "[02]"}, [5, 15, 100, 300]),
        ({"ratio": 0.5, "only": ["0", "2"], "ignore": ["3"]}, [5, 30, 100, 300]),
        ({"ratio": {"hidden": 0.2, "2": 0.5}, "round_to": 1}, [8, 15, 80, 240]),
    ],
)
def test_ratios_selectors_and_rounding(options, want):
    model = mlp(10, 30, 100, 300)
    prunus.prune(model, X, **options)
    assert widths(model) == want


def test_modules_are_selectors_and_the_output_layer_needs_none():
    model = mlp(8, 8)
    report = prunus.prune(model, X, ratio=0.5, ignore=[model[0], model[4]])
    assert widths(model) == [8, 4]
    assert "not selected" in report.left_alone["0"]


@pytest.mark.parametrize(("ratio", "queries", "keys"), [(0.5, 4, 1), (0.25, 6, 2), (0.75, 2, 1)])
def test_a_dimension_with_two_factors_shrinks_once(ratio, queries, keys):
    case = CASES["transformers/llama_eager"]()
    prunus.prune(case.model, case.kwargs, ratio=ratio)
    attention, config = case.model.model.layers[1].self_attn, case.model.config
    assert (attention.q_proj.out_features, attention.k_proj.out_features) == (
        16 * queries,
        16 * keys,
    )
    assert (config.num_attention_heads, config.num_key_value_heads) == (queries, keys)
    assert case.model.lm_head.weight is case.model.model.embed_tokens.weight


def test_tied_groups_move_together_or_not_at_all():
    case = CASES["pattern/qkv_blocks"]()
    analysis = prunus.analyze(case.model, case.args)
    assert analysis.structure.by_name["qkv:heads"].tied_to == ("stem.2",)
    report = analysis.plan(ratio=0.5).apply(copy.deepcopy(case.model))
    assert "tied to stem.2" in report.left_alone["qkv:heads"]
    plan = analysis.plan(ratio=0.3, kinds=["heads", "residual"])
    assert [len(units) for units in plan.keep.values()] == [12, 3]
    plan.keep["qkv:heads"].pop()
    with pytest.raises(prunus.PrunusError, match=r"cannot work with.*qkv:heads \(2 of 4\)"):
        plan.apply(case.model)


def test_layers_describe_their_new_sizes():
    case = CASES["transformers/gpt2"]()
    prunus.prune(case.model, case.kwargs, ratio=0.5)
    attention = case.model.transformer.h[0].attn
    assert (repr(attention.c_attn), repr(attention.c_proj)) == (
        "Conv1D(nf=96, nx=64)",
        "Conv1D(nf=64, nx=32)",
    )
    assert (attention.num_heads, attention.embed_dim) == (2, 64)


def test_a_config_field_is_not_taken_for_another_stream_of_its_size():
    case = CASES["transformers/detr"]()
    prunus.prune(case.model, case.kwargs, ratio=0.5, kinds=["residual"])
    assert case.model.config.d_model == case.model.class_labels_classifier.in_features == 64


def test_an_unread_number_that_equals_a_changed_width_is_reported():
    model = mlp(24)
    model.k, model.hidden_dim, model.window_size = 24, 24, 24
    with pytest.warns(UserWarning, match="width that changed: k = 24\\."):
        prunus.prune(model, X, ratio=0.5)
    assert (model.k, model.hidden_dim, model.window_size) == (24, 12, 24)


def test_a_width_like_name_that_steers_a_loop_is_not_rewritten():
    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * len(range(self.hidden_dim))

    model = Model(*mlp(24))
    model.hidden_dim = 24
    with pytest.warns(UserWarning, match="hidden_dim = 24"):
        prunus.prune(model, X, ratio=0.5)
    assert model.hidden_dim == 24


def test_numpy_sizes_are_rewritten_and_other_containers_stay_the_same_objects():
    model = nn.Sequential(nn.Linear(4, np.int64(8)), nn.LayerNorm(8), nn.Linear(8, 2))
    model.features = filled_by_a_hook = {}
    prunus.prune(model, X, ratio=0.5, only=(layer for layer in model))
    assert (model[0].out_features, model[1].normalized_shape) == (4, (4,))
    assert model.features is filled_by_a_hook


def test_ignoring_a_name_protects_the_whole_module_although_a_group_has_it_too():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.inner = nn.Parameter(torch.randn(4, 4)), mlp()

        def forward(self, x):
            return self.inner(nn.functional.linear(x, self.weight).relu())

    model = nn.Sequential(Block(), nn.ReLU(), nn.Linear(2, 6), nn.ReLU(), nn.Linear(6, 1))
    assert list(prunus.prune(model, X, ratio=0.5, ignore="0").plan.keep) == ["2"]


def test_a_config_that_another_model_shares_is_not_changed():
    class Model(nn.Sequential):
        def forward(self, x):
            return self[2](self[0](x).view(-1, self.config.width))

    config, model = types.SimpleNamespace(width=8), Model(*mlp())
    model.config = model[1].config = config
    prunus.prune(model, X, ratio=0.5)
    assert (config.width, model.config.width) == (8, 4)
    assert model[1].config is model.config


def test_goes_on_training_with_an_old_loss_alive():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    old = model(X).sum()
    old.backward(retain_graph=True)
    grad = model[0].weight.grad
    kept = prunus.prune(model, X, ratio=0.5).plan.keep["0"]
    assert torch.equal(model[0].weight.grad, grad[kept])
    before = model[2].bias.detach().clone()
    model(X).sum().backward()
    optimizer.step()
    assert not torch.equal(model[2].bias, before)


def test_pruning_twice_and_in_parts_adds_up_to_one_history():
    model = nn.Sequential(mlp(16), nn.ReLU(), nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2))
    fresh = copy.deepcopy(model)
    prunus.prune(model[0], X, ratio=0.5)
    model = pickle.loads(pickle.dumps(model))
    prunus.prune(model, X, ratio=0.5)
    with History.from_json(json.loads(json.dumps(history(model).to_json()))).replay(fresh):
        pass
    assert repr(fresh) == repr(model)
    assert torch.equal(fresh(X), model(X))
    assert fresh[0][0].out_features == 4


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError, "shape", "nan"])
def test_a_failed_check_leaves_the_model_as_it_was(failure):
    class Model(nn.Sequential):
        def forward(self, x):
            out = super().forward(x)
            if len(self[0].weight) == 8:
                return out
            if isinstance(failure, str):
                return out[:1] if failure == "shape" else out * torch.nan
            raise failure

    model = Model(*mlp())
    loss = model(X).sum()
    loss.backward(retain_graph=True)
    before, grad = identities.state_of(model), model[0].weight.grad
    with pytest.raises(failure if failure is KeyboardInterrupt else prunus.PrunusError):
        prunus.prune(model, X, ratio=0.5)
    assert identities.state_of(model) == before
    assert model[0].weight.grad is grad
    loss.backward()


def test_an_edited_plan_from_json_applies_to_a_copy():
    model = mlp()
    plan = prunus.analyze(model, X).plan(ratio=0.5)
    restored = prunus.Plan.from_json(plan.to_json())
    assert restored == plan
    restored.keep["0"] = torch.tensor([6, 1])
    twin = copy.deepcopy(model)
    assert restored.params == restored.apply(twin, X).params_after == 16
    assert torch.equal(twin[0].weight, model[0].weight[[1, 6]])
    with pytest.raises(prunus.PrunusError, match=r"another model: 0.weight is \(2, 4\)"):
        plan.apply(twin)


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        ({"0": []}, "no units"),
        ({"0": [1, 1]}, "distinct"),
        ({"0": [8]}, "0 to 7"),
        ({"x": [0]}, "not a group"),
        ({"0": [0.5]}, "integers"),
    ],
)
def test_bad_edits_of_a_plan_are_refused(keep, message):
    model = mlp()
    plan = prunus.analyze(model, X).plan(ratio=0.5)
    plan.keep = keep
    with pytest.raises(prunus.PrunusError, match=message):
        plan.apply(model)
    assert widths(model) == [8]


def test_damaged_and_newer_plans_are_refused():
    text = prunus.analyze(mlp(), X).plan(ratio=0.5).to_json()
    for bad in (text[:-20], "[]", text.replace('"size": 8', '"size": 9')):
        with pytest.raises(prunus.PrunusError, match="not a whole prunus plan"):
            prunus.Plan.from_json(bad)
    with pytest.raises(prunus.PrunusError, match="newer"):
        prunus.Plan.from_json(text.replace('"prunus_plan": 1', '"prunus_plan": 3'))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"ratio": ratio}, "share to remove")
            for ratio in (1, 30, -0.1, float("nan"), "0.3", True)
        ),
        ({"ratio": 0.5, "only": "stem.o"}, "Did you mean.*'stem.0'"),
        ({"ratio": 0.5, "ignore": ["0"]}, r"Did you mean '\*\.0'"),
        ({"ratio": 0.5, "ignore": [nn.ReLU()]}, "not part of this model"),
        ({"ratio": 0.5, "kinds": ["head"]}, "no kind 'head'"),
        ({"ratio": 0.5, "kinds": ["experts"]}, "Nothing is selected"),
        ({"ratio": 0.5, "round_to": 0}, "round_to"),
        ({"ratio": 0.001}, "Nothing would be pruned"),
    ],
)
def test_bad_options_change_nothing(options, message):
    case = CASES["pattern/glu_chunk"]()
    before = identities.state_of(case.model)
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.prune(case.model, case.args, **options)
    assert identities.state_of(case.model) == before


def test_nothing_prunable_and_nan_are_named():
    with pytest.raises(prunus.PrunusError, match=r"(?s)Nothing can be pruned.*model's output"):
        prunus.prune(nn.Linear(4, 2), X, ratio=0.5)
    model = mlp()
    with pytest.raises(prunus.PrunusError, match="NaN"):
        prunus.prune(model, X * torch.nan, ratio=0.5)
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(prunus.PrunusError, match=r"2\.weight holds NaN"):
        prunus.prune(model, X, ratio=0.5)
