"""Two gloo processes share the data, and end with the model that one process makes."""

import subprocess
import sys
from pathlib import Path

import torch
from calibration_support import batches, error, mlp, pruned, same_state

import prunus

GOALS = [
    {"ratio": 0.5},
    {"keep_macs": 0.5, "reestimate_bn": True},
    {"ratio": 0.5, "importance": "taylor", "steps": 2},
]


def dense():
    model = mlp(6, 32, 32, 3)
    model.insert(1, torch.nn.BatchNorm1d(32).eval())
    model.insert(4, torch.nn.LayerNorm(32))
    return model


def data():
    return [torch.cat([x + index] * (index + 1)) for index, x in enumerate(batches(16, 6, count=5))]


def work(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    models, seen = [pruned(dense(), data(), **goal)[0] for goal in GOALS], set()
    models.append(pruned(dense(), data()[:1], ratio=0.5)[0])  # nothing for the second rank
    models.append(
        pruned(mlp(6, 32, 3), data(), ratio=0.5, importance=lambda g: torch.rand(32) * rank)[0]
    )
    wrapped = torch.nn.parallel.DistributedDataParallel(dense())
    wrapped.module.register_forward_pre_hook(lambda _, args: seen.add(len(args[0])))
    prunus.prune(wrapped, torch.ones(2, 6), ratio=0.5, data=data())
    wrapped(torch.ones(2, 6)).sum().backward()
    failed, message = dense(), None
    try:
        prunus.prune(failed, data()[0], ratio=0.5, data=[data()[0], torch.ones(2, 7)])
    except prunus.PrunusError as problem:
        message = str(problem)
    own = [torch.distributed.new_group([each]) for each in range(2)][rank]
    alone = pruned(dense(), data()[rank::2], ratio=0.5, distributed=own)[0]
    assert same_state(alone, pruned(dense(), data()[rank::2], ratio=0.5, distributed=False)[0])
    torch.save((models, failed, message, seen), f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    workers = [subprocess.Popen([sys.executable, __file__, str(r), tmp_path]) for r in range(2)]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    ours, theirs = (torch.load(tmp_path / f"{r}.pt", weights_only=False) for r in range(2))
    assert all(map(same_state, ours[0], theirs[0]))
    for model, goal in zip(ours[0], GOALS, strict=False):
        assert error(model, pruned(dense(), data(), **goal)[0], data()[0]) < 1e-3
    for _, failed, message, _ in (ours, theirs):
        assert same_state(failed, dense()) and "rejects batch 1" in message
    # 30 of the third batch's 48 samples are held out. Each rank tries whether the model takes that.
    assert (ours[3], theirs[3]) == ({2, 16, 18, 30, 80}, {2, 18, 30, 32, 64})


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
