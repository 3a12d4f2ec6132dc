"""GradualPruner in a plain loop."""

import copy
import io

import pytest
import torch
from corpus import CASES
from torch import nn
from training_support import EXAMPLE, Net, assert_same_weights, backward, batch, mlp, train, zeros

import prunus
from prunus import GradualPruner, PrunusError
from prunus.coupling.structure import KINDS
from prunus.surgery import history

ROW = torch.zeros(2, 8)


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), 0.01, **options)


@pytest.mark.parametrize(
    ("options", "widths"),
    [
        ({}, [8, 8, 8, 8, 8, 8]),
        ({"start": 3}, [16, 16, 8, 8, 8, 8]),
        ({"schedule": "linear", "start": 1, "end": 5}, [16, 14, 12, 10, 8, 8]),
        ({"schedule": "Linear", "end": 4, "every": 3}, [16, 16, 10, 8, 8, 8]),
        ({"end": 4, "every": 2}, [16, 9, 9, 8, 8, 8]),
    ],
)
def test_schedules(options, widths):
    model = mlp()
    optimizer = adam(model)
    pruner, seen = GradualPruner(model, ROW, optimizer=optimizer, ratio=0.5, **options), []
    for step in range(6):
        train(model, optimizer, pruner, [step], (8,))
        seen.append(model[0].out_features)
    assert seen == widths


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01),
    "fused sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, fused=True),
    "adam": lambda p: torch.optim.Adam(p, 0.01, amsgrad=True, foreach=True),
    "fused adamw": lambda p: torch.optim.AdamW(p, 0.01, fused=True),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.001, momentum=0.5, centered=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_shrinking_trains_on_exactly_as_masking_does(name):
    """Any misplaced entry of the optimizer's state would part the two runs."""
    models, pruners = [], []
    for shrink in (True, False):
        model = Net().double().to(memory_format=torch.channels_last)
        model.register_forward_pre_hook(lambda _, args: args[0].double())
        optimizer = OPTIMIZERS[name](model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        options = {"ratio": 0.5, "kinds": KINDS, "end": 4, "every": 2, "shrink": shrink}
        pruners.append(GradualPruner(model, EXAMPLE, optimizer=optimizer, **options))
        for step in range(7):
            train(model, optimizer, pruners[-1], [step])
            scheduler.step()
        models.append(model.eval())
    small, masked = models
    assert (small.stem[0].out_channels, masked.stem[0].out_channels) == (6, 12)
    assert pruners[0].figures["macs"] == prunus.analyze(small, EXAMPLE).macs
    pruners[1].plan.apply(masked)
    assert history(masked) == history(small)
    torch.testing.assert_close(masked(batch(9)[0]), small(batch(9)[0]), atol=1e-5, rtol=1e-5)


def test_factored_state_and_gradients_shrink():
    model = mlp()
    optimizer = torch.optim.Adafactor(model.parameters())
    pruner = GradualPruner(model, ROW, optimizer=optimizer, ratio=0.5)
    train(model, optimizer, None, [0], (8,))
    gradient, rows = model[0].weight.grad, optimizer.state[model[0].weight]["row_var"]
    pruner.step()
    (kept,) = pruner.plan.keep.values()
    assert torch.equal(model[0].weight.grad, gradient[kept])
    assert torch.equal(optimizer.state[model[0].weight]["row_var"], rows[kept])
    train(model, optimizer, pruner, [1], (8,))


def test_sparse_gradients_and_several_optimizers():
    model = nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.Linear(8, 4))
    ids = torch.tensor([1, 5])
    optimizers = [torch.optim.SparseAdam(model[0].parameters()), adam(model[1])]
    options = {"ratio": 0.5, "kinds": KINDS, "importance": "taylor"}
    pruner = GradualPruner(model, ids, optimizer=optimizers, **options)
    for _ in range(2):
        model(ids).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        pruner.step()
    assert optimizers[0].state[model[0].weight]["exp_avg"].shape == (9, 4)
    assert optimizers[1].state[model[1].weight]["exp_avg"].shape == (4, 4)


