import copy

from torch import nn

from prunus.base.holders import holders_of


def test_only_the_modules_that_hold_this_very_part_are_found():
    part = nn.Linear(2, 2)
    inner = nn.Sequential(part)
    outer = nn.ModuleDict({"inner": inner, "other": nn.ReLU()})
    stranger = copy.deepcopy(outer)
    assert holders_of(part) == [inner, outer]
    assert holders_of(outer, stranger) == []
