"""Small models and checks for the compiler's tests."""

import warnings
from contextlib import contextmanager

import torch
from torch import nn

from prunus.base.nested import tensors_in


def randomised(model):
    """The model in eval mode, without the ones and zeros that would hide a wrong fold."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm | nn.GroupNorm | nn.LayerNorm):
            for tensor in module.state_dict().values():
                if tensor.is_floating_point():
                    tensor.uniform_(0.5, 1.5)
    return model.eval()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(8)
        self.mix = nn.Conv2d(8, 8, 1)
        self.drop = nn.Dropout(0.5)
        self.hidden = nn.Linear(8, 16)
        self.head = nn.Linear(16, 5)
        self.gain = 1.0
        randomised(self)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu()
        x = (x + self.mix(x)).mean((2, 3))
        return self.head(self.drop(nn.functional.gelu(self.hidden(x)))).tanh() * self.gain


class Function(nn.Module):
    """A model whose forward is ``function(self, ...)`` and whose parts are the keywords."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        randomised(self)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def llama(layers=2, hidden=32):
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    sizes = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_hidden_layers": layers}
    config = LlamaConfig(vocab_size=40, initializer_range=0.2, pad_token_id=0, **sizes, **heads)
    model = LlamaForCausalLM(config).eval()
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data.uniform_(0.5, 1.5)
    return model


def images(batch=2, size=6):
    return torch.randn(batch, 3, size, size)


def assert_close(got, want, tolerance=1e-4):
    assert type(got) is type(want)
    for ours, theirs in zip(tensors_in(got), tensors_in(want), strict=True):
        scale = theirs.abs().max().item() if theirs.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale)


@contextmanager
def strictly():
    """Falling back to the eager model is an error."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="prunus")
        yield


def assert_follows(fast, model, *args, **kwargs):
    """The compiled call equals the eager one, and did not fall back to it."""
    with strictly():
        got = fast(*args, **kwargs)
    assert_close(got, model(*args, **kwargs))
    return got


def operators(fast):
    """The names of the operators that the latest graph runs."""
    return [str(step.target) for step in fast._engine._programs[0].blueprint.listing.steps]


def derived_weights(fast):
    return list(fast._engine._follower.store.values.values())


def add_lora(model, name, targets, rank=2, **settings):
    from peft import LoraConfig, inject_adapter_in_model

    settings = {"lora_alpha": 3, "init_lora_weights": False} | settings
    with warnings.catch_warnings(action="ignore"):
        inject_adapter_in_model(LoraConfig(r=rank, target_modules=targets, **settings), model, name)
    return model.eval()


def lora_layers(model):
    return [module for module in model.modules() if hasattr(module, "lora_A")]
