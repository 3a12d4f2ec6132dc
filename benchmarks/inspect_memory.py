"""Peak memory of ``prunus inspect`` on full-size models, each from its config alone.

python benchmarks/inspect_memory.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIGS = {
    "Llama-3-8B": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    },
    "SDXL UNet": {
        "_class_name": "UNet2DConditionModel",
        "sample_size": 128,
        "block_out_channels": [320, 640, 1280],
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        "transformer_layers_per_block": [1, 2, 10],
        "attention_head_dim": [5, 10, 20],
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
    "CogVideoX-5b": {
        "_class_name": "CogVideoXTransformer3DModel",
        "num_attention_heads": 48,
        "num_layers": 42,
        "use_rotary_positional_embeddings": True,
    },
}


def measure(config):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as printed:
        Path(folder, "config.json").write_text(json.dumps(config))
        start = time.perf_counter()
        command = [sys.executable, "-m", "prunus.cli", "inspect", folder, "--json"]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=printed).pid, 0)
        if status:
            sys.exit("prunus inspect failed")
        printed.seek(0)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return json.load(printed), peak, time.perf_counter() - start


if __name__ == "__main__":
    print("| Model | Parameters | Groups | Peak memory | Time |\n|---|---|---|---|---|")
    for name, config in CONFIGS.items():
        found, peak, seconds = measure(config)
        sizes = f"{found['params'] / 1e9:.2f} G | {len(found['groups'])}"
        print(f"| {name} | {sizes} | {peak / 1e9:.2f} GB | {seconds:.0f} s |", flush=True)
