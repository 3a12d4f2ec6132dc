"""Shrink a model to half of its MACs while Lightning trains it, with a moving average.

    python examples/lightning_resume.py run

Kill it at any time and start it again: it goes on from the last epoch, and ends with the same
weights. The task, made up on the spot, is to tell which way the stripes of a noisy image run.
Needs the lightning extra.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prunus
from prunus.lightning import StructuredPruning

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="for the checkpoints and the finished model")
parser.add_argument("--epochs", type=int, default=30)
arguments = parser.parse_args()


def stripes(count):
    labels, lines = torch.randint(2, (count,)), torch.randn(count, 1, 1, 12).expand(-1, 1, 12, 12)
    images = torch.where(labels.view(-1, 1, 1, 1) == 1, lines, lines.mT)
    return images + torch.randn(count, 1, 12, 12), labels


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.example_input_array = torch.zeros(2, 1, 12, 12)
        self.first = nn.Sequential(nn.Conv2d(1, 24, 3), nn.BatchNorm2d(24), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(24, 32, 3), nn.BatchNorm2d(32), nn.ReLU())
        self.head = nn.Linear(32, 2)

    def forward(self, images):
        return self.head(self.second(self.first(images)).mean((2, 3)))

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self(images), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.003)


torch.manual_seed(0)
model, loader = Classifier(), DataLoader(TensorDataset(*stripes(256)), batch_size=32)
images, labels = stripes(1000)
callbacks = [StructuredPruning(keep_macs=0.5), ModelCheckpoint(arguments.folder, "{epoch:03}")]
callbacks.append(EMAWeightAveraging(decay=0.8))  # the average is cut with the model
trainer = lightning.Trainer(max_epochs=arguments.epochs, callbacks=callbacks, logger=False)
trainer.fit(model, loader, ckpt_path=max(arguments.folder.glob("*.ckpt"), default=None))

if not (final := arguments.folder / "final").exists():  # it appears whole or not at all
    prunus.save(model, final)
accuracy = (model.eval()(images).argmax(1) == labels).float().mean()
print(f"{sum(p.numel() for p in model.parameters()):,} parameters, accuracy {accuracy:.1%}")