def test_a_compiled_model_follows_the_cut():
    def run(wrap):
        model = mlp()
        wrapper, optimizer = wrap(model), adam(model)
        pruner = GradualPruner(wrapper, ROW, optimizer=optimizer, ratio=0.5)
        train(wrapper, optimizer, pruner, range(3), (8,))
        return model.state_dict()

    compiled = run(lambda model: torch.compile(model, backend="aot_eager"))
    torch.testing.assert_close(compiled, run(lambda model: model))


@pytest.mark.parametrize("fused", [False, True])
def test_gradient_scaling_changes_nothing(fused):
    def run(scaled):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=fused)
        options = {"importance": "taylor", "regularizer": "group_lasso", "strength": 0.1}
        pruner = GradualPruner(model, ROW, optimizer=optimizer, ratio=0.5, end=4, **options)
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        for step in [0, *[None] * scaled, 1, 2, 3, 4]:
            x, labels = batch(step or 0, (8,))
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                loss = nn.functional.cross_entropy(model(x), labels)
            scaler.scale(loss * (torch.inf if step is None else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            if step is not None:
                with torch.autocast("cpu"):
                    model(x)  # fills autocast's cache of weights
                    pruner.step()
                    model(x)
        return model

    torch.testing.assert_close(run(True).state_dict(), run(False).state_dict())


@pytest.mark.parametrize("importance", ["magnitude", "taylor", "fisher", "movement"])
@pytest.mark.parametrize("goal", ["keep_macs", "keep_params"])
def test_budgets(goal, importance):
    model, field = Net(), goal.removeprefix("keep_")
    optimizer, dense = adam(model), getattr(prunus.analyze(model, EXAMPLE), field)
    options = {goal: 0.3, "importance": importance, "kinds": KINDS, "max_ratio": {"head": 0.25}}
    pruner = GradualPruner(model, EXAMPLE, optimizer=optimizer, end=4, **options)
    assert train(model, optimizer, pruner, range(5)) == [1, 2, 3, 4]
    assert 0.26 < getattr(prunus.analyze(model, EXAMPLE), field) / dense <= 0.3
    assert model.head[0].out_features >= 15


@pytest.mark.parametrize(
    "options",
    [
        {"ratio": 0.4, "max_ratio": {"block": 0.25}},
        {"ratio": 0.4, "global_ranking": True},
        {"keep_macs": 0.5, "importance": "magnitude"},
        {"keep_params": 0.6, "round_to": 2},
    ],
    ids=str,
)
def test_one_event_keeps_the_units_that_prune_keeps(options):
    model, options = Net(), options | {"kinds": KINDS}
    pruner = GradualPruner(model, EXAMPLE, optimizer=adam(model), **options)
    pruner.step()
    assert pruner.plan.keep == prunus.prune(Net(), EXAMPLE, **options).plan.keep


@pytest.mark.parametrize("importance", ["taylor", "fisher"])
def test_an_importance_means_what_it_does_for_prune_and_sparsify(importance):
    def loss(output, batch):
        return nn.functional.cross_entropy(output, batch[1])

    given = {"data": [batch(0, (8,)), batch(1, (8,))], "loss": loss, "importance": importance}
    pruners = []
    for goal in ("ratio", "sparsity"):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0)
        options = {goal: 0.5, "importance": importance, "start": 2}
        pruners.append(GradualPruner(model, ROW, optimizer=optimizer, **options))
        train(model, optimizer, pruners[-1], range(2), (8,))
    assert pruners[0].plan.keep == prunus.prune(mlp(), ROW, ratio=0.5, **given).plan.keep
    want = prunus.sparsify(mlp(), ROW, sparsity=0.5, **given)
    torch.testing.assert_close(pruners[1].masks, want, check_dtype=False)


@pytest.mark.parametrize(
    "name",
    [
        "transformer_encoder",
        "qkv_grouped_rotary",
        "qkv_blocks",
        "group_norm",
        "grouped_conv",
        "lstm_bidirectional",
        "c2f_chunk",
        "tied_weights",
    ],
)
@pytest.mark.filterwarnings("ignore:Left as they were")
@pytest.mark.parametrize("goal", [{"ratio": 0.6}, {"keep_params": 0.6}], ids=str)
def test_several_cuts_equal_one(name, goal):
    case = CASES[f"pattern/{name}"]()
    model, dense = case.model, copy.deepcopy(case.model)
    example = prunus.Inputs(*case.args, **case.kwargs)
    options = {**goal, "kinds": KINDS, "end": 3, "schedule": "linear"}
    pruner, sizes = GradualPruner(model, example, optimizer=adam(model), **options), set()
    for _ in range(3):
        pruner.step()
        sizes.add(pruner.figures["params"])
    assert len(sizes) > 1
    analysis = prunus.analyze(dense, example)
    if "ratio" in goal:
        assert pruner.plan.params == analysis.plan(ratio=0.6, kinds=KINDS).params
    else:
        assert 0.4 < pruner.plan.params / analysis.params <= 0.6
    pruner.plan.apply(dense)
    torch.testing.assert_close(example(model), example(dense))


@pytest.mark.parametrize("importance", ["magnitude", "taylor", "fisher", "movement"])
@pytest.mark.parametrize("pooled", [False, True])
def test_masked_weights_stay_zero(importance, pooled):
    model = mlp()
    optimizer = OPTIMIZERS["sgd"](model.parameters())
    options = {"importance": importance, "global_ranking": pooled, "schedule": "linear", "every": 2}
    pruner = GradualPruner(model, optimizer=optimizer, sparsity=0.75, end=6, **options)
    shares = []
    for step in range(9):
        train(model, optimizer, pruner, [step], (8,))
        shares.append(zeros(model[0].weight, model[2].weight))
    assert shares == [0, 0.25, 0.25, 0.5, 0.5, 0.75, 0.75, 0.75, 0.75]
    assert (zeros(model[0].weight) == 0.75) == (not pooled)
    assert pruner.figures["sparsity"] == zeros(*model.parameters())
    assert_same_weights(copy.deepcopy(model), model)
    assert model.state_dict().keys() == mlp().state_dict().keys()


def test_two_of_four_is_reached_by_way_of_three_of_four():
    model = mlp()
    optimizer = adam(model)
    options = {"pattern": "2:4", "end": 2, "schedule": "linear", "ignore": model[2]}
    pruner = GradualPruner(model, optimizer=optimizer, **options)
    for kept in (3, 2, 2):
        train(model, optimizer, pruner, [kept], (8,))
        assert ((model[0].weight.view(-1, 4) != 0).sum(1) == kept).all()
    assert zeros(model[2].weight) == 0


def test_mask_then_fine_tune_then_shrink():
    model = Net()
    masks = prunus.sparsify(model, EXAMPLE, sparsity=0.5, pattern="channel")
    optimizer = adam(model)
    pruner = GradualPruner(model, optimizer=optimizer, masks=masks)
    train(model, optimizer, None, range(3))
    want = model.eval()(batch(9)[0])
    prunus.shrink(model, EXAMPLE, masks=pruner.masks)
    assert model.block[0].out_channels == 8
    torch.testing.assert_close(model(batch(9)[0]), want)


def test_remove_lets_the_zeros_go():
    model = mlp()
    optimizer = adam(model)
    pruner = GradualPruner(model, optimizer=optimizer, masks={"0": {"weight": torch.eye(16, 8)}})
    assert zeros(model[0].weight) == 15 / 16
    pruner.remove()
    train(model, optimizer, None, [0], (8,))
    assert zeros(model[0].weight) == 0


@pytest.mark.parametrize("closure", [False, True])
def test_taylor_removes_large_units_that_do_not_matter(closure):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    with torch.no_grad():
        model[0].bias.copy_(torch.tensor([-99.0, 1.0]).repeat(8))
    optimizer = adam(model)
    pruner = GradualPruner(model, ROW, optimizer=optimizer, ratio=0.5, importance="taylor")
    if closure:
        optimizer.step(lambda: backward(model, 0, (8,)))
    else:
        train(model, optimizer, None, [0], (8,))
    pruner.step()
    assert list(pruner.plan.keep.values()) == [list(range(1, 16, 2))]


def test_movement_keeps_what_grows_and_lets_a_weight_come_back():
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.tensor([[1.0, 2], [3, 4]])
    optimizer = torch.optim.SGD(model.parameters(), 0)
    options = {"sparsity": 0.5, "importance": "movement", "schedule": "linear", "end": 2}
    pruner, seen = GradualPruner(model, optimizer=optimizer, **options), []
    for gradient in ([[-1, -1], [-1, 1]], [[-9, 0], [0, -9]]):
        model.weight.grad = torch.tensor(gradient).float()
        optimizer.step()
        pruner.step()
        seen.append(model.weight.tolist())
    assert seen == [[[1, 2], [3, 0]], [[1, 0], [0, 4]]]


@pytest.mark.parametrize("regularizer", ["group_lasso", "bn_slimming"])
def test_regularizers_add_the_gradient_of_their_penalty(regularizer):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"regularizer": regularizer, "strength": 0.3, "only": "block", "end": 4, "every": 2}
    pruner = GradualPruner(model, EXAMPLE, optimizer=optimizer, ratio=0.5, **options)
    assert train(model, optimizer, pruner, range(2)) == [2]
    first, norm, _, last = model.block
    parts = first.weight, first.bias, norm.weight, norm.bias, last.weight.transpose(0, 1)
    units = torch.cat([part.reshape(len(part), -1) for part in parts], 1)
    penalty = units.norm(dim=1) if regularizer == "group_lasso" else norm.weight.abs()
    parameters = list(model.parameters())
    want = torch.autograd.grad(0.3 * penalty.sum(), parameters, materialize_grads=True)
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    torch.testing.assert_close([p.grad for p in parameters], list(want))


