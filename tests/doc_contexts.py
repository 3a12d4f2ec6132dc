"""The names that samples in the docs take for granted. ``test_docs.py`` explains how."""

import copy

import model_folders as folders
import torch
from torch import nn

import prunus


def hub():
    """Tiny models under the names of real ones."""
    sizes = {"n_layer": 6, "n_positions": 64}
    folders.transformer_folder("distilbert/distilgpt2", "GPT2LMHeadModel", **sizes)
    return {}


def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 16),
        nn.ReLU(),
        nn.Linear(16, 4),
    )


def classifier():
    """A small image model with everything that a training loop needs."""
    model, images, labels = cnn(), torch.randn(8, 3, 8, 8), torch.arange(8) % 4
    return {
        "copy": copy,
        "model": model,
        "example": images,
        "images": images,
        "labels": labels,
        "batches": [images],
        "loader": [(images, labels)] * 4,
        "loss_fn": nn.CrossEntropyLoss(),
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.01),
    }


def pruned_classifier():
    names = classifier()
    teacher = copy.deepcopy(names["model"])
    prunus.prune(names["model"], names["example"], ratio=0.5)
    return names | {"teacher": teacher, "MyModel": cnn}


def language_model():
    model = folders.transformer("LlamaForCausalLM")
    example = folders.example_of(model)
    return {"model": model, "example": example, "batches": [example]}


def pruned_language_model():
    names = language_model()
    prunus.prune(names["model"], names["example"], ratio=0.5)
    return names
