"""Whatever structured masks a model gets, the shrunk model equals the masked one."""

import copy
import random
from functools import cache

import pytest
import torch
from corpus import CASES
from identities import WIDTHS, gap, outputs

import prunus

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAMES = [name for name in CASES if name.startswith("pattern/")] + [
    "torchvision/resnet18",
    "transformers/gpt2",
    "transformers/llama",
    "transformers/mixtral",
]

# Which of a group's members get the mask.
STYLES = {
    "everything": lambda tensor, dim, dice: True,
    "rows": lambda tensor, dim, dice: dim == 0 and tensor.dim() > 1,
    "rows and biases": lambda tensor, dim, dice: dim == 0,
    "columns": lambda tensor, dim, dice: dim > 0,
    "some": lambda tensor, dim, dice: dice.random() < 0.6,
}


@cache
def analysed(name):
    case = CASES[name]()
    return case, prunus.analyze(case.model, prunus.Inputs(*case.args, **case.kwargs))


def random_masks(model, groups, dice, styles):
    parameters, masks = dict(model.named_parameters()), {}
    for group in groups:
        masked = STYLES[dice.choice(styles)]
        # The last unit of each section stays, so that no layer is emptied.
        gone = [
            u for u in range(group.size) if (u + 1) % group.section_size and dice.random() < 0.5
        ]
        for member in group.members:
            tensor = parameters.get(member.tensor)
            is_direction = member.tensor.endswith("original1")  # weight norm divides by it
            if tensor is not None and not is_direction and masked(tensor, member.dim, dice):
                module, _, key = member.tensor.rpartition(".")
                mask = masks.setdefault(module, {}).setdefault(key, torch.ones_like(tensor))
                mask.movedim(member.dim, 0)[member.positions[gone]] = 0
    return masks


@torch.no_grad()
def shrink_and_compare(case, masks):
    model, masked = copy.deepcopy(case.model), copy.deepcopy(case.model)
    for module, targets in masks.items():
        for key, mask in targets.items():
            getattr(masked.get_submodule(module), key).mul_(mask)
    report = prunus.shrink(model, prunus.Inputs(*case.args, **case.kwargs), masks=masks)
    unseen = prunus.Inputs(*case.other_args, **case.other_kwargs)
    assert gap(outputs(model, unseen), outputs(masked, unseen)) < 2e-4
    return report


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", NAMES)
def test_shrunk_equals_masked(name, seed):
    case, analysis = analysed(name)
    dice = random.Random(f"{name} {seed}")
    shrink_and_compare(case, random_masks(case.model, analysis.groups, dice, list(STYLES)))


@pytest.mark.parametrize("name", NAMES)
def test_every_fully_masked_unit_of_an_exact_group_goes(name):
    case, analysis = analysed(name)
    groups = [
        group
        for group in analysis.groups
        if group.exact and group.kind in WIDTHS and not group.tied_to
        if group.sections == group.multiple == 1
    ]
    masks = random_masks(case.model, groups, random.Random(name), ["everything"])
    keep = shrink_and_compare(case, masks).plan.keep
    for group in groups:
        member = next(m for m in group.members if m.tensor.rpartition(".")[0] in masks)
        module, _, key = member.tensor.rpartition(".")
        units = masks[module][key].movedim(member.dim, 0)[member.positions].flatten(1).any(1)
        assert set(keep.get(group.name, range(group.size))) <= set(units.nonzero()[:, 0].tolist())