def test_slimming_ranks_by_batch_norm_scale():
    model = Net()
    model.block[1].weight.data = torch.tensor([0.01, -0.02]).repeat(8)
    options = {"ratio": 0.5, "regularizer": "bn_slimming", "only": "block"}
    GradualPruner(model, EXAMPLE, optimizer=adam(model), **options).step()
    assert torch.equal(model.block[1].weight, torch.full((8,), -0.02))


@pytest.mark.parametrize("rewind_to", [0, 1])
@pytest.mark.parametrize("goal", [{"ratio": 0.5}, {"sparsity": 0.5}])
def test_rewinding_restores_weights_and_optimizer(goal, rewind_to):
    model, early = mlp(), mlp()
    optimizer, early_optimizer = adam(model), adam(early)
    train(early, early_optimizer, None, range(rewind_to), (8,))
    options = {"rewind_to": rewind_to, "start": 1, "end": 5, "every": 2} | goal
    pruner = GradualPruner(model, ROW, optimizer=optimizer, **options)
    assert train(model, optimizer, pruner, range(5), (8,)) == [3, 5]
    want, rows = early[0].weight, slice(None)
    if "ratio" in goal:
        (rows,) = pruner.plan.keep.values()
    else:
        want = want * pruner.masks["0"]["weight"]
    assert torch.equal(model[0].weight, want[rows])
    state, early_state = optimizer.state[model[0].weight], early_optimizer.state[early[0].weight]
    assert state.keys() == early_state.keys()
    assert not rewind_to or torch.equal(state["exp_avg"], early_state["exp_avg"][rows])


