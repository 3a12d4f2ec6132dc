"""Pretrained models with unlabelled calibration batches and a held-out score.

The data folder holds ``wikitext-2/{valid,test}.txt``, ``sst2/{train2000,dev}.tsv`` (a title row,
then sentence and label) and ``photos/`` with a ``labels.csv`` of ``file`` and ``class_index``.
"""

from __future__ import annotations

import csv
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.inputs import as_call

CALIBRATION_PHOTOS = 200  # the rest are for scoring


@dataclass
class Task:
    model: nn.Module
    calibration: list[Any]
    held_out: list[tuple[Any, Tensor]]  # batches and their labels
    metric: str  # "perplexity", "accuracy" or "rank correlation"

    @property
    def example(self) -> Any:
        return self.calibration[0]

    @property
    def lower_is_better(self) -> bool:
        return self.metric == "perplexity"

    def halves(self) -> list[Task]:
        """The same task twice, with every other held-out batch."""
        return [replace(self, held_out=self.held_out[start::2]) for start in (0, 1)]

    @torch.no_grad()
    def per_sample(self, model: nn.Module) -> Tensor:
        """Each window's mean loss, or 100 for each correct answer."""
        results = []
        for batch, labels in self.held_out:
            output = as_call(batch)(model)
            logits = getattr(output, "logits", output)
            if self.lower_is_better:
                pairs = zip(logits[:, :-1], labels[:, 1:], strict=True)
                results.append(torch.stack([nn.functional.cross_entropy(*p) for p in pairs]))
            else:
                results.append(100.0 * (logits.argmax(1) == labels))
        return torch.cat(results)

    def summarise(self, per_sample: Tensor) -> float:
        mean = per_sample.mean().item()
        return math.exp(mean) if self.lower_is_better else mean

    def score(self, model: nn.Module) -> float:
        return self.summarise(self.per_sample(model))


class Similarity(Task):
    """Its labels are the dense model's embeddings."""

    @torch.no_grad()
    def score(self, model: nn.Module) -> float:
        """100 times Spearman's correlation with the dense model, over all pairs of samples."""
        ours = torch.cat([as_call(batch)(model) for batch, _ in self.held_out])
        dense = torch.cat([embeddings for _, embeddings in self.held_out])
        distances = torch.stack([torch.pdist(nn.functional.normalize(x)) for x in (ours, dense)])
        return 100 * distances.argsort().argsort().double().corrcoef()[0, 1].item()


class MeanPooled(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder, self.config = encoder, encoder.config

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        return (tokens * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


def language(name: str, data: Path) -> Task:
    """Perplexity on 32 windows of 256 tokens, from all over the test text."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)

    def batches(split: str) -> list[dict[str, Tensor]]:
        text = (data / "wikitext-2" / f"{split}.txt").read_text(encoding="utf-8")
        windows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, 256, 1)
        chosen = windows[torch.linspace(0, len(windows) - 2, 32).long()]
        return [{"input_ids": ids} for ids in chosen.split(4)]

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    held_out = [(batch, batch["input_ids"]) for batch in batches("test")]
    return Task(model, batches("valid"), held_out, "perplexity")


def _sentences(name: str, data: Path) -> tuple[list[Any], list[tuple[Any, Tensor]]]:
    """360 padded training sentences of SST-2, and its dev set with labels."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)

    def batches(file: str, limit: int | None = None) -> list[tuple[dict[str, Tensor], Tensor]]:
        with (data / "sst2" / file).open(encoding="utf-8") as lines:
            rows = list(csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))[1:][:limit]
        rows.sort(key=lambda row: len(row[0]))
        found = []
        for start in range(0, len(rows), 40):
            texts, labels = zip(*rows[start : start + 40], strict=True)
            encoded = tokenizer(list(texts), padding=True, return_tensors="pt")
            batch = {key: encoded[key] for key in ("input_ids", "attention_mask")}
            found.append((batch, torch.tensor(list(map(int, labels)))))
        return found

    return [batch for batch, _ in batches("train2000.tsv", 360)], batches("dev.tsv")


def sentiment(name: str, data: Path) -> Task:
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(name).eval()
    return Task(model, *_sentences(name, data), "accuracy")


def similarity(name: str, data: Path) -> Task:
    from transformers import AutoModel

    model = MeanPooled(AutoModel.from_pretrained(name, add_pooling_layer=False)).eval()
    calibration, labelled = _sentences(name, data)
    with torch.no_grad():
        held_out = [(batch, model(**batch)) for batch, _ in labelled]
    return Similarity(model, calibration, held_out, "rank correlation")


def _photos(model: nn.Module, data: Path, mean: Any, std: Any) -> Task:
    """Top-1 accuracy on 300 photos, after calibration on 200 others."""
    from PIL import Image
    from torchvision.transforms import functional

    def read(file: str) -> Tensor:
        with Image.open(data / "photos" / file) as image:
            return functional.to_tensor(functional.center_crop(image.convert("RGB"), [224]))

    with (data / "photos" / "labels.csv").open(encoding="utf-8") as lines:
        rows = list(csv.DictReader(lines))
    images = functional.normalize(torch.stack([read(row["file"]) for row in rows]), mean, std)
    labels = torch.tensor([int(row["class_index"]) for row in rows])
    held_out = zip(*(each[CALIBRATION_PHOTOS:].split(20) for each in (images, labels)), strict=True)
    return Task(
        model.eval(), list(images[:CALIBRATION_PHOTOS].split(20)), list(held_out), "accuracy"
    )


def timm_photos(name: str, data: Path) -> Task:
    import timm

    model = timm.create_model(name, pretrained=True)
    return _photos(model, data, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def transformers_photos(name: str, data: Path) -> Task:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    settings = AutoImageProcessor.from_pretrained(name)
    model = AutoModelForImageClassification.from_pretrained(name)
    return _photos(model, data, settings.image_mean, settings.image_std)


TASKS: dict[str, tuple[Callable[[str, Path], Task], str]] = {
    "distilgpt2": (language, "distilbert/distilgpt2"),
    "smollm2": (language, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "sst2": (sentiment, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "resnet18": (timm_photos, "resnet18.a1_in1k"),
    "resnet50": (timm_photos, "resnet50.a1_in1k"),
    "vit": (transformers_photos, "google/vit-base-patch16-224"),
}


SERVED = {
    "minilm": (similarity, "sentence-transformers/all-MiniLM-L6-v2"),
    "bert": (similarity, "google-bert/bert-base-uncased"),
    "mobilenet": (timm_photos, "mobilenetv3_large_100.ra_in1k"),
    "convnext": (timm_photos, "convnext_tiny.fb_in1k"),
}
"""Only for ``headline.py``."""


def load(name: str, data: Path | str) -> Task:
    build, model = (TASKS | SERVED)[name]
    return build(model, Path(data))
