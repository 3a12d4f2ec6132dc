"""What distillation wins back on a pruned distilgpt2.

    python benchmarks/training_distill.py --data FOLDER [--steps N]

The folder holds wikitext-2/valid.txt, for calibration and distillation, and wikitext-2/test.txt,
of which 32 evenly spread windows of 256 tokens give the perplexity.
"""

import argparse
import copy
import math
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import prunus

NAME = "distilbert/distilgpt2"


def windows(file, count, length, batch):
    text = file.read_text(encoding="utf-8")
    ids = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids)
    starts = torch.linspace(0, len(ids) - length - 1, count).long()
    return list(torch.stack([ids[start : start + length] for start in starts]).split(batch))


@torch.no_grad()
def perplexity(model, batches):
    return math.exp(sum(model(ids, labels=ids).loss.item() for ids in batches) / len(batches))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--ratio", type=float, default=0.5)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--no-calibration", action="store_true", help="Prune by magnitude.")
    args = parser.parse_args()
    torch.manual_seed(0)
    valid, test = (args.data / "wikitext-2" / f"{split}.txt" for split in ("valid", "test"))
    scoring, training = windows(test, 32, 256, 4), windows(valid, args.steps, 256, 1)
    training = [training[index] for index in torch.randperm(len(training))]
    calibration = None if args.no_calibration else windows(valid, 32, 256, 4)

    teacher = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    model, example = copy.deepcopy(teacher), training[0][:, :16]
    print(f"dense: {perplexity(teacher, scoring):.1f}", flush=True)
    prunus.prune(model, example, ratio=args.ratio, data=calibration)
    print(f"pruned: {perplexity(model, scoring):.1f}", flush=True)
    began = time.process_time()
    prunus.distill(model, example, teacher=teacher, data=training, steps=args.steps, lr=args.lr)
    seconds = time.process_time() - began
    print(f"distilled: {perplexity(model, scoring):.1f}, after {seconds:.0f} CPU seconds")


if __name__ == "__main__":
    main()
