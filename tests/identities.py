"""What must hold of any analysis and any cut, checked from outside through the public API."""

import copy

import torch
from torch import nn

import prunus
from prunus.base.state import named_tensors
from prunus.tracing.variants import outputs_of

WIDTHS = ["hidden", "residual", "heads", "kv_heads"]


def outputs(model, call):
    torch.manual_seed(0)
    return [tensor for tensor in outputs_of(call(model)) if tensor.is_floating_point()]


def gap(got, want):
    """The largest difference, relative to the largest value of the tensor that it is in."""
    assert [t.shape for t in got] == [t.shape for t in want], "the outputs' shapes differ"
    pairs = [
        (a.nan_to_num(None, 0, 0), b.nan_to_num(None, 0, 0)) for a, b in zip(got, want, strict=True)
    ]
    assert all(a.isnan().equal(b.isnan()) for a, b in zip(got, want, strict=True)), "NaN appeared"
    return max(
        (float((a - b).abs().max() / (b.abs().max() + 1e-8)) for a, b in pairs if a.numel()),
        default=0.0,
    )


@torch.no_grad()
def permuted(model, groups):
    """A copy with the units of each group shuffled within their sections."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    tensors = named_tensors(model)
    for group in groups:
        keys = torch.rand(group.sections, group.size // group.sections, generator=generator)
        order = (keys + torch.arange(group.sections)[:, None]).flatten().argsort()
        for member in group.members:
            tensor = tensors[member.tensor].movedim(member.dim, 0)
            tensor[member.positions] = tensor[member.positions[order]]
    return model.train().eval()  # which drops caches of derived weights


@torch.no_grad()
def zeroed(model, groups, keep):
    """A copy whose parameters are zero wherever ``keep`` removes a unit."""
    model = copy.deepcopy(model)
    parameters = dict(model.named_parameters())
    for group in (group for group in groups if group.name in keep):
        gone = [unit for unit in range(group.size) if unit not in set(keep[group.name])]
        for member in (member for member in group.members if member.tensor in parameters):
            parameters[member.tensor].movedim(member.dim, 0)[member.positions[gone]] = 0
    return model.train().eval()


@torch.no_grad()
def check_permutation(model, groups, call, tolerance=2e-3):
    moved = gap(outputs(permuted(model, groups), call), outputs(model, call))
    assert moved <= tolerance, f"permuting the groups moved the output by {moved:.1e}"


@torch.no_grad()
def check_zeroing(model, analysis, call, tolerance=2e-3):
    """Returns whether any exact group could be pruned."""
    try:
        plan = analysis.plan(ratio=0.3, only=[g.name for g in analysis.groups if g.exact])
    except prunus.PrunusError:
        return False
    pruned = copy.deepcopy(model)
    plan.apply(pruned)
    moved = gap(outputs(pruned, call), outputs(zeroed(model, analysis.groups, plan.keep), call))
    assert moved <= tolerance, f"removing exact units differs from zeroing them by {moved:.1e}"
    return True


def _trains(model, call):
    with torch.enable_grad():
        sum(tensor.float().sum() for tensor in outputs(model.train(), call)).backward()


def _generates(model, call):
    prompt = call.kwargs["input_ids"][:1]
    model.generate(prompt, min_new_tokens=3, max_new_tokens=3, do_sample=False, use_cache=True)


def check_abilities(dense, pruned, calls):
    """The pruned model takes the same inputs, and trains and generates if the dense one does."""
    with torch.no_grad():
        for call in calls:
            got, want = outputs(pruned, call), outputs(dense, call)
            gap(got, want)
    for layer in pruned.modules():
        if type(layer) is nn.Linear:
            assert layer.weight.shape == (layer.out_features, layer.in_features), "repr is stale"
    for ability in (_trains, _generates):
        try:
            ability(copy.deepcopy(pruned), calls[0])
        except Exception:
            try:
                ability(copy.deepcopy(dense), calls[0])
            except Exception:
                continue
            raise


def state_of(model):
    """Everything that a user could see of a model, for comparing before and after."""
    fields = [
        (
            name,
            type(module),
            key,
            type(value),
            repr(value) if isinstance(value, int | tuple) else id(value),
        )
        for name, module in model.named_modules()
        for key, value in vars(module).items()
    ]
    hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()]
    tensors = [(k, id(t), t.shape, t.stride(), t.tolist()) for k, t in named_tensors(model).items()]
    return fields, hooks, repr(tensors), repr(model), repr(getattr(model, "config", None))
