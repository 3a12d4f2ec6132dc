"""Turn the masks of torch.nn.utils.prune into a smaller ConvNeXt with the same outputs.

    python examples/masked_convnext.py convnext_tiny small-convnext --pretrained

Needs the vision extra. Masks from NNI go in as prunus.shrink(model, example, masks=masks).
"""

import argparse

import timm
import torch
from torch.nn.utils import prune

import prunus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a name that timm.create_model takes")
parser.add_argument("out", help="a new folder")
parser.add_argument("--pretrained", action="store_true")
arguments = parser.parse_args()

model = timm.create_model(arguments.model, pretrained=arguments.pretrained).eval()
for name, module in model.named_modules():
    if name.endswith("mlp.fc1"):
        # The biases are left, so each masked neuron is a constant, which shrink moves onward.
        prune.ln_structured(module, "weight", amount=0.5, n=2, dim=0)

example, other = torch.randn(2, 1, *model.pretrained_cfg["input_size"])
masked = model(other)
report = prunus.shrink(model, example)
prunus.save(model, arguments.out)
print(report)

difference = (prunus.load(arguments.out)(other) - masked).abs().max() / masked.abs().max()
print(f"On another input, the outputs differ by {difference:.0e} of the largest.")
