"""What distillation wins back with its defaults, on data that it did not train on.

    python benchmarks/training_distill.py resnet18 --data FOLDER --steps 300
    python benchmarks/training_distill.py distilgpt2 --data FOLDER --steps 200

tasks.py describes the folder. A CNN is distilled on its 200 calibration photos, four at a time.
A language model takes a new window of 256 tokens of the validation text at each step.
"""

import argparse
import copy
import time
from pathlib import Path

import tasks
import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import prunus


def training_data(name, task, folder, steps):
    if task.metric != "perplexity":
        return DataLoader(torch.cat(task.calibration), 4, shuffle=True)
    text = (folder / "wikitext-2" / "valid.txt").read_text(encoding="utf-8")
    tokenizer = AutoTokenizer.from_pretrained(tasks.TASKS[name][1])
    windows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, 256, 256)
    return [{"input_ids": ids} for ids in windows[torch.randperm(len(windows))[:steps]].split(1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["resnet18", "resnet50", "vit", "distilgpt2", "smollm2"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    task = tasks.load(args.task, args.data)
    model = copy.deepcopy(task.model)
    prunus.prune(model, task.example, ratio=0.5, data=task.calibration)
    print(f"{task.metric}, pruned: {task.score(model):.1f}", flush=True)
    torch.manual_seed(0)
    data = training_data(args.task, task, args.data, args.steps)
    began = time.process_time()
    recovery = prunus.distill(model, task.example, teacher=task.model, data=data, steps=args.steps)
    seconds = time.process_time() - began
    print(recovery)
    print(f"distilled: {task.score(model):.1f}, after {seconds:.0f} CPU seconds")


if __name__ == "__main__":
    main()
