"""Tiny models and a training loop whose batches depend only on the step."""

import torch
from torch import nn
from torch.nn import functional

EXAMPLE = torch.zeros(2, 3, 6, 6)


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Sequential(nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.ReLU())
        self.block = nn.Sequential(
            nn.Conv2d(12, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 12, 1)
        )
        self.head = nn.Sequential(nn.Linear(12, 20), nn.ReLU(), nn.Linear(20, 4))

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).mean((2, 3)))


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def batch(step, shape=(3, 6, 6)):
    x = torch.randn(8, *shape, generator=torch.Generator().manual_seed(step))
    return x, x.flatten(1)[:, :4].argmax(1)


def backward(model, step, shape=(3, 6, 6)):
    x, labels = batch(step, shape)
    loss = functional.cross_entropy(model(x), labels)
    loss.backward()
    return loss


def train(model, optimizer, pruner, steps, shape=(3, 6, 6)):
    """Returns the steps after which the pruner acted."""
    events = []
    for step in steps:
        optimizer.zero_grad()
        backward(model, step, shape)
        optimizer.step()
        if pruner is not None and pruner.step():
            events.append(pruner.steps)
    return events


def zeros(*tensors):
    return sum(int((tensor == 0).sum()) for tensor in tensors) / sum(t.numel() for t in tensors)


def assert_same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def lightning_module(package, seed=0):
    """A fresh ``Net`` as a module of ``lightning.pytorch`` or of ``pytorch_lightning``."""

    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(seed)
            self.example_input_array = EXAMPLE

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, _):
            return functional.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch, _):
            self.log("loss", self.training_step(batch, _))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]

    return Module()


def lightning_trainer(package, callbacks, epochs, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(each, package.callbacks.Checkpoint) for each in callbacks)
    options = quiet | {"accelerator": "cpu", "enable_checkpointing": saves} | options
    return package.Trainer(max_epochs=epochs, callbacks=callbacks, **options)


def loader():
    """Three batches an epoch."""
    x, labels = (torch.cat(parts) for parts in zip(*map(batch, range(3)), strict=True))
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, labels), 8)
