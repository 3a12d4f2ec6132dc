"""Torch-Pruning on the benchmark's models, with every hint that it needs.

It prunes the groups that prunus does by default. Of its criteria, with and without attention heads
and new BatchNorm statistics, the one nearest the dense model on calibration data is kept.
"""

from __future__ import annotations

import copy
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
import torch_pruning as tp
from tasks import Task
from torch import Tensor, nn

import prunus
from prunus.base.inputs import as_call

CRITERIA = {
    "L2": lambda: tp.importance.GroupMagnitudeImportance(p=2),
    "FPGM": tp.importance.FPGMImportance,
    "Taylor": tp.importance.GroupTaylorImportance,
}
QUERIES_KEYS_VALUES = (
    *("q_proj", "k_proj", "v_proj", "q_lin", "k_lin", "v_lin"),
    *("query", "key", "value", "c_attn"),
)
GRADIENT_BATCHES, NORM_BATCHES, SECONDS = 2, 3, 10


def logits(model: nn.Module, batch: Any) -> Tensor:
    output = as_call(batch)(model)
    return getattr(output, "logits", output).flatten(0, -2)


@torch.no_grad()
def divergence(model: nn.Module, batch: Any, dense: Tensor) -> float:
    ours = logits(model, batch).log_softmax(1)
    return F.kl_div(ours, dense.log_softmax(1), log_target=True, reduction="batchmean").item()


def best(task: Task, example: Any, ratio: float, macs: int) -> tuple[nn.Module, str]:
    """The best model with about this many MACs, and how it was made."""
    analysis, probe = prunus.analyze(task.model, example), task.calibration[-1]
    hidden = [group for group in analysis.groups if group.kind == "hidden"]
    empty = {**analysis.structure.full, **{group.atom: 0 for group in hidden}}
    alone = (analysis.macs - macs) / (analysis.macs - analysis.structure.macs(empty))
    layers = {group.members[0].tensor.rpartition(".")[0] for group in hidden}
    base = with_linears(task.model)
    with torch.no_grad():
        dense = logits(base, probe)
    gather_gradients(base, task)
    found: tuple[float, nn.Module, str] | None = None
    has_heads = any(group.kind == "heads" for group in analysis.groups)
    scopes = [(alone, 0.0), (ratio, ratio)] if has_heads else [(ratio, 0.0)]
    for share, heads in (scope for scope in scopes if scope[0] < 1):
        for name in CRITERIA:
            how = name + (", with heads" if heads else "")
            try:
                with time_limit():
                    model = pruned(base, example, layers, CRITERIA[name](), share, heads)
                    reached = prunus.analyze(model, example).macs
            except Exception as error:
                print(f"Torch-Pruning ({how}) fails: {error!r:.120}", flush=True)
                break
            if reached > macs * 1.02:
                break
            for variant, suffix in variants(model, task):
                distance = divergence(variant, probe, dense)
                if found is None or distance < found[0]:
                    found = distance, variant, how + suffix
    if found is None:
        raise RuntimeError("Torch-Pruning cannot prune this model")
    return found[1:]


def with_linears(model: nn.Module) -> nn.Module:
    """Torch-Pruning does not know GPT-2's Conv1D."""
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "Conv1D":
            linear = nn.Linear(*module.weight.shape)
            linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
            model.set_submodule(name, linear)
    return model


def gather_gradients(model: nn.Module, task: Task) -> None:
    """Of the loss on the next token, or on the model's own answers."""
    for batch in task.calibration[:GRADIENT_BATCHES]:
        output = logits(model, batch)
        labels = batch["input_ids"].flatten().roll(-1) if task.lower_is_better else output.argmax(1)
        F.cross_entropy(output, labels).backward()


def pruned(
    base: nn.Module, example: Any, layers: set[str], criterion: Any, share: float, heads: float
) -> nn.Module:
    model, counts = copy.deepcopy(base), {}
    for ours, theirs in zip(model.parameters(), base.parameters(), strict=True):
        ours.grad = theirs.grad
    for name, module in model.named_modules():
        if heads and name.endswith(QUERIES_KEYS_VALUES):
            size = model.config.hidden_size // model.config.num_attention_heads
            counts[module] = module.out_features // size // (3 if name.endswith("c_attn") else 1)
    is_gated = any(name.endswith("gate_proj") for name in layers)
    layers = layers | {name.replace("gate_proj", "up_proj") for name in layers if is_gated}
    ignored = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d) and name not in layers and module not in counts
    ]
    # Its graph of a whole transformer fails or never ends for some, so it gets each MLP by itself.
    parts = [(model, example)]
    if not heads and hasattr(model, "config"):
        pairs = {name.rpartition(".")[0]: model.get_submodule(name) for name in sorted(layers)}
        parts = [
            (model.get_submodule(n), torch.ones(1, 2, up.in_features)) for n, up in pairs.items()
        ]
    for part, inputs in parts:
        tp.pruner.BasePruner(
            part,
            example_inputs=inputs,
            forward_fn=logits,
            importance=criterion,
            pruning_ratio=share,
            ignored_layers=[module for module in part.modules() if module in ignored],
            num_heads=counts,
            prune_num_heads=bool(heads),
            prune_head_dims=False,
            head_pruning_ratio=heads,
        ).step()
    for module in model.modules():
        if hasattr(module, "split_size"):
            module.split_size = module.c_attn.out_features // 3
    model.zero_grad()
    return model


def variants(model: nn.Module, task: Task) -> Iterator[tuple[nn.Module, str]]:
    yield model, ""
    model = copy.deepcopy(model)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    if norms:
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum, norm.training = None, True
        with torch.no_grad():
            for batch in task.calibration[:NORM_BATCHES]:
                model(batch)
        yield model.eval(), ", new BatchNorm statistics"


@contextmanager
def time_limit() -> Iterator[None]:
    """In seconds of CPU time. Its graph search can loop for ever."""

    def expire(*_: Any) -> None:
        raise TimeoutError(f"no result in {SECONDS} s")

    signal.signal(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS * torch.get_num_threads())
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
