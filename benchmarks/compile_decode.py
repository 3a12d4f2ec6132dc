"""Prompt and decoding speed of a compiled language model, beside llama.cpp.

    pip install -e ".[benchmarks]" gguf
    python benchmarks/compile_decode.py --bits 32 16 8 4 --threads 1 2

llama.cpp's llama-bench and llama-quantize must be on the PATH, and the model must be a Llama.
prunus is timed through generate(), with its sampling loop; llama-bench times only the model.
On one thread, times are processor time. Weights are rounded without data, which leaves the speed
as it is.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import prunus

PROMPT, TOKENS, ROUNDS = 128, 48, 3
GGUF_TYPES = {32: "F32", 16: "BF16", 8: "Q8_0", 4: "Q4_0"}


def load(name, bits):
    dtype = torch.bfloat16 if bits == 16 else torch.float32
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    if bits <= 8:
        activations = "dynamic" if bits == 8 else "float"
        prunus.quantize(model, torch.arange(8)[None], bits=bits, activations=activations)
    return model


def best_time(call, threads):
    clock = time.process_time if threads == 1 else time.perf_counter
    times = []
    for _ in range(ROUNDS):
        start = clock()
        call()
        times.append(clock() - start)
    return min(times)


def speeds(model, threads):
    """Tokens a second, for the prompt and for decoding."""

    def generate(length, count):
        ids = torch.arange(100, 100 + length)[None]
        return lambda: model.generate(ids, min_new_tokens=count, max_new_tokens=count)

    generate(8, 3)()
    prompt = best_time(generate(PROMPT, 1), threads)
    decoding = best_time(generate(2, TOKENS + 1), threads) - best_time(generate(2, 1), threads)
    return PROMPT / prompt, TOKENS / decoding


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


def llama_cpp_speeds(path, threads):
    def run(prompt, tokens, repeats):
        sizes = ["-p", prompt, "-n", tokens, "-r", repeats, "-t", threads]
        command = ["llama-bench", "-m", path, "-o", "json", *map(str, sizes)]
        start = sum(os.times()[2:4])
        output = subprocess.run(command, check=True, capture_output=True).stdout
        return sum(os.times()[2:4]) - start, max(json.loads(output)[0]["samples_ts"])

    def speed(prompt, tokens):
        seconds, own = run(prompt, tokens, ROUNDS + 1)
        if threads > 1:
            return own
        loading_and_one_round, _ = run(prompt, tokens, 1)
        return ROUNDS * (prompt + tokens) / (seconds - loading_and_one_round)

    return speed(PROMPT, 0), speed(0, TOKENS)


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
                pairs = zip(
                    speeds(fast, threads), llama_cpp_speeds(converted, threads), strict=True
                )
                cells = " | ".join(f"{speed:.0f}" for pair in pairs for speed in pair)
                print(f"| {threads} | {bits} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
