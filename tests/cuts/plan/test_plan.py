import json

import pytest
import torch
from old_models import SEQUENCE, TOKENS, encoder, llama
from training_support import assert_same_weights

import prunus


def stored(plan):
    return prunus.Plan.from_json(plan.to_json())


def test_a_stored_uniform_plan_writes_the_config_again():
    first, second = llama(), llama()
    plan = prunus.prune(first, TOKENS, ratio=0.5, uniform=True).plan
    stored(plan).apply(second, TOKENS)
    assert second.config.to_dict() == first.config.to_dict() != llama().config.to_dict()
    type(second)(second.config).load_state_dict(second.state_dict())


def test_a_stored_uniform_plan_refuses_uneven_widths():
    plan = stored(prunus.prune(llama(), TOKENS, ratio=0.5, kinds="hidden", uniform=True).plan)
    plan.keep["model.layers.0.mlp.gate_proj"].pop()
    with pytest.raises(prunus.PrunusError, match="config cannot state"):
        plan.apply(llama(), TOKENS)


@pytest.mark.parametrize("order", [1, -1])
def test_cuts_compose_replay_and_save(order):
    steps = [
        lambda model: prunus.prune(model, SEQUENCE, ratio=0.5),
        lambda model: prunus.drop_blocks(model, SEQUENCE, names="1.branch"),
    ][::order]
    first, second = encoder(), encoder()
    report = steps[0](first).then(steps[1](first))
    again = stored(report.plan).apply(second, SEQUENCE)
    assert_same_weights(first, second)
    assert again.params_after == sum(p.numel() for p in second.parameters())
    assert again.plan.dropped == ["1.branch"] and again.plan.keep == report.plan.keep != {}


def test_widths_cannot_be_edited_under_a_later_cut():
    plan = prunus.analyze(encoder(), SEQUENCE).plan_without("1.branch")
    plan.keep["0.linear1"] = [0, 1]
    with pytest.raises(prunus.PrunusError, match="analyse again"):
        plan.apply(encoder())


def places(data, path=()):
    items = data.items() if isinstance(data, dict) else enumerate(data)
    for key, value in items:
        yield data, key
        if isinstance(value, dict | list):
            yield from places(value, (*path, key))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("damage", [10**9, None, "x", []])
def test_damage_anywhere_in_a_plan_gives_an_error_or_a_model_that_runs(damage):
    def fresh():
        return torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))

    data = json.loads(prunus.analyze(fresh(), SEQUENCE).plan(ratio=0.5).to_json())
    for holder, key in list(places(data)):
        model, good = fresh(), holder[key]
        holder[key] = damage
        try:
            prunus.Plan.from_json(json.dumps(data)).apply(model, SEQUENCE)
        except prunus.PrunusError:
            assert len(model[0].weight) == 4
        assert model(SEQUENCE).shape == (2, 3, 2)
        holder[key] = good
