import pytest
import torch

from prunus.compiler.passes import costs
from prunus.compiler.runtime import cache


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def programs(monkeypatch, tmp_path):
    """An empty cache of programs. The kernels stay where they are."""
    monkeypatch.setattr(cache, "folder", lambda: tmp_path / "programs")
    return tmp_path / "programs"


@pytest.fixture
def inductor(monkeypatch):
    """Has Inductor take graphs that are too small to gain from it."""
    monkeypatch.setattr(costs, "is_worth_fusing", lambda *_: True)
