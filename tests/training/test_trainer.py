"""The callback for the Trainer of transformers."""

import model_folders as folders
import pytest
import torch
from torch.optim.swa_utils import AveragedModel
from training_support import assert_same_weights, zeros
from transformers import AutoConfig, EarlyStoppingCallback, Trainer, TrainingArguments

import prunus
from prunus.transformers import PruningCallback, load_checkpoint

IDS = torch.randint(3, folders.VOCAB, (12, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS]


def trainer(folder, callback, name="GPT2LMHeadModel", build=folders.transformer, **options):
    settings = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "learning_rate": 0.01}
    settings |= {"save_steps": 2, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    arguments = TrainingArguments(folder, **settings | options)
    model = build(name)
    return Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS, callbacks=[callback])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GPT2LMHeadModel", {"ratio": 0.5, "importance": "taylor", "end": 5, "every": 2}),
        ("LlamaForCausalLM", {"keep_params": 0.6, "interval": "epoch", "end": 2}),
        ("GPT2LMHeadModel", {"sparsity": 0.5, "importance": "movement", "end": 5}),
    ],
)
def test_a_resumed_run_ends_with_the_same_weights(name, options, tmp_path):
    whole = trainer(tmp_path / "a", PruningCallback(**options), name)
    dense = sum(p.numel() for p in whole.model.parameters())
    whole.train()
    logged, parameters = whole.state.log_history[-1], list(whole.model.parameters())
    assert logged["pruning/params"] == sum(p.numel() for p in parameters)
    assert logged["pruning/sparsity"] == pytest.approx(zeros(*parameters), abs=1e-3)
    assert logged["pruning/params"] * (1 - logged["pruning/sparsity"]) < 0.65 * dense

    checkpoint = str(tmp_path / "a" / "checkpoint-4")
    resumed = trainer(
        tmp_path / "b", PruningCallback(**options), name, resume_from_checkpoint=checkpoint
    )
    resumed.train(checkpoint)
    assert_same_weights(resumed.model, whole.model)

    last = tmp_path / "a" / "checkpoint-6"
    fresh = load_checkpoint(last, type(whole.model)(AutoConfig.from_pretrained(last)))
    generated = (model.eval().generate(IDS[:1], max_new_tokens=3) for model in (fresh, whole.model))
    assert torch.equal(*generated)
    assert_same_weights(fresh, whole.model)


def test_the_best_checkpoint_is_one_of_the_final_shape(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True}
    run = trainer(tmp_path, PruningCallback(ratio=0.5), **options)
    run.train()
    assert run.state.best_global_step == 4
    again = trainer(tmp_path, PruningCallback(ratio=0.5))
    again.train(str(tmp_path / "checkpoint-2"))
    assert again.model.transformer.h[0].attn.num_heads == 2

    (tmp_path / "checkpoint-4" / "prunus_pruner.pt").unlink()
    with (
        pytest.warns(UserWarning, match="Found no"),
        pytest.raises(prunus.PrunusError, match="cut"),
    ):
        trainer(tmp_path, PruningCallback(ratio=0.5)).train(str(tmp_path / "checkpoint-4"))


def test_an_adapter_run_in_mixed_precision_resumes(tmp_path):
    """Only the adapter is saved, so the cut of the base model must come from the callback."""
    from peft import LoraConfig, get_peft_model

    def adapted(name):
        config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
        return get_peft_model(folders.transformer(name), config)

    runs = []
    for resume in (None, str(tmp_path / "checkpoint-2")):
        callback = PruningCallback(ratio=0.5, end=4, every=1)
        runs.append(trainer(tmp_path, callback, "LlamaForCausalLM", adapted, bf16=True))
        runs[-1].train(resume)
    assert runs[0].model.config.intermediate_size == 48
    assert_same_weights(runs[1].model, runs[0].model)


@pytest.mark.parametrize("options", [{"sparsity": 0.5}, {"ratio": 0.5}])
@pytest.mark.filterwarnings("ignore:This model has lost blocks")
def test_a_model_without_a_block_trains_and_resumes_but_never_loads_wrong(options, tmp_path):
    def dropped(name):
        model = folders.transformer(name)
        prunus.drop_blocks(model, IDS, names="transformer.h.0.mlp")
        return model

    runs = []
    for resume in (None, str(tmp_path / "checkpoint-2")):
        runs.append(trainer(tmp_path, PruningCallback(**options, start=3, end=5), build=dropped))
        runs[-1].train(resume)
    assert_same_weights(runs[1].model, runs[0].model)
    runs[0].save_model(tmp_path / "last")
    for folder in ("checkpoint-2", "last"):
        with pytest.raises(OSError, match=r"prunus\.save"):
            type(runs[0].model).from_pretrained(tmp_path / folder)


def test_deepspeed_is_refused(tmp_path):
    run = trainer(tmp_path, PruningCallback(sparsity=0.5))
    run.args.deepspeed = "ds_config.json"
    with pytest.raises(prunus.PrunusError, match="DeepSpeed"):
        run.callback_handler.on_train_begin(run.args, run.state, run.control)


def test_early_stopping_waits_for_the_goal_and_an_average_follows(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "num_train_epochs": 4}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True}
    copies = []
    run = trainer(tmp_path, PruningCallback(ratio=0.5, start=4, end=6, copies=copies), **options)
    copies.append(AveragedModel(run.model))
    run.add_callback(EarlyStoppingCallback(1, early_stopping_threshold=100))
    run.train()
    assert run.state.global_step == 7 and run.state.best_global_step >= 6
    assert copies[0].module(IDS).logits.isfinite().all()
    assert copies[0].module.transformer.h[0].attn.num_heads == 2


def test_a_run_that_ends_before_the_goal_says_so(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    run = trainer(tmp_path, PruningCallback(ratio=0.5, start=0, end=9), max_steps=2, **options)
    with pytest.warns(UserWarning) as caught:
        run.train()
    assert any("ended before the pruning did" in str(each.message) for each in caught)
    assert run.state.best_model_checkpoint is None
