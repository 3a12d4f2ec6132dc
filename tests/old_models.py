"""The models from which the first release wrote tests/fixtures. They must not change."""

import torch
from torch import nn

SEQUENCE = torch.linspace(-1, 1, 48).view(2, 3, 8)
TOKENS = torch.arange(10).view(2, 5)


def encoder():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 4, 8, 0.0, batch_first=True, norm_first=True)
    return nn.Sequential(layer, Residual()).eval()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))

    def forward(self, x):
        return x + self.branch(x)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = dict(vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=2)
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2)).eval()