@pytest.mark.parametrize("stop", [1, 3, 7])
@pytest.mark.parametrize(
    "options",
    [
        {"ratio": 0.5, "kinds": KINDS, "importance": "taylor", "rewind_to": 1},
        {"keep_macs": 0.6, "importance": "movement"},
        {"sparsity": 0.5, "pattern": "channel", "regularizer": "group_lasso"},
        {"sparsity": 0.7, "importance": "movement", "rewind_to": 0},
        {"sparsity": 0.5, "pattern": "2x2"},
    ],
    ids=str,
)
def test_a_resumed_run_ends_with_the_same_weights(options, stop):
    def build(seed):
        model = Net(seed)
        optimizer = adam(model)
        pruner = GradualPruner(model, EXAMPLE, optimizer=optimizer, end=6, every=2, **options)
        return pruner, model, optimizer

    pruner, model, optimizer = build(0)
    train(model, optimizer, pruner, range(stop))
    file = io.BytesIO()
    torch.save([part.state_dict() for part in (pruner, model, optimizer)], file)
    train(model, optimizer, pruner, range(stop, 8))
    file.seek(0)
    parts = pruner, resumed, optimizer = build(1)
    for part, state in zip(parts, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    train(resumed, optimizer, pruner, range(stop, 8))
    assert_same_weights(resumed, model)


def test_resume_with_a_model_from_prunus_load(tmp_path):
    model, options = mlp(), {"ratio": 0.5, "end": 2, "schedule": "linear"}
    pruner = GradualPruner(model, ROW, optimizer=adam(model), **options)
    pruner.step()
    prunus.save(model, tmp_path / "model")
    loaded, early = prunus.load(tmp_path / "model", model=mlp(1)), pruner.state_dict()
    GradualPruner(loaded, ROW, optimizer=adam(loaded), state=early, **options).step()
    pruner.step()
    assert_same_weights(loaded, model)
    with pytest.raises(PrunusError, match="lost since"):
        pruner.load_state_dict(early)
    with pytest.raises(PrunusError, match=r"saved with ratio=0\.5"):
        GradualPruner(model, optimizer=adam(model), sparsity=0.5).load_state_dict(early)
    with pytest.raises(PrunusError, match="not the state_dict"):
        pruner.load_state_dict(model.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one"),
        ({"ratio": 0.5, "sparsity": 0.5}, "not ratio and sparsity"),
        ({"ratio": 50}, "share to remove"),
        ({"keep_macs": 1.5}, "share to keep"),
        ({"keep_params": 0.01}, "cannot be reached"),
        ({"ratio": 0.5, "shedule": "cubic"}, "Did you mean 'schedule'"),
        ({"ratio": 0.5, "schedule": "cubic"}, "needs end"),
        ({"ratio": 0.5, "start": 5, "end": 5}, "must come after"),
        ({"ratio": 0.5, "end": 0.5}, "whole number"),
        ({"ratio": 0.5, "more_examples": ROW}, "list of examples"),
        ({"ratio": 0.5, "state": {"format": 1, "goal": "ratio=0.5"}}, "damaged"),
        ({"ratio": 0.5, "every": 5}, "give end"),
        ({"ratio": 0.5, "importance": "obs"}, "Choose from"),
        ({"ratio": 0.5, "regularizer": "bn_slimming"}, "needs BatchNorm"),
        ({"ratio": 0.5, "only": "nothing"}, "matches no"),
        ({"ratio": 0.5, "rewind_to": 3}, "before the last event"),
        ({"ratio": 0.5, "example": None}, "needs an example"),
        ({"ratio": 0.5, "optimizer": adam(mlp())}, "none of this model's"),
        ({"ratio": 0.5, "optimizer": torch.optim.Adam}, "torch optimizer"),
        ({"sparsity": 0.5, "regularizer": "group_lasso"}, "no meaning"),
        ({"pattern": "2:5"}, "does not fit"),
        ({"masks": {"0": {"weight": torch.ones(3)}}}, "mask for 0.weight"),
    ],
)
def test_wrong_arguments_fail_in_the_constructor(options, message):
    model = mlp()
    with pytest.raises(PrunusError, match=message):
        GradualPruner(model, **{"example": ROW, "optimizer": adam(model), **options})
    assert_same_weights(model, mlp())


