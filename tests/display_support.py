"""A model of any depth whose modules can have any name, and reports with any content."""

import torch
from torch import nn

import prunus
from prunus.display import Displayable, rows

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


def quality(measure="perplexity", before=29.2, after=36.5, ruined=False):
    return {"measure": measure, "before": before, "after": after, "samples": 8, "ruined": ruined}


def quantization(depth):
    """The keys that quantisation adds to a report, for a ``Stack`` whose head stays as it is."""
    names = [f"layers.{index}.mlp.0.weight" for index in range(depth)]
    weights = [{"name": name, "bits": 8, "activations": "static", "reason": ""} for name in names]
    head = {"name": "head.weight", "bits": 32, "activations": "float", "reason": "too sensitive"}
    return {"bytes_before": 4_000_000, "bytes_after": 1_040_000, "quantized": [*weights, head]}


class Amended(Displayable):
    """A report in which some keys are added or replaced."""

    def __init__(self, report, **keys):
        self.report, self.keys = report, keys

    def to_dict(self):
        return self.report.to_dict() | self.keys

    def _summary(self):
        return rows.of_report(self.to_dict())

    def _overview(self, with_curves):
        return self.report._overview(with_curves) | self.keys


def uncut_report(depth):
    model = Stack(depth)
    return prunus.analyze(model, X).plan(ratio=0).apply(model)
