"""What the verbs cost on a GPU, and how fast a compiled language model decodes there.

    python benchmarks/gpu.py verbs --shape 8B
    python benchmarks/gpu.py decode --shape 1B

The models are Llamas in bfloat16 with random weights, so nothing here measures quality.
"""

import argparse
import copy
import gc

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import prunus
from prunus.base.timing import clock_on, compare, time_once

SHAPES = {
    "1B": {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192},
    "8B": {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
}
COMMON = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
WINDOWS, LENGTH, TOKENS = 32, 512, 64

VERBS = {
    "analyze": lambda m, x, data: prunus.analyze(m, x),
    "prune": lambda m, x, data: prunus.prune(m, x, ratio=0.25, uniform=True),
    "prune-quick": lambda m, x, data: prunus.prune(
        m, x, ratio=0.25, uniform=True, data=data, effort="quick"
    ),
    "prune-normal": lambda m, x, data: prunus.prune(m, x, ratio=0.25, uniform=True, data=data),
    "layers": lambda m, x, data: prunus.drop_blocks(m, x, ratio=0.25, data=data, whole_layers=True),
    "2:4": lambda m, x, data: prunus.sparsify(m, x, pattern="2:4", data=data),
    "4-bits": lambda m, x, data: prunus.quantize(m, x, bits=4, data=data),
}


def llama(options):
    sizes = SHAPES[options.shape] | COMMON
    sizes["num_hidden_layers"] = options.layers or sizes["num_hidden_layers"]
    torch.manual_seed(0)
    with torch.device(options.device):
        return AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16).eval()


def verb_costs(name, options):
    model = llama(options)
    data = list(torch.randint(COMMON["vocab_size"], (WINDOWS, 1, LENGTH)))
    weights = sum(each.nbytes for each in model.parameters())
    torch.cuda.reset_peak_memory_stats()
    seconds = time_once(lambda: VERBS[name](model, data[0][:, :16], data), clock_on([model.device]))
    return seconds, torch.cuda.max_memory_allocated() / weights


def verbs(options):
    print("| Verb | Seconds | Peak, as a multiple of the weights |\n|---|---|---|")
    for name in options.verbs:
        gc.collect()
        seconds, peak = verb_costs(name, options)
        print(f"| {name} | {seconds:.0f} | {peak:.2f} |", flush=True)


def decoding_calls(options):
    model = llama(options)
    ids = torch.arange(100, 132, device=model.device)[None]

    def generating(runner, **settings):
        return lambda: runner.generate(
            ids, min_new_tokens=TOKENS, max_new_tokens=TOKENS, pad_token_id=0, **settings
        )

    calls = {"eager": generating(model)}
    for name in options.contenders:
        own = copy.deepcopy(model)
        if name == "static":  # transformers then uses torch.compile and CUDA graphs
            calls[name] = generating(own, cache_implementation="static")
            continue
        if name != "16":
            prunus.quantize(own, ids, bits=int(name))
        calls[name] = generating(prunus.compile(own))
    return calls


def decode(options):
    print("| Contender | Tokens a second | Share of eager's time |\n|---|---|---|")
    for name, timing in compare(decoding_calls(options), rounds=5).items():
        print(f"| {name} | {TOKENS / timing.median:.0f} | {timing.ratio:.2f} |")


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("job", choices=["verbs", "decode"])
    parser.add_argument("--shape", choices=SHAPES, default="1B")
    parser.add_argument("--layers", type=int, help="fewer layers than the shape has")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--verbs", nargs="+", choices=VERBS, default=list(VERBS))
    contenders = ["static", "16", "8", "4"]
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    options = parse()
    {"verbs": verbs, "decode": decode}[options.job](options)
