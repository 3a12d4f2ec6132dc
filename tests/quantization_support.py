"""Small models of the kinds that quantisation must serve, and ways to compare them."""

import torch
from torch import nn

import prunus
from prunus.base.quantized import quantized_parts

TINY = dict(vocab_size=100, hidden_size=64, intermediate_size=112, num_hidden_layers=2)
HEADS = dict(num_attention_heads=4, num_key_value_heads=2)


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**TINY, **HEADS, **options)).eval()


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = dict(vocab_size=100, n_embd=64, n_layer=1, n_head=4, n_positions=64)
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(**TINY | {"num_hidden_layers": 1}, **HEADS, num_local_experts=2)
    return MixtralForCausalLM(config).eval()


def encoder():
    return nn.TransformerEncoderLayer(64, 4, 96, batch_first=True, norm_first=True).eval()


def mlp(*widths):
    widths = widths or (64, 96, 64, 16)
    layers = [nn.Linear(*widths[:2])]
    for at in range(1, len(widths) - 1):
        layers += [nn.ReLU(), nn.Linear(*widths[at : at + 2])]
    return nn.Sequential(*layers).eval()


def convnet():
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 32, 3, padding="same", groups=32),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, groups=2),
        nn.ReLU(),
        nn.ConvTranspose2d(64, 32, 2, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 4),
    ).eval()


def tokens():
    return torch.randint(100, (4, 24))


def vectors():
    """With correlated features, as real activations have."""
    mixing = torch.randn(12, 64, generator=torch.Generator().manual_seed(0))
    return torch.randn(32, 12) @ mixing / 4 + 0.05 * torch.randn(32, 64)


def sequences():
    return torch.randn(4, 9, 64)


def images():
    return torch.randn(4, 3, 12, 12)


def batches(make, count=4):
    return [make() for _ in range(count)]


@torch.no_grad()
def output(model, x):
    result = model(x)
    return result if isinstance(result, torch.Tensor) else result[0]


def error(model, dense, x):
    got, want = output(model, x).float(), output(dense, x).float()
    return float((got - want).norm() / want.norm())


def schemes(model):
    found = {name: quantized_parts(weight) for name, weight in model.named_parameters()}
    return {name: parts.scheme for name, parts in found.items() if parts}


def reasons(report):
    return {w["name"]: w["reason"] for w in report.to_dict()["quantized"] if w["reason"]}


class Residuals(nn.Module):
    """Three loud channels also pass the layers by, so they cannot move into a layer before."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 96), nn.Linear(96, 64)
        self.matrix = nn.Parameter(torch.randn(64, 32) / 8)
        self.first.weight.data[:, :3] /= 60
        self.matrix.data[:3] /= 60

    def forward(self, x):
        return (x + self.second(nn.functional.gelu(self.first(x)))) @ self.matrix


def loud(*shape):
    x = torch.randn(*shape or (32,), 64)
    x[..., :3] *= 60
    return x


def balanced():
    model = Residuals().eval()
    prunus.quantize(model, loud(), data=batches(loud))
    assert schemes(model)["first.weight"].is_balanced and schemes(model)["matrix"].is_balanced
    return model
