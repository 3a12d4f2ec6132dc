"""The distillation loss, and the loop around it."""

import copy

import model_folders as folders
import pytest
import torch
from torch import nn
from torch.nn import functional
from training_support import EXAMPLE, Net, assert_same_weights, batch, zeros

import prunus
from prunus import Distillation, PrunusError
from prunus.cli import main
from prunus.coupling.structure import KINDS
from prunus.training.distillation import LayerwiseDistillation

DATA = [batch(step) for step in range(4)]


def pruned(model, example, **options):
    teacher = copy.deepcopy(model)
    prunus.prune(model, example, ratio=0.5, **options)
    return model, teacher


def test_hidden_states_are_matched_through_the_kept_indices():
    """Only dead units go, so the loss stays zero exactly if the right ones are compared."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.Sequential(nn.Conv2d(16, 16, 3), nn.Flatten()), nn.Linear(64, 4)
    )
    with torch.no_grad():
        dead = torch.randperm(16)[:12]
        for layer in (model[0], model[1][0]):
            layer.weight[dead], layer.bias[dead] = 0, 0
        model[1][0].weight[:, dead], model[2].weight.view(4, 16, 4)[:, dead] = 0, 0
    prunus.prune(model, EXAMPLE, ratio=0.25)  # a teacher with a history of its own
    teacher = copy.deepcopy(model)
    distillation = Distillation(model, EXAMPLE, teacher=teacher)
    for width in (8, 4):
        prunus.prune(model, EXAMPLE, ratio=1 - width / model[0].out_channels)
        loss, output = distillation(DATA[0])
        assert model[0].out_channels == width and loss < 1e-10
        assert torch.equal(output, model(DATA[0][0]))
    with torch.no_grad():  # the same outputs from other hidden states
        model[0].weight *= 2
        model[0].bias *= 2
        model[1][0].weight /= 2
    assert distillation(DATA[0])[0] > 0.1
    assert Distillation(model, EXAMPLE, teacher=teacher, hidden_weight=0)(DATA[0])[0] < 1e-10
    assert Distillation(model, EXAMPLE, teacher=teacher, layers=["1"])(DATA[0])[0] < 1e-10


def test_logits_are_compared_by_divergence_and_padding_is_left_out():
    model = folders.transformer("LlamaForCausalLM", initializer_range=0.3)
    ids = folders.example_of(model)["input_ids"]
    model, teacher = pruned(model, {"input_ids": ids}, kinds=KINDS)
    assert model.config.hidden_size < teacher.config.hidden_size
    plain = Distillation(model, ids, teacher=teacher, hidden_weight=0, temperature=2)
    ours, theirs = ((m(ids).logits / 2).flatten(0, 1).log_softmax(1) for m in (model, teacher))
    want = 4 * functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    torch.testing.assert_close(plain({"input_ids": ids, "labels": ids})[0], want)

    distillation = Distillation(model, ids, teacher=teacher.train())
    mask = (torch.arange(9) < 6).long().expand(2, 9)
    padded = distillation({"input_ids": ids, "attention_mask": mask})[0]
    torch.testing.assert_close(padded, distillation(ids[:, :6])[0])
    padded.backward()
    assert teacher.training and all(p.grad is None for p in teacher.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_distill_brings_the_outputs_closer(dtype):
    data = [(x.to(dtype), labels) for x, labels in DATA]
    model, teacher = pruned(Net().to(dtype).eval(), data[0][0], kinds=KINDS)
    unseen = batch(99)[0].to(dtype)
    before = (model(unseen) - teacher(unseen)).norm()
    result = prunus.distill(model, data[0][0], teacher=teacher, data=iter(data), steps=25, lr=0.01)
    assert result.loss_after < result.loss_before / 2
    assert (model(unseen) - teacher(unseen)).norm() < before / 2
    assert not model.training and {p.dtype for p in model.parameters()} == {dtype}
    assert_same_weights(teacher, Net().to(dtype))


def test_a_layer_learns_from_its_own_error_alone():
    model, teacher = pruned(Net().eval(), EXAMPLE)
    layers = ["block", "head.0"]
    LayerwiseDistillation(model, EXAMPLE, teacher=teacher, layers=layers)(DATA[0])[0].backward()
    assert model.stem[0].weight.grad is None and model.head[2].weight.grad is None
    both = model.block[0].weight.grad
    model.zero_grad()
    LayerwiseDistillation(model, EXAMPLE, teacher=teacher, layers="block")(DATA[0])[0].backward()
    assert both.any()
    torch.testing.assert_close(*(g / g.norm() for g in (both, model.block[0].weight.grad)))


@pytest.mark.parametrize("size", [1, 100])
def test_the_defaults_recover_whatever_the_size_of_the_weights(size):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)) for _ in range(2))
    model, rows = nn.Sequential(*blocks), torch.randn(9, 64, 8)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= size
    model, teacher = pruned(model, rows[0])
    before = (model(rows[8]) - teacher(rows[8])).norm()
    prunus.distill(model, rows[0], teacher=teacher, data=list(rows[:8]), steps=80)
    assert (model(rows[8]) - teacher(rows[8])).norm() < 0.8 * before


def test_distill_holds_masks():
    model, teacher = Net(), Net()
    masks = prunus.sparsify(model, sparsity=0.5)
    result = prunus.distill(model, EXAMPLE, teacher=teacher, data=DATA, steps=5, masks=masks)
    assert result.loss_after < result.loss_before and zeros(model.block[0].weight) == 0.5


def test_a_failed_or_useless_run_changes_nothing():
    model, teacher = pruned(Net(), EXAMPLE)
    before = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="did not lower"):
        prunus.distill(model, EXAMPLE, teacher=teacher, data=DATA, steps=3, lr=1e3)
    with pytest.raises(PrunusError, match="rejects"):
        prunus.distill(model, EXAMPLE, teacher=teacher, data=[*DATA, torch.ones(3)], steps=9)
    assert_same_weights(model, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps"),
        ({"lr": -1}, "lr"),
        ({"data": []}, "empty"),
        ({"data": EXAMPLE}, r"\[batch\]"),
        ({"temperature": 0}, "temperature"),
        ({"layers": ["nothing"]}, "matches no"),
        ({"teacher": nn.Sequential(nn.Flatten(), nn.Linear(108, 9))}, "same shapes"),
        ({"teacher": None}, "shares its weights"),
    ],
)
def test_wrong_arguments(options, message):
    model = Net()
    options = {"teacher": Net(1), "data": DATA, "steps": 1} | options
    with pytest.raises(PrunusError, match=message):
        prunus.distill(model, EXAMPLE, **options | {"teacher": options["teacher"] or model})


def test_layers_that_have_new_numbers_are_not_paired_by_name():
    teacher = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    model = nn.Sequential(*copy.deepcopy(teacher)[1:])
    with pytest.raises(PrunusError, match="has lost items"):
        Distillation(model, torch.ones(1, 4), teacher=teacher, layers="0")


def test_a_temperature_without_logits_is_pointed_out():
    with pytest.warns(UserWarning, match="temperature has no effect"):
        Distillation(Net(), EXAMPLE, teacher=Net(1), temperature=2)(DATA[0])


def test_the_command_line_distils_before_it_saves(tmp_path, capsys):
    teacher = folders.transformer("GPT2LMHeadModel", initializer_range=0.3)
    teacher.save_pretrained(tmp_path / "dense")
    folders.tokenizer().save_pretrained(tmp_path / "dense")
    ids, errors = folders.example_of(teacher)["input_ids"], []

    def prune(*arguments):
        common = ["prune", str(tmp_path / "dense"), "--ratio=0.5", "--length=9"]
        with pytest.raises(SystemExit) as stopped:
            main([*common, *arguments])
        return stopped.value.code

    for steps in (0, 10):
        assert prune(f"--distill-steps={steps}", f"--out={tmp_path / str(steps)}") == 0
        student = prunus.load(tmp_path / str(steps))
        errors.append(Distillation(student, ids, teacher=teacher)(ids)[0])
    assert errors[1] < errors[0] and "distillation" in capsys.readouterr().out
    assert prune("--distill-steps=5", "--no-calibration", f"--out={tmp_path / 'none'}") != 0
    assert "--data" in capsys.readouterr().err


def test_a_class_that_both_models_rule_out_leaves_the_loss_finite():
    model, teacher = Net().eval(), Net(1)
    for each in (model, teacher):
        each.register_forward_hook(lambda *parts: parts[2] + torch.tensor([0, 0, 0, -torch.inf]))
    distillation = Distillation(model, EXAMPLE, teacher=teacher, outputs="logits", layers="stem*")
    loss, _ = distillation(DATA[0])
    loss.backward()
    assert 0 < loss < torch.inf and all(p.grad.isfinite().all() for p in model.parameters())


def test_the_classes_of_an_image_are_its_channels():
    model, teacher, x = nn.Conv2d(3, 5, 1), nn.Conv2d(3, 5, 1), DATA[0][0]
    ours, theirs = (each(x).log_softmax(1) for each in (model, teacher))
    loss, _ = Distillation(model, x, teacher=teacher, outputs="logits")(x)
    torch.testing.assert_close(loss, (theirs.exp() * (theirs - ours)).sum(1).mean())
