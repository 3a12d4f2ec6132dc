"""Models and verbs for the tests on the simulated device and on a real GPU."""

import transformers
from calibration_support import mlp
from torch import nn

import prunus


class Residual(nn.Module):
    def __init__(self, depth=4, width=16, inner=32):
        super().__init__()
        self.layers = nn.ModuleList(mlp(width, inner, width, seed=i) for i in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


def llama(**settings):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes, **settings)
    return transformers.LlamaForCausalLM(config).eval()


def on_host(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


VERBS = {
    "ratio": lambda m, x, data: prunus.prune(m, x, ratio=0.5, data=data),
    "budget": lambda m, x, data: prunus.prune(m, x, keep_macs=0.6, data=data),
    "high effort": lambda m, x, data: prunus.prune(m, x, ratio=0.5, data=data, effort="high"),
    "in blocks": lambda m, x, data: prunus.prune(m, x, ratio=0.5, data=data, max_memory=1 << 14),
    "activation": lambda m, x, data: prunus.prune(
        m, x, ratio=0.5, data=data, importance="activation"
    ),
    "taylor": lambda m, x, data: prunus.prune(m, x, ratio=0.5, data=data, importance="taylor"),
    "depth": lambda m, x, data: prunus.drop_blocks(m, x, ratio=0.25, data=data, refit=True),
    "sparsegpt": lambda m, x, data: prunus.sparsify(m, sparsity=0.3, data=data),
    "global wanda": lambda m, x, data: prunus.sparsify(
        m, sparsity=0.3, data=data, importance="wanda", global_ranking=True
    ),
    "shrink": lambda m, x, data: prunus.shrink(
        m, x, masks=prunus.sparsify(m, x, sparsity=0.5, pattern="channel")
    ),
    "quantize": lambda m, x, data: prunus.quantize(m, x, data=data),
}


PEAKS = {
    "prune": lambda m, x: prunus.prune(m, x, ratio=0.1),
    "prune with data": lambda m, x: prunus.prune(m, x, ratio=0.1, data=[x, x + 1]),
    "budget": lambda m, x: prunus.prune(m, x, keep_macs=0.9, data=[x, x + 1], effort="quick"),
    "sparsify": lambda m, x: prunus.sparsify(m, sparsity=0.5),
    "sparsify globally": lambda m, x: prunus.sparsify(m, sparsity=0.5, global_ranking=True),
    "wanda": lambda m, x: prunus.sparsify(m, x, sparsity=0.5, data=[x], importance="wanda"),
}
