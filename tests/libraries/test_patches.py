"""Each patch is still needed, holds only in its block, and leaves other threads alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from prunus.libraries.empty import skeleton
from prunus.libraries.patches import autocast_on_meta
from prunus.libraries.registry import LIBRARIES


def test_autocast_takes_meta_only_in_the_block_and_its_thread():
    with autocast_on_meta(), ThreadPoolExecutor() as other, torch.autocast("meta", enabled=False):
        assert isinstance(other.submit(torch.autocast, "meta").exception(), RuntimeError)
    with pytest.raises(RuntimeError):
        torch.autocast("meta", enabled=False)


def test_torchvision_builds_the_pretrained_form_with_no_download(monkeypatch):
    import torchvision

    def download(*_, **__):
        pytest.fail("it downloads")

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", download)
    before = torch.nn.Module.load_state_dict
    for pretrained in False, True:
        recipe = {"name": "fcos_resnet50_fpn", "pretrained": pretrained}
        norm = skeleton(LIBRARIES["torchvision"], recipe).backbone.body.bn1
        assert isinstance(norm, torchvision.ops.FrozenBatchNorm2d) == pretrained
    assert torch.nn.Module.load_state_dict is before
    assert torchvision.models.WeightsEnum.get_state_dict is download
