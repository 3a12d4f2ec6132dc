"""Two gloo processes on the loopback interface. The checks are in ``ranks.py``."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def run(script, *arguments, torchrun=False):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": "1"}
    settings |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    settings |= {"PYTHONPATH": os.pathsep.join([str(HERE.parent), *sys.path])}
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launcher * torchrun, HERE / script, *arguments]
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.parametrize("launcher", ["torchrun", "lightning"])
def test_two_processes(launcher, tmp_path):
    run("ranks.py", launcher, tmp_path, torchrun=launcher == "torchrun")
    assert (tmp_path / "rank0").exists() and (tmp_path / "rank1").exists()


def test_spawned_processes_hand_their_zeros_back():
    run("spawning.py")
