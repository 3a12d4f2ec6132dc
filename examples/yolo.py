"""Prune a YOLO, train it back, and export it to ONNX.

    python examples/yolo.py yolo11n.pt coco8.yaml path/to/images

Needs the ultralytics and onnx extras. The images calibrate the cut and need no labels. All steps
use the image size that the model was trained at.
"""

import argparse
from pathlib import Path

from ultralytics import YOLO

import prunus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a .pt file")
parser.add_argument("data", help="the data set's yaml, as Ultralytics takes it")
parser.add_argument("images", help="a folder of images like those that the model will see")
parser.add_argument("--ratio", type=float, default=0.3, help="the share of channels to remove")
parser.add_argument("--epochs", type=int, default=50)
arguments = parser.parse_args()

model = YOLO(arguments.model)
print(prunus.prune(model, ratio=arguments.ratio, data=arguments.images))
runs = Path("runs").resolve()  # Ultralytics' default may be a folder far from here
model.train(data=arguments.data, epochs=arguments.epochs, project=runs, plots=False)
file = model.export(format="onnx", simplify=False)
parameters = sum(weight.numel() for weight in model.parameters())
print(f"{file} has {parameters:,} parameters in {Path(file).stat().st_size / 1e6:.1f} MB.")
