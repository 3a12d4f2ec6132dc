"""A sentence encoder's encode() on real sentences of mixed lengths, beside ONNX Runtime.

    pip install -e ".[benchmarks]" sentence-transformers
    python benchmarks/compile_sentences.py SENTENCES.txt

The file has a sentence on each line, and anything after a tab is ignored. Every contender runs
inside the same encode(), with its tokenizer and pooling. Times are processor time on one thread.
"""

import argparse
import copy
import tempfile
import time
from functools import partial
from pathlib import Path

import compile_runtimes  # noqa: F401  (turns ONNX Runtime's telemetry off)
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from sentence_transformers import SentenceTransformer
from torch import nn

import prunus
from prunus.base.timing import compare

NAMES = ["input_ids", "attention_mask", "token_type_ids"]


class Positional(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *tensors):
        return self.model(dict(zip(NAMES, tensors, strict=True)))["sentence_embedding"]


def on_onnx_runtime(model, path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)

    def forward(features):
        (embeddings,) = session.run(None, {name: features[name].numpy() for name in NAMES})
        return {"sentence_embedding": torch.from_numpy(embeddings)}

    model = copy.deepcopy(model)
    model.forward = forward
    return model


def contenders(model, sentences, folder):
    features = model.preprocess(sentences[:4])
    example = tuple(features[name] for name in NAMES)
    dense, small = Path(folder, "dense.onnx"), Path(folder, "int8.onnx")
    axes = {name: {0: "batch", 1: "length"} for name in NAMES}
    exported = Positional(model).eval()
    torch.onnx.export(exported, example, dense, input_names=NAMES, dynamic_axes=axes, dynamo=False)
    quantize_dynamic(dense, small, per_channel=True, reduce_range=True)
    quantized = copy.deepcopy(model)
    prunus.quantize(Positional(quantized).eval(), example, bits=8, activations="dynamic")
    return {
        "eager": model,
        "ONNX Runtime": on_onnx_runtime(model, dense),
        "prunus": prunus.compile(model),
        "ONNX Runtime, int8": on_onnx_runtime(model, small),
        "prunus, int8": prunus.compile(quantized),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--count", type=int, default=64, help="how many sentences")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    options = parser.parse_args()
    torch.set_num_threads(1)
    lines = options.sentences.read_text("utf-8").splitlines()[: options.count]
    sentences = [line.partition("\t")[0] for line in lines]
    model = SentenceTransformer(options.model, device="cpu").eval()
    wanted = model.encode(sentences, convert_to_tensor=True)
    with tempfile.TemporaryDirectory() as folder:
        models = contenders(model, sentences, folder)
    print("| Batch | Runtime | Sentences a second | Least cosine with eager |\n|---|---|---|---|")
    for batch in options.batches:
        settings = {"batch_size": batch, "convert_to_tensor": True}
        calls = {name: partial(each.encode, sentences, **settings) for name, each in models.items()}
        cosines = {name: torch.cosine_similarity(call(), wanted) for name, call in calls.items()}
        for name, timing in compare(calls, rounds=5, warmup=0, clock=time.process_time).items():
            speed = len(sentences) / timing.median
            print(f"| {batch} | {name} | {speed:.0f} | {cosines[name].min():.4f} |", flush=True)


if __name__ == "__main__":
    main()
