"""Prune a pretrained language model with calibration, save it, load it back and compare.

The text is the Python language reference that ships with Python, so only the model is downloaded.
"""

import copy
import logging
import math
import tempfile
import time
from pydoc_data.topics import topics

import torch
import transformers
from rich import print
from rich.markup import escape
from rich.table import Table

import prunus
from prunus.base import timing

MODEL = "distilbert/distilgpt2"
RATIO = 1 / 3
PROMPT = "The best way to learn a programming language is"


def paragraphs():
    """The reference's prose, without its code, headings or repeats."""
    blocks = (block for text in topics.values() for block in text.split("\n\n"))
    prose = (
        " ".join(block.split()) for block in blocks if block[:1].isalpha() and len(block) > 200
    )
    return list(dict.fromkeys(prose))


def windows(tokenizer, texts, count, length=256):
    ids = torch.tensor(tokenizer("\n\n".join(texts), verbose=False).input_ids)
    starts = torch.linspace(0, len(ids) - length, count).long()
    return torch.stack([ids[start : start + length] for start in starts])


def perplexity(model, held_out):
    losses = [model(ids, labels=ids).loss.item() for ids in held_out.split(2)]
    return math.exp(sum(losses) / len(losses))


def continuation(model, tokenizer):
    ids = model.generate(
        **tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=30, no_repeat_ngram_size=3
    )
    return " ".join(tokenizer.decode(ids[0]).split())


@torch.no_grad()
def main():
    start = time.perf_counter()
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"Loading {MODEL}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    dense = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    texts = paragraphs()
    split = len(texts) * 3 // 4
    calibration = windows(tokenizer, texts[:split], count=24)
    held_out = windows(tokenizer, texts[split:], count=8)
    example = calibration[:1, :128]

    print(
        f"Removing {RATIO:.0%} of the heads and neurons, calibrated on {calibration.numel()} tokens"
    )
    model = copy.deepcopy(dense)
    report = prunus.prune(model, example, ratio=RATIO, data=calibration.split(4))
    with tempfile.TemporaryDirectory() as folder:
        prunus.save(model, folder)
        pruned = prunus.load(folder)

    print("Saved and loaded back. Measuring")
    models = {"Dense": dense, "Pruned": pruned}
    times = timing.compare({name: lambda m=m: m(example) for name, m in models.items()})
    table = Table("", *models)
    table.add_row("Parameters", f"{report.params_before:,}", f"{report.params_after:,}")
    table.add_row("MACs, 128 tokens", f"{report.macs_before:,}", f"{report.macs_after:,}")
    table.add_row("Latency, 128 tokens", *(f"{1e3 * t.median:.0f} ms" for t in times.values()))
    scores = (f"{perplexity(m, held_out):.1f}" for m in models.values())
    table.add_row("Held-out perplexity", *scores)
    print(table)
    print("Calibration and held-out text are separate parts of the Python language reference.")
    for name, each in models.items():
        print(f"[bold]{name}:[/bold] {escape(continuation(each, tokenizer))}")
    print(f"Done in {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
