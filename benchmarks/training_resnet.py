"""Train a small ResNet on Fashion-MNIST down to a quarter of its MACs, beside Torch-Pruning.

    python benchmarks/training_resnet.py [--data FOLDER] [--cache FOLDER] [RUN...]

Every run takes the same steps, batches and learning rates. All of them share the first fifth,
and then prune in ten events on a cubic schedule that ends halfway through training.
"""

import argparse
import copy
import gzip
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torchvision.datasets import FashionMNIST
from torchvision.models.resnet import BasicBlock

import prunus

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
BATCH, KEEP_MACS, EVENTS = 128, 0.25, 10
EXAMPLE = torch.zeros(2, 1, 28, 28)


def read(folder, split):
    def array(name, header):
        content = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    images = array("images-idx3", 16).view(-1, 1, 28, 28)
    return (images / 255 - 0.286) / 0.353, array("labels-idx1", 8).long()


def resnet():
    def stage(narrow, wide):
        shortcut = nn.Sequential(nn.Conv2d(narrow, wide, 1, 2, bias=False), nn.BatchNorm2d(wide))
        return BasicBlock(narrow, wide, 2, shortcut)

    stem = nn.Sequential(nn.Conv2d(1, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU())
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    model = nn.Sequential(stem, BasicBlock(32, 32), stage(32, 64), stage(64, 128), head)
    return model.to(memory_format=torch.channels_last)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0, momentum=0.9, weight_decay=5e-4, nesterov=True)


class Run:
    """Dense training. Subclasses prune from step ``start`` to step ``end``."""

    def __init__(self, model, optimizer, start, end):
        self.model, self.optimizer, self.start, self.end = model, optimizer, start, end

    def after_step(self, done):
        pass

    def train(self, data, order, steps):
        for step in steps:
            rate = np.interp(step + 1, [0, 0.15 * len(order), len(order) + 1], [0, 0.2, 0])
            self.optimizer.param_groups[0]["lr"] = float(rate)
            images, labels = (part[order[step]] for part in data)
            self.optimizer.zero_grad()
            functional.cross_entropy(self.model(images), labels).backward()
            self.optimizer.step()
            self.after_step(step + 1)


class Prunus(Run):
    def __init__(self, model, optimizer, start, end, **options):
        super().__init__(model, optimizer, start, end)
        self.pruner = prunus.GradualPruner(
            model,
            EXAMPLE,
            optimizer=optimizer,
            keep_macs=KEEP_MACS,
            kinds=["hidden", "residual"],
            end=end - start,
            every=(end - start) // EVENTS,
            **options,
        )

    def after_step(self, done):
        self.pruner.step()


class TorchPruning(Run):
    """Half of each layer's channels, which leaves a quarter of the MACs."""

    def __init__(self, model, optimizer, start, end, importance):
        import torch_pruning

        super().__init__(model, optimizer, start, end)
        self.pruner = torch_pruning.pruner.BasePruner(
            model,
            EXAMPLE,
            getattr(torch_pruning.importance, importance)(),
            pruning_ratio=1 - KEEP_MACS**0.5,
            iterative_steps=EVENTS,
            iterative_pruning_ratio_scheduler=lambda ratio, count: [
                ratio * (1 - (1 - event / count) ** 3) for event in range(count + 1)
            ],
            ignored_layers=[model[-1][-1]],
        )
        model.train()

    def after_step(self, done):
        if done <= self.end and (done - self.start) % ((self.end - self.start) // EVENTS) == 0:
            self.pruner.step()
            # It replaces the parameters, so its users make a new optimizer.
            self.optimizer = sgd(self.model.to(memory_format=torch.channels_last))


RUNS = {
    "dense": (Run, {}),
    "prunus-magnitude": (Prunus, {}),
    "prunus-fisher": (Prunus, {"importance": "fisher"}),
    "torch-pruning-magnitude": (TorchPruning, {"importance": "GroupMagnitudeImportance"}),
    "torch-pruning-taylor": (TorchPruning, {"importance": "GroupTaylorImportance"}),
}


@torch.no_grad()
def accuracy(model, images, labels):
    guesses = torch.cat([model.eval()(part).argmax(1) for part in images.split(250)])
    return 100 * (guesses == labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=", ".join(RUNS))
    parser.add_argument("--data", type=Path, default=DEBIAN, help="Downloaded if it is missing.")
    parser.add_argument("--cache", type=Path, help="Keeps the shared first steps between calls.")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    cache = args.cache or Path(tempfile.mkdtemp())
    cache.mkdir(parents=True, exist_ok=True)
    folder = args.data
    if not folder.is_dir():
        folder = Path(FashionMNIST(cache, download=True).raw_folder)
    train, test = read(folder, "train"), read(folder, "t10k")

    torch.manual_seed(args.seed)
    first, usable = resnet(), len(train[0]) // BATCH * BATCH
    order = torch.cat([torch.randperm(len(train[0]))[:usable] for _ in range(args.epochs)])
    order = order.view(-1, BATCH)
    start = len(order) // 5
    end = start + (len(order) // 2 - start) // EVENTS * EVENTS
    shared = cache / f"start-{args.epochs}-{args.seed}.pt"
    if not shared.exists():
        run = Run(copy.deepcopy(first), None, start, end)
        run.optimizer = sgd(run.model)
        run.train(train, order, range(start))
        torch.save([run.model.state_dict(), run.optimizer.state_dict()], shared)

    dense_macs = prunus.analyze(first, EXAMPLE).macs
    print("| Run | Accuracy | MACs | Parameters | CPU seconds |\n|---|---|---|---|---|")
    for name in args.runs or RUNS:
        model, (kind, options) = copy.deepcopy(first), RUNS[name]
        optimizer, began = sgd(model), time.process_time()
        for part, state in zip((model, optimizer), torch.load(shared), strict=True):
            part.load_state_dict(state)
        kind(model, optimizer, start, end, **options).train(train, order, range(start, len(order)))
        seconds, found = time.process_time() - began, prunus.analyze(model, EXAMPLE)
        print(
            f"| {name} | {accuracy(model, *test):.2f} | {found.macs / dense_macs:.1%} "
            f"| {found.params:,} | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
