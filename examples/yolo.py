"""Prune a YOLO, train it back, and export it to ONNX.

    python examples/yolo.py yolo11n.pt coco8.yaml path/to/images

Needs the ultralytics and onnx extras. The images calibrate the cut and need no labels.
"""

import argparse

from ultralytics import YOLO

import prunus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a .pt file")
parser.add_argument("data", help="the data set's yaml, as Ultralytics takes it")
parser.add_argument("images", help="a folder of images like those that the model will see")
parser.add_argument("--ratio", type=float, default=0.3, help="the share of channels to remove")
parser.add_argument("--epochs", type=int, default=50)
parser.add_argument("--size", type=int, default=640, help="the side of a training image")
arguments = parser.parse_args()

model = YOLO(arguments.model)
model.model.args["imgsz"] = arguments.size
print(prunus.prune(model, ratio=arguments.ratio, data=arguments.images))
model.train(data=arguments.data, epochs=arguments.epochs, imgsz=arguments.size, plots=False)
file = model.export(format="onnx", imgsz=arguments.size, simplify=False)
print(f"{file} has {sum(weight.numel() for weight in model.parameters()):,} parameters.")
