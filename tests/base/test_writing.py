"""A failed write leaves what was there, and nothing else."""

import os
from pathlib import Path

import pytest
import torch

import prunus


@pytest.mark.parametrize("name", ["report.html", "new/report.html"])
def test_a_full_disk_leaves_an_older_report_whole(tmp_path, monkeypatch, name):
    analysis = prunus.analyze(torch.nn.Linear(2, 2), torch.ones(2))
    (tmp_path / "report.html").write_text("older")

    def fill_up(path, *_, **__):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_up)
    with pytest.raises(prunus.PrunusError, match="No space"):
        analysis.export(tmp_path / name)
    assert os.listdir(tmp_path) == ["report.html"]
    assert (tmp_path / "report.html").read_text() == "older"


def test_a_link_and_a_mode_outlast_a_new_report(tmp_path):
    (tmp_path / "real.json").touch(0o600)
    (tmp_path / "link.json").symlink_to("real.json")
    prunus.analyze(torch.nn.Linear(2, 2), torch.ones(2)).export(tmp_path / "link.json")
    assert (tmp_path / "link.json").is_symlink() and "groups" in (
        tmp_path / "real.json"
    ).read_text()
    assert (tmp_path / "real.json").stat().st_mode & 0o777 == 0o600