class Custom(torch.optim.Optimizer):
    def __init__(self, params, make):
        super().__init__(params, {"make": make})

    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter].setdefault("moment", group["make"](parameter))


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.LBFGS,
        lambda p: Custom(p, lambda x: torch.eye(len(x))),
        lambda p: Custom(p, lambda x: torch.zeros_like(x, dtype=torch.uint8)),
    ],
)
def test_state_that_cannot_be_sliced_is_refused_unless_masking(make):
    model = mlp()
    with pytest.raises(PrunusError, match="does not line up"):
        GradualPruner(model, ROW, optimizer=make(model.parameters()), ratio=0.5)
    assert GradualPruner(
        model, ROW, optimizer=make(model.parameters()), ratio=0.5, shrink=False
    ).step()


def test_an_unknown_optimizer_with_plain_state_shrinks():
    model = mlp()
    optimizer = Custom(model.parameters(), torch.zeros_like)
    train(model, optimizer, GradualPruner(model, ROW, optimizer=optimizer, ratio=0.5), [0], (8,))
    assert optimizer.state[model[2].weight]["moment"].shape == (4, 8)


def test_a_failed_event_changes_nothing():
    model = mlp()
    optimizer = adam(model)
    pruner = GradualPruner(model, ROW, optimizer=optimizer, ratio=0.5)
    train(model, optimizer, None, [0], (8,))
    before = copy.deepcopy(model)
    with model[1].register_forward_hook(lambda _, args, out: out.view(-1, 16)):
        with pytest.raises(PrunusError, match="cut model"):
            pruner.step()
        assert_same_weights(model, before)
    assert train(model, optimizer, pruner, [1], (8,)) == [2]


