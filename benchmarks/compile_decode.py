"""Prompt and decoding speed of a compiled language model, beside llama.cpp.

    pip install -e ".[benchmarks]" gguf
    python benchmarks/compile_decode.py --bits 32 16 8 4 --threads 1 2

llama.cpp's llama-bench and llama-quantize must be on the PATH, and the model must be a Llama.
Build them for this processor: some packages use no vector instructions beyond SSE.
prunus is timed through generate(), with its sampling loop; llama-bench times only the model.
The two take turns, and on one thread times are processor time. Weights are rounded without data,
which leaves the speed as it is.
"""

import argparse
import math
import os
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import prunus
from prunus.base.timing import time_once

PROMPT, TOKENS, ROUNDS = 128, 48, 3
GGUF_TYPES = {32: "F32", 16: "BF16", 8: "Q8_0", 4: "Q4_0"}


def load(name, bits):
    dtype = torch.bfloat16 if bits == 16 else torch.float32
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    if bits <= 8:
        activations = "dynamic" if bits == 8 else "float"
        prunus.quantize(model, torch.arange(8)[None], bits=bits, activations=activations)
    return model


def generating(model, length, count):
    """With no end token, since min_new_tokens would search the vocabulary twice at each step."""
    ids = torch.arange(100, 100 + length)[None]

    def generate():
        text = model.generate(ids, max_new_tokens=count, eos_token_id=None, pad_token_id=0)
        assert text.shape[1] == length + count

    return generate


def llama_bench(path, prompt, tokens, repeats):
    sizes = ["-p", prompt, "-n", tokens, "-r", repeats, "-t", torch.get_num_threads()]
    command = ["llama-bench", "-m", path, "--no-warmup", *map(str, sizes)]
    return lambda: subprocess.run(command, check=True, capture_output=True)


def clock():
    if torch.get_num_threads() > 1:
        return time.perf_counter()
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def speeds(model, path):
    """Tokens a second. Each is from two runs that differ by so many tokens, at their best."""
    cases = [
        (PROMPT, generating(model, PROMPT, 1), lambda: None),
        (3 * PROMPT, llama_bench(path, PROMPT, 0, 4), llama_bench(path, PROMPT, 0, 1)),
        (TOKENS, generating(model, 2, TOKENS + 1), generating(model, 2, 1)),
        (2 * TOKENS, llama_bench(path, 0, TOKENS, 3), llama_bench(path, 0, TOKENS, 1)),
    ]
    generating(model, 8, 3)()
    best = {call: math.inf for _, *calls in cases for call in calls}
    for call in list(best) * ROUNDS:
        best[call] = min(best[call], time_once(call, clock))
    return [tokens / (best[longer] - best[shorter]) for tokens, longer, shorter in cases]


def write_gguf(model, path):
    """The weights without a vocabulary, and with heads in transformers' order: only for timing."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", nargs="+", type=int, choices=GGUF_TYPES, default=[32, 16, 8, 4])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, os.cpu_count()])
    options = parser.parse_args()
    print("| Threads | Bits | Prompt: prunus | llama.cpp | Decoding: prunus | llama.cpp |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        dense, converted = Path(folder, "dense.gguf"), Path(folder, "converted.gguf")
        write_gguf(load(options.model, 32), dense)
        for bits in options.bits:
            command = ["llama-quantize", "--pure", dense, converted, GGUF_TYPES[bits]]
            subprocess.run(command, check=True, capture_output=True)
            fast = prunus.compile(load(options.model, bits))
            for threads in options.threads:
                torch.set_num_threads(threads)
                cells = " | ".join(f"{speed:.0f}" for speed in speeds(fast, converted))
                print(f"| {threads} | {bits} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
