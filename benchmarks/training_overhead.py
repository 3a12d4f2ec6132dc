"""The cost of a training step between pruning events, as a ratio to a step with no pruner.

python benchmarks/training_overhead.py
"""

import copy

import torch
from torch import nn
from training_resnet import resnet

import prunus
from prunus.base import timing

LATER = {"start": 10**6, "end": 2 * 10**6}
CASES = {
    "no pruner": None,
    "shrinking": {"ratio": 0.5, **LATER},
    "masks": {"sparsity": 0.5},
    "movement": {"sparsity": 0.5, "importance": "movement", **LATER},
    "group lasso": {"ratio": 0.5, "regularizer": "group_lasso", **LATER},
}


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def stepper(model, x, options):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    pruner = options and prunus.GradualPruner(model, x[:2], optimizer=optimizer, **options)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        if pruner:
            pruner.step()

    return step


def main():
    models = {
        "ResNet, batch 16": (resnet(), torch.randn(16, 1, 28, 28)),
        "Transformer, 256 tokens": (transformer(), torch.randn(4, 64, 128)),
    }
    print(f"| Model | {' | '.join(CASES)} |\n{'|---' * (len(CASES) + 1)}|")
    for name, (model, x) in models.items():
        steps = {case: stepper(copy.deepcopy(model), x, options) for case, options in CASES.items()}
        times = timing.compare(steps, rounds=150)
        print(f"| {name} | {' | '.join(f'{t.ratio:.3f}' for t in times.values())} |", flush=True)


if __name__ == "__main__":
    main()
