"""The names that samples in the docs take for granted. ``test_docs.py`` explains how."""

import copy
from functools import partial
from unittest import mock

import model_folders as folders
import torch
import training_support
from torch import nn

import prunus


def hub():
    """Tiny models under the names of real ones."""
    sizes = {"n_layer": 6, "n_positions": 128}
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


def without_codegen():
    """Inductor takes many seconds, and has tests of its own."""
    return mock.patch.object(prunus, "compile", partial(prunus.compile, codegen=False))


def compilable():
    with without_codegen():
        yield {"model": cnn(), "x": torch.randn(1, 3, 8, 8), "other": cnn().state_dict()}


def pipeline_and_lora():
    pipe = folders.text_to_image()
    folders.write_lora(pipe, "ink.safetensors", 2, ["to_q"])
    with without_codegen():
        yield {"pipe": pipe, "path": "ink.safetensors"}


def training_run():
    names = classifier()
    model, example, optimizer = names["model"], names["example"], names["optimizer"]
    pruner = prunus.GradualPruner(model, example, optimizer=optimizer, ratio=0.5)
    pruner.step()
    return names | {"pruner": pruner}


def lightning_run():
    import lightning

    model = training_support.lightning_module(lightning.pytorch)
    trainer = partial(lightning.Trainer, accelerator="cpu", logger=False)
    names = {"example": training_support.EXAMPLE, "loader": training_support.loader()}
    yield names | {"model": model, "Trainer": trainer}
    assert prunus.analyze(model, names["example"]).macs <= (
        prunus.analyze(training_support.Net(), names["example"]).macs / 2
    )


def trainer_run():
    import transformers

    model = folders.transformer("LlamaForCausalLM")
    rows = [{"input_ids": ids, "labels": ids} for ids in folders.example_of(model)["input_ids"]]
    arguments = transformers.TrainingArguments("run", use_cpu=True, report_to="none")
    return {"model": model, "rows": rows, "arguments": arguments, "Trainer": transformers.Trainer}


def one_rank():
    from torch.distributed import fsdp

    torch.distributed.init_process_group("fake", rank=0, world_size=1)  # which opens no socket
    try:
        shard = partial(fsdp.fully_shard, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        yield classifier() | {"fully_shard": shard, "unsharded": cnn()}
    finally:
        torch.distributed.destroy_process_group()


def pipeline_folder():
    from diffusers import DiffusionPipeline

    pipe = folders.text_to_image()
    pipe.save_pretrained("dense")
    prunus.prune(pipe.unet, (torch.randn(1, 4, 8, 8), 1, torch.randn(1, 6, 12)), ratio=0.5)
    return {"pipe": pipe, "name": "dense", "DiffusionPipeline": DiffusionPipeline}
