"""A device cannot be taken out of a process again, so its tests run in one of their own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("g++"), reason="the simulated device is written in C++")
def test_every_verb_on_a_simulated_accelerator():
    file = Path(__file__).with_name("on_simulated.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
