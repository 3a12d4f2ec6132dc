"""Run by test_ultralytics.py in a scratch folder. It writes the sizes along the way as JSON."""

import json
import runpy
import sys
from pathlib import Path

import onnx
import torch
from PIL import Image
from ultralytics import YOLO

import prunus
from prunus import keep_pruned

IMAGE = torch.rand(1, 3, 64, 64)
RUN = {"imgsz": 64, "batch": 2, "workers": 0, "plots": False, "device": "cpu"}
RUN |= {"project": str(Path.cwd())}
TRAIN = RUN | {"epochs": 1, "nbs": 2, "amp": False}
SMALL = """
nc: 80
backbone: [[-1, 1, Conv, [16, 3, 4]], [-1, 1, Conv, [32, 3, 2]], [-1, 1, C2f, [32, True]]]
head: [[[2], 1, Detect, [nc]]]
"""


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def data(classes):
    for folder in "images", "labels":
        Path(folder).mkdir(exist_ok=True)
    for index in range(4):
        Image.effect_noise((64, 64), 50).convert("RGB").save(f"images/{index}.jpg")
        Path(f"labels/{index}.txt").write_text("0 .5 .5 .4 .4\n")
    Path("data.yaml").write_text(f"path: {Path.cwd()}\ntrain: images\nval: images\nnc: {classes}")
    return "data.yaml"


Path("small.yaml").write_text(SMALL)
YOLO("small.yaml", task="detect").save("dense.pt")
yolo, seen = YOLO("dense.pt"), {}
seen["dense"] = size(yolo)
data(80)
prunus.prune(yolo, IMAGE, ratio=0.5, data="images")
seen["pruned"] = size(yolo)
yolo.val(data=data(80), **RUN)
weight = yolo.model.model[0].conv.weight.detach().clone()
yolo.train(data=data(80), lr0=1e-9, optimizer="SGD", **TRAIN)
seen["trained"] = size(yolo)
seen["weights_kept"] = torch.allclose(yolo.model.model[0].conv.weight, weight, atol=1e-3)
graph = onnx.load(yolo.export(format="onnx", imgsz=64, simplify=False)).graph
seen["exported"] = sum(torch.Size(tensor.dims).numel() for tensor in graph.initializer)

again = YOLO(yolo.trainer.best)
try:
    again.train(data=data(80), **TRAIN)
except KeyError as error:
    seen["unprepared"] = str(error)
keep_pruned(again)
again.train(data=data(3), **TRAIN)
seen["other_classes"] = [again.model.model[-1].nc, len(again.model.model[0].conv.weight)]

gradual, pruners = YOLO("small.yaml", task="detect"), []


def start(trainer):
    options = {"optimizer": trainer.optimizer, "ratio": 0.5, "start": 2}
    pruners.append(prunus.GradualPruner(trainer.model, IMAGE, **options))


gradual.add_callback("on_train_start", start)
gradual.add_callback("on_train_batch_end", lambda _: pruners[0].step())
gradual.train(data=data(80), **TRAIN | {"epochs": 2})
seen["gradual"] = [size(gradual.trainer.model), size(gradual)]
gradual.export(format="onnx", imgsz=64, simplify=False)

example = Path(__file__).parents[2] / "examples" / "yolo.py"
first = YOLO("dense.pt")
first.train(data=data(80), **TRAIN)
sys.argv = [str(example), str(first.trainer.best), data(80), "images", "--epochs", "1"]
done = runpy.run_path(str(example))
seen["example"] = [size(done["model"]), Path(done["file"]).stat().st_size]
Path("seen.json").write_text(json.dumps(seen))