def test_a_diverged_run_is_not_pruned():
    model = mlp()
    pruner = GradualPruner(model, ROW, optimizer=adam(model), ratio=0.5)
    model[0].weight.data[3] = torch.nan
    with pytest.raises(PrunusError, match="diverged"):
        pruner.step()


def test_masked_units_under_weight_norm_stay_finite():
    model = mlp()
    nn.utils.parametrizations.weight_norm(model[0])
    optimizer = adam(model)
    pruner = GradualPruner(model, ROW, optimizer=optimizer, ratio=0.5, shrink=False)
    train(model, optimizer, pruner, range(3), (8,))
    assert model(ROW + 1).isfinite().all() and zeros(model[0].weight) == 0.5


class Repeated(nn.Module):
    """``hidden_size`` looks like a description of the width, and is a number of rounds."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.hidden_size, self.up, self.down = 16, nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.down(self.up(x).relu()) * len(range(self.hidden_size))


def test_an_attribute_that_only_looks_like_a_width_is_left_alone():
    model = Repeated()
    with pytest.warns(UserWarning, match="hidden_size = 16"):
        GradualPruner(model, ROW, optimizer=adam(model), ratio=0.5).step()
    assert (model.hidden_size, model.up.out_features) == (16, 8)


class RightHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.odd = nn.Parameter(torch.randn(8, 12)), nn.Linear(6, 4)

    def forward(self, x):
        return self.odd((x @ self.weight)[:, :6])


def test_two_of_four_runs_along_the_inputs_that_the_example_shows():
    model = RightHand()
    with pytest.warns(UserWarning, match="does not fit odd.weight"):
        GradualPruner(model, ROW, optimizer=adam(model), pattern="2:4").step()
    assert (model.weight.T.reshape(-1, 4).count_nonzero(1) == 2).all()


def test_a_sparsity_for_each_selector():
    model = mlp()
    GradualPruner(model, optimizer=adam(model), sparsity={"*": 0.25, model[2]: 0.75}).step()
    assert (zeros(model[0].weight), zeros(model[2].weight)) == (0.25, 0.75)


def test_an_optimizer_whose_steps_run_no_hooks_is_refused():
    from timm.optim import Lookahead

    model = mlp()
    with pytest.raises(PrunusError, match="Lookahead does not call"):
        GradualPruner(model, optimizer=Lookahead(adam(model)), sparsity=0.5)


def test_deepspeed_is_refused():
    """By stand-ins for the optimizer of its stages 1 and 2, and for the parameters of stage 3."""
    model = mlp()
    flat = type("Zero", (torch.optim.SGD,), {"__module__": "deepspeed.runtime.zero.stage_1_and_2"})
    with pytest.raises(PrunusError, match="DeepSpeed updates"):
        GradualPruner(model, optimizer=flat(model.parameters()), sparsity=0.5)
    model[0].weight.ds_id = 0
    with pytest.raises(PrunusError, match=r"0\.weight is flattened"):
        GradualPruner(model, optimizer=adam(model), sparsity=0.5)
