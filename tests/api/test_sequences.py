"""Verbs in any order either work or change nothing, and the result can be saved and loaded.

``python tests/api/test_sequences.py FIRST LAST``, with ``tests`` on the path, tries more seeds.
"""

import copy
import random
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import model_folders as folders
import pytest
import torch
from torch import nn

import prunus
from prunus.base.inputs import as_call

LENGTH = 5


class ResidualCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 32, 3), nn.Linear(32, 5)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 1))
            for _ in range(3)
        )
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x.mean((2, 3)))


MODELS = [
    ResidualCnn,
    partial(folders.transformer, "LlamaForCausalLM", num_hidden_layers=3),
    partial(folders.transformer, "GPT2LMHeadModel", n_layer=3),
    partial(folders.transformer, "BertForSequenceClassification", num_hidden_layers=3),
]


def mask_and_shrink(model, x, data):
    masks = prunus.sparsify(copy.deepcopy(model), x, sparsity=0.25, pattern="channel")
    prunus.shrink(model, x, masks=masks)


def distill(model, x, data):
    prunus.distill(model, x, teacher=copy.deepcopy(model), data=data, steps=1)


VERBS = {
    "prune": lambda m, x, data: prunus.prune(m, x, ratio=0.25),
    "refit": lambda m, x, data: prunus.prune(m, x, keep_params=0.85, data=data, effort="quick"),
    "uniform": lambda m, x, data: prunus.prune(m, x, ratio=0.3, kinds="hidden", uniform=True),
    "residual": lambda m, x, data: prunus.prune(m, x, ratio=0.25, kinds="residual"),
    "block": lambda m, x, data: prunus.drop_blocks(m, x, ratio=0.34, data=data),
    "layer": lambda m, x, data: prunus.drop_blocks(m, x, ratio=0.34, data=data, whole_layers=True),
    "sparsify": lambda m, x, data: prunus.sparsify(m, pattern="2:4"),
    "shrink": mask_and_shrink,
    "distill": distill,
    "8 bits": lambda m, x, data: prunus.quantize(m, x, data=data),
    "4 bits": lambda m, x, data: prunus.quantize(m, x, bits=4),
    "prune to 8 bits": lambda m, x, data: prunus.prune(m, x, ratio=0.25, bits=8),
}


@torch.no_grad()
def answer(model, x):
    output = as_call(x)(model)
    return getattr(output, "logits", output)


def run_sequence(seed, folder):
    """The verbs that worked."""
    generator, build = random.Random(seed), MODELS[seed % len(MODELS)]
    torch.manual_seed(seed)
    model, worked = build(), []
    is_cnn = build is ResidualCnn
    data = list(torch.randn(4, 4, 3, 6, 6) if is_cnn else torch.randint(3, 16, (4, 4, 9)))
    x = data[0]
    # Quantising ends most things, so it is drawn less often.
    odds = [0.3 if "bits" in name else 1 for name in VERBS]
    for step, name in enumerate(generator.choices(list(VERBS), odds, k=LENGTH)):
        before = answer(model, x)
        try:
            VERBS[name](model, x, data)
            worked.append(name)
        except prunus.PrunusError:
            assert torch.equal(answer(model, x), before), (worked, name)
        after = answer(model, x)
        assert after.shape == before.shape and after.isfinite().all(), worked
        if step == LENGTH - 1 or generator.random() < 0.4:
            prunus.save(model, folder / str(step))
            model = prunus.load(folder / str(step), build() if is_cnn else None)
            torch.testing.assert_close(answer(model, x), after, msg=lambda text: f"{worked} {text}")
    return worked


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(8))
def test_a_random_sequence_of_verbs(seed, tmp_path):
    assert run_sequence(seed, tmp_path)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for seed in range(*map(int, sys.argv[1:])):
        with tempfile.TemporaryDirectory() as name:
            print(seed, run_sequence(seed, Path(name)), flush=True)
