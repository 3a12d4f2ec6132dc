"""Lightning's ``ddp_spawn``, for ``test_parallel.py``. It needs a module that can be pickled."""

import lightning.pytorch as pl
import torch
from training_support import Net, lightning_trainer, loader, zeros

from prunus.lightning import ModelPruning, StructuredPruning


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch, _):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


if __name__ == "__main__":
    model = Module()
    block, head = model.net.block[0], model.net.head[0]
    callbacks = [
        ModelPruning("l1_unstructured", [(block, "weight")], use_lottery_ticket_hypothesis=False),
        StructuredPruning(sparsity=0.5, only=head, end=3),
    ]
    lightning_trainer(pl, callbacks, 2, strategy="ddp_spawn", devices=2).fit(model, loader())
    assert (zeros(block.weight), zeros(head.weight)) == (0.75, 0.5)
