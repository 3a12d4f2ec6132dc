"""What each of two processes runs in ``test_parallel.py``. Every function asserts for itself."""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from training_support import (
    EXAMPLE,
    Net,
    assert_same_weights,
    batch,
    lightning_module,
    lightning_trainer,
    loader,
    mlp,
    train,
    zeros,
)

import prunus
from prunus.coupling.structure import KINDS
from prunus.surgery import history


def own(steps):
    return [2 * step + dist.get_rank() for step in steps]


def assert_ranks_agree(model):
    found = [None, None]
    dist.all_gather_object(found, (history(model), dict(model.named_parameters())))
    assert found[0][0] == found[1][0]
    torch.testing.assert_close(found[0][1], found[1][1], rtol=0, atol=0)


def ddp():
    calls = []

    def counting(state, bucket):
        calls.append(bucket.buffer().numel())
        work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    for settings in (
        {},
        {"gradient_as_bucket_view": True, "process_group": dist.new_group([0, 1])},
        {"static_graph": True},
        {"find_unused_parameters": True},
    ):
        model = Net(dist.get_rank())
        wrapper = DistributedDataParallel(model, **settings)
        wrapper.register_comm_hook(None, counting)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        options = {"ratio": 0.5, "kinds": KINDS, "importance": "taylor", "end": 4, "every": 2}
        given = model if settings else wrapper
        pruner = prunus.GradualPruner(given, EXAMPLE, optimizer=optimizer, **options)
        assert train(wrapper, optimizer, pruner, own(range(7))) == [2, 4]
        assert model.block[0].out_channels == 8 and calls[-1] == pruner.figures["params"]
        assert_ranks_agree(model)

    # Ranks whose weights have drifted apart still make the same cut.
    model = Net()
    wrapper = DistributedDataParallel(model)
    model.load_state_dict(Net(dist.get_rank()).state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    pruner = prunus.GradualPruner(wrapper, EXAMPLE, optimizer=optimizer, ratio=0.5)
    pruner.step()
    assert pruner.plan.keep == prunus.analyze(Net(0), EXAMPLE).plan(ratio=0.5).keep


def fsdp():
    """Both ranks take the same batches, so one unsharded process must give the same weights."""
    from torch.distributed.fsdp import fully_shard

    def build(sharded, **options):
        model = mlp()
        model[2] = torch.nn.Linear(16, 5)  # shards of different sizes
        analysis = prunus.analyze(model, torch.zeros(2, 8))
        for part in (model[0], model) if sharded else ():
            fully_shard(part, mesh=dist.init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
        options |= {"end": 4, "every": 2}
        return (
            model,
            optimizer,
            prunus.GradualPruner(model, analysis, optimizer=optimizer, **options),
        )

    def gathered(model, like):
        whole = copy.deepcopy(like)
        whole.load_state_dict({k: x.full_tensor() for k, x in model.state_dict().items()})
        return whole

    units = {"ratio": 0.5, "shrink": False}
    for options in (
        {"sparsity": 0.5, "global_ranking": True, "rewind_to": 1},
        {"sparsity": 0.5, "importance": "movement"},
        {**units, "importance": "taylor", "regularizer": "group_lasso", "strength": 0.01},
    ):
        single, sharded, resumed = (build(flag, **options) for flag in (False, True, True))
        train(*single, range(6), (8,))
        train(*sharded, range(3), (8,))
        for target, source in zip(resumed, sharded, strict=True):
            target.load_state_dict(copy.deepcopy(source.state_dict()))
        for parts in (sharded, resumed):
            train(*parts, range(3, 6), (8,))
            whole = gathered(parts[0], single[0])
            torch.testing.assert_close(whole.state_dict(), single[0].state_dict())
            assert zeros(whole[0].weight, whole[2].weight) == 0.5
    x = batch(9, (8,))[0]
    sharded[2].plan.apply(whole, x)
    assert whole[0].out_features == 8
    torch.testing.assert_close(whole(x), sharded[0](x))
    try:
        build(True, ratio=0.5)
    except prunus.PrunusError as error:
        assert "shrink=False" in str(error)
    else:
        raise AssertionError("a sharded model was allowed to shrink")


def distillation():
    model, teacher, seen = Net().eval(), Net(), []
    prunus.prune(model, EXAMPLE, ratio=0.5)
    data = [lambda m, step=step: seen.append(step) or m(batch(step)[0]) for step in range(4)]
    result = prunus.distill(model, EXAMPLE, teacher=teacher, data=data, steps=6, lr=0.003)
    assert result.loss_after < result.loss_before and set(seen) == set(own(range(2)))
    assert_ranks_agree(model)

    numbers, seen = range(4), []
    sampler = DistributedSampler(numbers, shuffle=False)
    shared_out = DataLoader(numbers, sampler=sampler, collate_fn=lambda row: data[row[0]])
    prunus.distill(model, EXAMPLE, teacher=teacher, data=shared_out, steps=4)
    assert set(seen) == set(own(range(2)))


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for original in (False, True):
        options = {"device_id": torch.device("cpu"), "use_orig_params": original}
        model = FullyShardedDataParallel(mlp(), **options)
        with pytest.raises(prunus.PrunusError, match="flattened by FSDP1"):
            prunus.GradualPruner(model, optimizer=torch.optim.SGD(model.parameters()), sparsity=0.5)


def one_shot():
    """Each rank has its own batches and random numbers, and all must reach one model."""
    rows = torch.cat([batch(step)[0] for step in range(4)])
    data = DataLoader(rows, 8, sampler=DistributedSampler(rows, shuffle=False))
    whole = [rows[start::2][part : part + 8] for start in (0, 1) for part in (0, 8)]
    for options in (
        {"importance": "sparsegpt"},
        {"importance": "taylor", "loss": lambda output, _: output.square().mean()},
        {"importance": "sparsegpt", "pattern": "channel"},
        {"importance": "random"},
    ):
        model, alone = Net(), Net()
        torch.manual_seed(dist.get_rank())
        prunus.sparsify(model, EXAMPLE, sparsity=0.5, data=data, **options)
        assert_ranks_agree(model)
        if options["importance"] != "random":
            prunus.sparsify(alone, EXAMPLE, sparsity=0.5, data=whole, distributed=False, **options)
            torch.testing.assert_close(model.state_dict(), alone.state_dict(), atol=1e-3, rtol=0)

    # Each block does nothing on one rank's batch, and the second does more on the other's.
    model, x = torch.nn.Sequential(Gate(1), Gate(-1)), torch.ones(2, 4)
    wrapper = DistributedDataParallel(model)
    report = prunus.drop_blocks(wrapper, x, ratio=0.5, data=[x, -x])
    assert report.plan.dropped == ["0"]
    wrapper(x * (2 * dist.get_rank() - 1)).sum().backward()
    assert model[-1].down.weight.grad.any()
    assert_ranks_agree(model)


class Gate(torch.nn.Module):
    def __init__(self, sign):
        super().__init__()
        self.up, self.down = (torch.nn.Linear(4, 4, bias=False) for _ in range(2))
        self.up.weight.data, self.down.weight.data = sign * torch.eye(4), (2 - sign) * torch.eye(4)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def trainer(folder):
    import model_folders
    from transformers import Trainer, TrainingArguments

    from prunus.transformers import PruningCallback

    torch.manual_seed(0)
    ids = torch.randint(3, model_folders.VOCAB, (16, 6))
    rows = [{"input_ids": each, "labels": each} for each in ids]
    settings = {"per_device_train_batch_size": 4, "learning_rate": 0.01, "save_steps": 2}
    settings |= {"use_cpu": True, "ddp_backend": "gloo", "report_to": "none", "disable_tqdm": True}
    for goal in ("ratio", "sparsity"):
        models = []
        for resume in (None, str(folder / goal / "checkpoint-2")):
            models.append(model_folders.transformer("LlamaForCausalLM"))
            callback = PruningCallback(**{goal: 0.5}, importance="taylor", start=0, end=4, every=2)
            arguments = TrainingArguments(folder / goal, **settings)
            run = Trainer(models[-1], arguments, train_dataset=rows, callbacks=[callback])
            run.train(resume)
            assert isinstance(run.model_wrapped, DistributedDataParallel)
            assert_ranks_agree(models[-1])
        assert_same_weights(*models)
        weight = models[0].model.layers[0].mlp.up_proj.weight
        assert len(weight) == 48 if goal == "ratio" else zeros(weight) == 0.5


def lightning(folder):
    import lightning.pytorch as pl

    from prunus.lightning import ModelPruning, StructuredPruning

    def fit(callbacks, resume=None):
        model = lightning_module(pl)
        trainer = lightning_trainer(pl, callbacks, 3, strategy="ddp", devices=2)
        trainer.fit(model, loader(), ckpt_path=resume)
        assert_ranks_agree(model)
        return model

    for name, make in {
        "shrunk": lambda: StructuredPruning(ratio=0.5, end=4, importance="taylor"),
        "masked": lambda: ModelPruning("random_unstructured", use_lottery_ticket_hypothesis=False),
    }.items():
        saver = pl.callbacks.ModelCheckpoint(folder / name, "{epoch}", save_top_k=-1)
        whole = fit([make(), saver])
        assert_same_weights(fit([make()], folder / name / "epoch=0.ckpt"), whole)
        assert whole.net.block[0].out_channels == 8 or zeros(*whole.parameters()) > 0.87


if __name__ == "__main__":
    results = Path(sys.argv[2])
    if sys.argv[1] == "lightning":
        lightning(results)
    else:
        dist.init_process_group("gloo")
        ddp()
        fsdp()
        fsdp1()
        one_shot()
        distillation()
        trainer(results)
    (results / f"rank{dist.get_rank()}").touch()
    dist.barrier()
    dist.destroy_process_group()
