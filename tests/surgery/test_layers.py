"""Per-layer settings, when widths are cut and layers go."""

from types import SimpleNamespace

from torch import nn

from prunus.base.attributes import Attribute
from prunus.libraries.dense import dense_settings
from prunus.surgery import Restructure, SetAttribute, Surgery
from prunus.surgery.history import history


def configured():
    model = nn.Linear(2, 2)
    model.config = SimpleNamespace(heads=[8, 8, 8, 8])
    return model


def test_edits_of_entries_follow_their_layers():
    model, path = configured(), ("config", "heads")
    with Surgery(model) as surgery:
        surgery.apply(SetAttribute(Attribute("", (*path, n)), 8, n + 1) for n in (0, 1, 3))
    with Surgery(model) as surgery:
        options = {"path": list(path), "size": 4, "keep": [1, 2, 3]}
        surgery.apply([Restructure("", "keep_entries", options)])
    fresh = configured()
    with history(model).replay(fresh):
        assert fresh.config.heads == model.config.heads == [2, 8, 4]
    with dense_settings(model, history(model)):
        assert model.config.heads == [8, 8, 8, 8]
