"""The callbacks for Lightning."""

import copy
import logging
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.nn.utils import prune
from training_support import (
    EXAMPLE,
    assert_same_weights,
    lightning_module,
    lightning_trainer,
    loader,
    zeros,
)

import prunus
from prunus.lightning import ModelPruning, StructuredPruning, load_checkpoint, resize

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def fit(callbacks, epochs=2, package=pl, model=None, resume=None, **options):
    model = model or lightning_module(package, seed=1 if resume else 0)
    trainer = lightning_trainer(package, callbacks, epochs, **options)
    trainer.fit(model, loader(), loader(), ckpt_path=resume)
    return model, trainer


def saver(folder, **options):
    return pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **options)


class EveryOther(prune.BasePruningMethod):
    PRUNING_TYPE = "unstructured"

    def compute_mask(self, tensor, default_mask):
        return default_mask * (torch.arange(tensor.numel()) % 2).view_as(tensor)


SPAWNING = SimpleNamespace(strategy=pl.strategies.DDPStrategy(start_method="spawn"))
FLATTENING = [
    SimpleNamespace(strategy=object.__new__(kind))  # they cannot be built without their hardware
    for kind in (pl.strategies.FSDPStrategy, pl.strategies.DeepSpeedStrategy)
]
KEEPING_MASKS = ModelPruning("l1_unstructured", make_pruning_permanent=False)
LOCAL = {"use_global_unstructured": False}
NO_REWIND = {"use_lottery_ticket_hypothesis": False}


