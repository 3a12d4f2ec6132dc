"""Pruning beside Lightning's weight averaging, ModelCheckpoint and EarlyStopping."""

import copy

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from timm.utils import ModelEmaV3
from training_support import assert_same_weights, lightning_module, lightning_trainer, loader, zeros

from prunus.lightning import ModelPruning, StructuredPruning, load_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

NO_REWIND = {"use_lottery_ticket_hypothesis": False}
PRUNINGS = {
    "shrinking": lambda: StructuredPruning(ratio=0.5, end=10),
    "masking": lambda: ModelPruning("l1_unstructured", amount=0.2, **NO_REWIND),
    "lottery": lambda: ModelPruning("l1_unstructured", prune_on_train_epoch_end=False),
}
AVERAGINGS = {
    "ema": lambda callbacks: callbacks.EMAWeightAveraging(decay=0.9),
    "swa": lambda callbacks: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2),
}


def fit(callbacks, epochs=4, package=pl, model=None, resume=None, **options):
    model = model or lightning_module(package)
    trainer = lightning_trainer(package, callbacks, epochs, **options)
    trainer.fit(model, loader(), loader(), ckpt_path=resume)
    return model, trainer


def left(model):
    return sum(int(parameter.count_nonzero()) for parameter in model.parameters())


def best_when_dense():
    """As a pretrained model is. It also gets worse with time, which tries any patience."""
    model = lightning_module(pl)
    model.validation_step = lambda *_: model.log("loss", model.global_step - 100.0 * left(model))
    return model


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("averaging", AVERAGINGS)
@pytest.mark.parametrize("pruning", PRUNINGS)
def test_the_average_is_pruned_and_resumes(pruning, averaging, order, tmp_path):
    package = pl if order == 1 else pytorch_lightning

    def callbacks():
        return [PRUNINGS[pruning](), AVERAGINGS[averaging](package.callbacks)][::order]

    saver = package.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    model, trainer = fit([*callbacks(), saver], package=package)
    logged = trainer.callback_metrics
    assert left(model) < 0.6 * left(lightning_module(pl))
    assert left(model) == pytest.approx(
        logged["pruning/params"] * (1 - logged["pruning/sparsity"]), abs=30
    )
    resumed, _ = fit(callbacks(), package=package, resume=tmp_path / "step=6.ckpt")
    assert_same_weights(resumed, model)


@pytest.mark.parametrize("pruning", ["shrinking", "masking"])
def test_an_average_that_the_module_keeps_follows_too(pruning, tmp_path):
    def module():
        model = lightning_module(pl)
        model.ema = ModelEmaV3(model.net, 0.9)
        model.on_train_batch_end = lambda *_: model.ema.update(model.net)
        return model

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    model, _ = fit([PRUNINGS[pruning](), saver], model=module())
    assert torch.equal(model.ema.module.block[0].weight == 0, model.net.block[0].weight == 0)
    assert left(model.net) < 0.6 * left(lightning_module(pl))
    resumed, _ = fit([PRUNINGS[pruning]()], model=module(), resume=tmp_path / "step=6.ckpt")
    assert_same_weights(resumed, model)


def test_a_callback_of_ones_own_is_handed_over(tmp_path):
    class Shadow(pl.Callback):
        def on_fit_start(self, trainer, pl_module):
            self.net = copy.deepcopy(pl_module.net)

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    for resume in (None, tmp_path / "step=3.ckpt"):
        shadow = Shadow()
        fit([StructuredPruning(ratio=0.5, end=10, copies=shadow), shadow, saver], resume=resume)
        assert shadow.net.block[0].out_channels == 8


@pytest.mark.parametrize(
    ("make", "step"),
    [
        (lambda: StructuredPruning(ratio=0.5, end=7), 9),
        (lambda: StructuredPruning(ratio=0.5, interval="epoch", end=2), 9),
        (lambda: StructuredPruning(sparsity=0.5, end=6), 6),
        (lambda: ModelPruning("l1_unstructured", apply_pruning=lambda e: e < 2, **NO_REWIND), 9),
    ],
)
def test_the_best_checkpoint_was_scored_when_fully_pruned(make, step, tmp_path):
    def savers():
        best = ModelCheckpoint(tmp_path / "best", "{step}", "loss", save_top_k=2)
        return best, ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)

    best, every = savers()
    model, _ = fit([make(), best, every], 5, model=best_when_dense())
    assert left(load_checkpoint(best.best_model_path, lightning_module(pl))) == left(model)
    names = {path.name for path in (tmp_path / "best").iterdir()}
    assert names == {f"step={step}.ckpt", f"step={step + 3}.ckpt"}
    for resumed_at in (6, 12):
        again, _ = savers()
        fit(
            [make(), again], 5, model=best_when_dense(), resume=tmp_path / f"step={resumed_at}.ckpt"
        )
        assert again.best_model_score == best.best_model_score


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 1}])
def test_patience_counts_from_the_end_of_the_pruning(options):
    stopper = EarlyStopping("loss", patience=1, check_on_train_epoch_end=not options)
    callbacks = [stopper, StructuredPruning(ratio=0.5, end=9)]
    model, trainer = fit(callbacks, 9, model=best_when_dense(), **options)
    assert model.net.block[0].out_channels == 8
    assert trainer.global_step == (10 if options else 12)


def test_a_run_that_stops_before_the_goal_says_so(tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="loss")
    with pytest.warns(UserWarning, match="ended before the pruning did"):
        fit([PRUNINGS["shrinking"](), EarlyStopping("loss", stopping_threshold=9), saver])
    assert saver.best_model_path == "" and any(tmp_path.iterdir())
    with pytest.warns(UserWarning, match="36% are masked"):
        callbacks = [PRUNINGS["masking"](), EarlyStopping("loss", patience=1)]
        model, _ = fit(callbacks, model=best_when_dense())
    assert zeros(*model.parameters()) == pytest.approx(0.36, abs=0.01)
