"""What it costs that a compiled model's weights stay live.

    python benchmarks/compile_swaps.py --models resnet18 unet

Times are processor time on one thread.
The check for changes is timed right after a call, when the caches are as cold as in real use.
A reload or a switch is what the next call takes beyond an ordinary one, in eager forward passes.
"""

import argparse
import json
import statistics
import time

import psutil
import torch
from compile_models import MODELS, build
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

import prunus
from prunus.base.timing import compare


def add_loras(model):
    """Two LoRAs on every linear layer and every convolution without groups."""
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d) and getattr(module, "groups", 1) == 1
    ]
    for name, rank in ("a", 8), ("b", 16):
        config = LoraConfig(r=rank, lora_alpha=1, target_modules=layers, init_lora_weights=False)
        inject_adapter_in_model(config, model, name)
    return [module for module in model.eval().modules() if hasattr(module, "lora_A")]


def check_share(fast, inputs, rounds=15):
    engine, shares = fast._engine, []
    for _ in range(rounds):
        start = time.process_time()
        fast(*inputs)
        middle = time.process_time()
        engine._follower.catch_up()
        shares.append((time.process_time() - middle) / (middle - start))
    return round(100 * statistics.median(shares), 2)


def extra_passes(change, fast, inputs, eager):
    """``change`` is not counted: the eager model pays for it too."""

    def call():
        fast(*inputs)

    samples = []
    for _ in range(7):
        change()
        first, second, plain = (_seconds(step) for step in (call, call, eager))
        samples.append((first - second) / plain)
    return round(statistics.median(samples), 2)


def _seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def measure(name, swaps):
    (model, inputs), (plain, _) = build(name, 1), build(name, 1)
    fast, reference = prunus.compile(model), prunus.compile(plain)
    fast(*inputs), reference(*inputs)
    state = {key: value.clone() for key, value in model.state_dict().items()}
    row = {"model": name, "check_%": check_share(fast, inputs)}
    row["reload"] = extra_passes(
        lambda: model.load_state_dict(state), fast, inputs, lambda: plain(*inputs)
    )
    layers = add_loras(model)

    def switch():
        other = "b" if layers[0].active_adapters == ["a"] else "a"
        for layer in layers:
            layer.set_adapter(other)

    row["switch"] = extra_passes(switch, fast, inputs, lambda: plain(*inputs))
    calls = {"plain": lambda: reference(*inputs), "lora": lambda: fast(*inputs)}
    row["lora_ratio"] = round(
        compare(calls, rounds=20, seconds=4, clock=time.process_time)["lora"].ratio, 3
    )
    derived = fast._engine._follower.store.values.values()
    row["weights_mb"] = round(sum(value.nbytes for value in state.values()) / 1e6)
    row["derived_mb"] = round(sum(4 * value.numel() for value in derived) / 1e6)
    memory = []
    for _ in range(swaps):
        switch()
        fast(*inputs)
        memory.append(round(psutil.Process().memory_info().rss / 1e6))
    row["resident_mb_by_tenth"] = memory[:: max(swaps // 10, 1)] + memory[-1:]
    return row | {"compilations": fast.compilations}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--swaps", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with torch.no_grad():
        for name in options.models:
            print(json.dumps(measure(name, options.swaps)), flush=True)


if __name__ == "__main__":
    main()
