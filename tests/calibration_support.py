"""Small models whose best pruning is known."""

import copy

import torch
from torch import nn

import prunus
from prunus.base.inputs import as_call


def mlp(*widths, bias=True, seed=0):
    torch.manual_seed(seed)
    layers = []
    for before, after in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(before, after, bias=bias), nn.ReLU()]
    return nn.Sequential(*layers[:-1]).eval()


def batches(*shape, count=4, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for _ in range(count)]


@torch.no_grad()
def duplicate(layer, dim=0):
    """Make the second half of a layer's units copies of the first."""
    for tensor, along in ((layer.weight, dim), (layer.bias, 0)):
        if tensor is not None:
            first, second = tensor.chunk(2, along)
            second.copy_(first)


@torch.no_grad()
def error(model, dense, batch):
    call = as_call(batch)
    ours, theirs = (getattr(out, "logits", out).float() for out in (call(model), call(dense)))
    return float((ours - theirs).norm() / theirs.norm())


def pruned(dense, data, /, **options):
    model = copy.deepcopy(dense)
    return model, prunus.prune(model, data[0], **{"data": data, **options})


def sliced(dense, report):
    """The same units, with no refit."""
    model = copy.deepcopy(dense)
    report.plan.apply(model)
    return model


def same_state(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)
