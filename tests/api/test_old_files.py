"""The first release wrote a file of every kind into tests/fixtures. Never write them again."""

from pathlib import Path

import pytest
import torch
from old_models import SEQUENCE, TOKENS, llama
from safetensors.torch import load_file
from training_support import EXAMPLE, Net, batch, lightning_module, train, zeros

import prunus

FIXTURES = Path(__file__).parents[1] / "fixtures"
OUTPUTS = load_file(FIXTURES / "outputs-v1.safetensors")


def test_a_stored_plan_that_cuts_units():
    model, dense = Net(), Net()
    plan = prunus.Plan.from_json((FIXTURES / "plan-v1-units.json").read_text())
    plan.apply(model, EXAMPLE)
    assert torch.equal(model.block[3].weight, dense.block[3].weight[:, [1, 4, 9]])


def test_a_stored_plan_that_drops_a_block():
    model, (x, _) = Net().eval(), batch(0)
    prunus.Plan.from_json((FIXTURES / "plan-v1-blocks.json").read_text()).apply(model, x)
    torch.testing.assert_close(model(x), model.head(model.stem(x).mean((2, 3))))
    assert not list(model.block.parameters())


def test_a_stored_pruner_goes_on():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters())
    pruner = prunus.GradualPruner(model, EXAMPLE, optimizer=optimizer, ratio=0.5, end=2, every=1)
    pruner.load_state_dict(torch.load(FIXTURES / "pruner-v1.pt", weights_only=True))
    assert pruner.steps == 1 and 8 < model.block[0].out_channels < 16
    assert pruner.step() and model.block[0].out_channels == 8


def test_a_stored_pruner_of_single_weights_goes_on():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = dict(sparsity=0.5, end=4, every=2, importance="movement", only="head")
    state = torch.load(FIXTURES / "pruner-v1-weights.pt", weights_only=True)
    pruner = prunus.GradualPruner(model, optimizer=optimizer, state=state, **options)
    assert 0 < zeros(model.head[0].weight) < 0.5
    assert train(model, optimizer, pruner, [3]) == [4]
    assert zeros(model.head[0].weight) == 0.5


def test_a_stored_uniform_plan():
    model = llama()
    prunus.Plan.from_json((FIXTURES / "plan-v1-uniform.json").read_text()).apply(model, TOKENS)
    torch.testing.assert_close(model(TOKENS).logits, OUTPUTS["uniform"])


def test_stored_masks():
    masks = prunus.load_masks(FIXTURES / "masks-v1.safetensors")
    assert torch.equal(masks["head.0"]["weight"].float(), OUTPUTS["mask"])


def test_a_lightning_checkpoint():
    import lightning.pytorch

    from prunus.lightning import load_checkpoint

    model = load_checkpoint(FIXTURES / "lightning-v1.ckpt", lightning_module(lightning.pytorch))
    torch.testing.assert_close(model.eval()(batch(0)[0]), OUTPUTS["lightning"])


@pytest.mark.parametrize("name", ["encoder", "compiled"])
def test_a_pickled_model(name):
    model = torch.load(FIXTURES / f"pickle-v1-{name}.pt", weights_only=False)
    with torch.no_grad():
        torch.testing.assert_close(model(SEQUENCE), OUTPUTS["encoder"])


def test_a_pickled_transformers_model_still_guards_its_saving(tmp_path):
    model = torch.load(FIXTURES / "pickle-v1-llama.pt", weights_only=False)
    torch.testing.assert_close(model(TOKENS).logits, OUTPUTS["llama"])
    with pytest.warns(UserWarning, match="lost blocks"):
        model.save_pretrained(tmp_path)
