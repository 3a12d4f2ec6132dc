"""A model of any depth whose modules can have any name."""

import torch
from torch import nn

X = torch.randn(2, 4)
MARKUP = """</script><img src=x onerror="alert(1)"> &amp; [bold] $data \\N é"""


class Layer(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.key = name
        self.add_module(name, nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)))

    def forward(self, x):
        return x + getattr(self, self.key)(x)


class Stack(nn.Module):
    def __init__(self, depth, name="mlp"):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(4, 8)
        self.layers = nn.Sequential(*(Layer(name) for _ in range(depth)))
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.layers(self.stem(x)))