@pytest.mark.parametrize(
    "options",
    [
        {"pruning_fn": "L1_unstructured", "amount": 0.3},
        {"pruning_fn": "l1_unstructured", "amount": 2, "parameter_names": ["bias"], **LOCAL},
        {"pruning_fn": "l1_unstructured", "amount": lambda epoch: [None, 0.4][epoch]},
        {"pruning_fn": "l1_unstructured", "apply_pruning": lambda epoch: epoch == 0},
        {"pruning_fn": "l1_unstructured", "prune_on_train_epoch_end": False},
        {"pruning_fn": "l1_unstructured", "make_pruning_permanent": False, **LOCAL},
        {"pruning_fn": "ln_structured", "pruning_dim": 1, "pruning_norm": 2, **LOCAL},
        {"pruning_fn": EveryOther},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_same_weights_as_with_lightnings_own_callback(options):
    results = []
    for kind in (ModelPruning, pl.callbacks.ModelPruning):
        model = lightning_module(pl)
        model.configure_optimizers = lambda model=model: torch.optim.SGD(model.parameters(), 0.1)
        pairs = [(model.net.block[0], "weight"), (model.net.head[0], "weight")]
        chosen = {"parameters_to_prune": pairs} if "pruning_dim" in options else {}
        fit([kind(**options, **chosen, **NO_REWIND)], model=model)
        results.append(model)
    assert zeros(*results[0].state_dict().values()) > 0
    ours, theirs = (model.state_dict() for model in results)
    assert ours.keys() == theirs.keys()
    for key in (key for key in ours if not key.endswith("_orig")):
        torch.testing.assert_close(ours[key], theirs[key])


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
def test_masks_are_logged_and_the_weights_rewound(package, caplog):
    logger = logging.getLogger("lightning.pytorch.callbacks.pruning")
    logger.addHandler(caplog.handler)
    model, trainer = fit([ModelPruning("l1_unstructured", verbose=2)], package=package)
    logger.removeHandler(caplog.handler)
    assert trainer.callback_metrics["pruning/sparsity"] == pytest.approx(0.75, abs=1e-3)
    assert "(50.00%) -> " in caplog.text and "net.head.2.weight" in caplog.text
    for now, first in zip(model.parameters(), lightning_module(pl).parameters(), strict=True):
        assert torch.equal(now, first * (now != 0))
    assert not trainer.optimizers[0].state


def test_resampling_draws_new_weights_under_the_masks():
    options = {"resample_parameters": True, "parameter_names": ["weight"], **LOCAL}
    model, _ = fit([ModelPruning("l1_unstructured", **options)], epochs=1)
    plain, _ = fit([], epochs=1)
    weight, first = model.net.head[0].weight, lightning_module(pl).net.head[0].weight
    assert zeros(weight) == 0.5
    assert not (weight == first).any() and not (weight == plain.net.head[0].weight).any()
    assert torch.equal(model.net.head[0].bias, plain.net.head[0].bias)
    assert torch.equal(model.net.stem[1].running_mean, plain.net.stem[1].running_mean)


def test_structured_masks_skip_biases_and_overrides_are_called():
    class HeadOnly(ModelPruning):
        def filter_parameters_to_prune(self, parameters_to_prune):
            return [pair for pair in parameters_to_prune if isinstance(pair[0], nn.Linear)]

        def apply_pruning(self, amount):
            super().apply_pruning(amount / 2)

    model, _ = fit([HeadOnly("random_structured", pruning_dim=0, **LOCAL)], epochs=1)
    assert (model.net.head[0].weight == 0).all(1).sum() == 5
    assert zeros(model.net.head[0].bias, model.net.stem[0].weight) == 0


def test_recurrent_attention_and_tied_weights_are_masked():
    model = lightning_module(pl)
    model.rnn, model.attention = nn.LSTM(4, 4), nn.MultiheadAttention(4, 2)
    model.tied = nn.Linear(20, 4)
    model.tied.weight = model.net.head[2].weight
    model.register_buffer("causal_mask", torch.ones(2, 2))
    fit([ModelPruning("l1_unstructured", **LOCAL)], epochs=1, model=model)
    for weight in (model.rnn.weight_hh_l0, model.attention.in_proj_weight, model.tied.weight):
        assert zeros(weight) == 0.5


def test_masks_that_are_not_permanent_carry_into_the_next_fit_and_a_test(tmp_path):
    def callback():
        return ModelPruning("l1_unstructured", make_pruning_permanent=False, **LOCAL, **NO_REWIND)

    model, _ = fit([callback()], epochs=1)
    model, trainer = fit([callback(), saver(tmp_path)], epochs=1, model=model)
    trainer.validate(model, loader(), ckpt_path=tmp_path / "step=3.ckpt", verbose=False)
    assert zeros(model.net.head[0].weight_mask) == 0.75


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
def test_structured_pruning_shrinks_and_logs_true_figures(package):
    callback = StructuredPruning(ratio=0.5, importance="taylor")
    model, trainer = fit([callback], 3, package, accumulate_grad_batches=2, precision="bf16-mixed")
    found = prunus.analyze(model, EXAMPLE)
    assert (model.net.block[0].out_channels, callback.pruner.steps) == (8, 6)
    assert trainer.callback_metrics["pruning/macs"] == found.macs
    assert trainer.callback_metrics["pruning/params"] == found.params


CALLBACKS = {
    "shrinking by step": lambda: StructuredPruning(ratio=0.5, end=7, importance="taylor"),
    "shrinking by epoch": lambda: StructuredPruning(keep_macs=0.6, interval="epoch", end=3),
    "lottery": lambda: ModelPruning(
        "l1_unstructured", use_lottery_ticket_hypothesis=lambda e: e < 2
    ),
    "random": lambda: ModelPruning("random_unstructured", amount=0.2, **NO_REWIND),
    "validation": lambda: ModelPruning(
        "l1_unstructured", prune_on_train_epoch_end=False, **NO_REWIND
    ),
}


@pytest.mark.parametrize(
    "when", [{}, {"every_n_train_steps": 3}, {"save_on_train_epoch_end": False}], ids=str
)
@pytest.mark.parametrize("name", CALLBACKS)
def test_a_resumed_run_ends_with_the_same_weights(name, when, tmp_path):
    whole, _ = fit([CALLBACKS[name](), saver(tmp_path, **when)], 4)
    resumed, _ = fit([CALLBACKS[name]()], 4, resume=tmp_path / "step=3.ckpt")
    assert_same_weights(resumed, whole)


class Sized(pl.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.first, self.last = nn.Linear(108, width), nn.Linear(width, 4)

    def forward(self, x):
        return self.last(self.first(x.flatten(1)).relu().view(-1, self.hparams.width))

    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_load_checkpoint(self, checkpoint):
        resize(self, checkpoint)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_loads_into_a_freshly_built_model(weights_only, tmp_path):
    callback = StructuredPruning(EXAMPLE, ratio=0.5, end=6, schedule="linear")
    model, _ = fit([callback, saver(tmp_path, save_weights_only=weights_only)], model=Sized(16))
    early, last = tmp_path / "step=3.ckpt", tmp_path / "step=6.ckpt"
    assert model.hparams.width == 8
    for loaded in (
        Sized.load_from_checkpoint(last),
        load_checkpoint(last, Sized(16)),
        load_checkpoint(last, load_checkpoint(early, Sized(16))),
        copy.deepcopy(model),
    ):
        assert torch.equal(loaded(EXAMPLE + 1), model(EXAMPLE + 1))
    with pytest.raises(prunus.PrunusError, match="lost since"):
        load_checkpoint(early, model)
    other = Sized(16)
    other.extra = nn.Linear(2, 2)
    with pytest.raises(prunus.PrunusError, match="another model"):
        load_checkpoint(last, other)
    assert other.first.out_features == 16
    last.write_bytes(last.read_bytes()[:99])
    with pytest.raises(prunus.PrunusError, match="Could not read"):
        load_checkpoint(last, other)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ModelPruning("l2_unstructured"), "Did you mean"),
        (lambda: ModelPruning(EveryOther()), "not an instance"),
        (lambda: ModelPruning("ln_structured", pruning_dim=0, **LOCAL), "needs pruning_norm"),
        (lambda: ModelPruning("random_structured", **LOCAL), "needs pruning_dim"),
        (lambda: ModelPruning("random_structured", pruning_dim=0), "use_global_unstructured"),
        (lambda: ModelPruning("l1_unstructured", amount=1.5), "amount"),
        (lambda: ModelPruning("l1_unstructured", parameter_names=["gain"]), "parameter_names"),
        (lambda: ModelPruning("l1_unstructured", parameters_to_prune=[nn.ReLU()]), "pairs"),
        (lambda: ModelPruning("l1_unstructured", verbose=3), "verbose"),
        (lambda: StructuredPruning(ratio=1), "share to remove"),
        (lambda: StructuredPruning(ratio=0.5, interval="batch"), "interval"),
        (lambda: StructuredPruning(ratio=0.5, start=0.7), "must come after"),
        (lambda: fit([StructuredPruning(ratio=0.5)], model=Sized(8)), "needs an example"),
        (lambda: StructuredPruning(ratio=0.5).setup(SPAWNING, None, "fit"), "strategy='ddp'"),
        (lambda: KEEPING_MASKS.setup(SPAWNING, Sized(8), "fit"), "strategy='ddp'"),
        (lambda: StructuredPruning(ratio=0.5).setup(FLATTENING[0], None, "fit"), "FSDPStrategy"),
        (lambda: KEEPING_MASKS.setup(FLATTENING[1], None, "fit"), "DeepSpeedStrategy"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises(MisconfigurationException, match=message) as caught:
        make()
    assert isinstance(caught.value, prunus.PrunusError)
