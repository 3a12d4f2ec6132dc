"""Two gloo processes share the data, and end with one and the same quantised model."""

import os
import subprocess
import sys
from pathlib import Path

import quantization_support as support
import torch

import prunus


def quantized(count):
    torch.manual_seed(0)
    model, data = support.convnet(), support.batches(support.images, count)
    model[1].weight.data[::3] *= 30
    report = prunus.quantize(model, data[0], data=data)
    return support.output(model, data[0]), report.to_dict()["quantized"]


def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    alone = [quantized(count) for count in (1, 8)]
    workers = [subprocess.Popen([sys.executable, __file__, str(r), tmp_path]) for r in range(2)]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for ours, theirs, want in zip(first, second, alone, strict=True):
        assert torch.equal(ours[0], theirs[0])
        assert ours[1] == theirs[1] == want[1]
        torch.testing.assert_close(ours[0], want[0], atol=0.01, rtol=0.02)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    # With one batch, the second rank has none.
    torch.save([quantized(count) for count in (1, 8)], f"{folder}/{rank}.pt")
