"""Make a timm classifier twice as fast, recover it by distillation and export it to ONNX.

    python examples/classifier.py resnet50.a1_in1k PHOTOS small.onnx

PHOTOS is a folder of JPEG images, with no labels. Needs the vision, distill and onnx extras.

So deep a cut costs a ResNet most of its accuracy, and a few hundred photos win back only a part
(see docs/training.md). The script prints how far yours got. Without the data for a long
distillation, cut less (--keep-macs 0.75) and take the rest from prunus.compile.
"""

import argparse
import copy
from pathlib import Path

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader

import prunus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a name that timm.create_model takes")
parser.add_argument("photos", type=Path)
parser.add_argument("out", help="the ONNX file to write")
parser.add_argument("--keep-macs", type=float, help="a budget that needs no timing, instead")
parser.add_argument("--steps", type=int, default=2000, help="of distillation")
arguments = parser.parse_args()

torch.manual_seed(0)
dense = timm.create_model(arguments.model, pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(dense))
files = sorted(arguments.photos.glob("*.jpg"))
images = torch.stack([transform(Image.open(file).convert("RGB")) for file in files])
held_out, training = images.tensor_split([len(images) // 4])
example = training[:1]  # the speed-up is measured on this, so give it the size that you serve


@torch.no_grad()
def classes(model):
    return torch.cat([model(batch).argmax(1) for batch in held_out.split(8)])


wanted, model = classes(dense), copy.deepcopy(dense)
budget = {"keep_macs": arguments.keep_macs} if arguments.keep_macs else {"speedup": 2}
report = prunus.prune(model, example, **budget, data=training[:128].split(8))
print(report)
print(f"Pruned: the dense model's class for {(classes(model) == wanted).float().mean():.0%}")

loader = DataLoader(training, batch_size=8, shuffle=True)
recovery = prunus.distill(model, example, teacher=dense, data=loader, steps=arguments.steps)
print(recovery)
print(f"Distilled: the dense model's class for {(classes(model) == wanted).float().mean():.0%}")

print(prunus.export(model, arguments.out, example))
