"""Train a YOLOv8n to find garments, take it through examples/yolo.py, and score both in ONNX.

    python benchmarks/trip_yolo.py FOLDER [--data FASHION_MNIST]

Each picture has up to four Fashion-MNIST items. A second run in the folder reuses the dense model.
"""

import argparse
import os
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image
from training_resnet import DEBIAN, read
from ultralytics import YOLO

SIDE, PICTURES = 64, {"train": 1500, "t10k": 300}
EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "yolo.py"


def write_pictures(source, split):
    random = np.random.default_rng(0)
    images, labels = read(source, split)
    pixels = ((images - images.min()) / (images.max() - images.min()) * 255).byte().numpy()
    for kind in "images", "labels":
        Path(kind, split).mkdir(parents=True)
    for number in range(PICTURES[split]):
        picture, lines = Image.new("L", (SIDE, SIDE)), []
        for cell in random.permutation(4)[: random.integers(2, 5)]:
            index, side = random.integers(len(labels)), int(random.integers(22, 33))
            item = Image.fromarray(pixels[index, 0]).resize((side, side))
            corner = np.array(divmod(cell, 2)) * 32 + random.integers(33 - side, size=2)
            picture.paste(item, corner.tolist())
            low, high = (np.reshape(item.getbbox(), (2, 2)) + corner) / SIDE
            lines.append(" ".join(map(str, [int(labels[index]), *(low + high) / 2, *high - low])))
        picture.convert("RGB").save(f"images/{split}/{number}.png")
        Path(f"labels/{split}/{number}.txt").write_text("\n".join(lines))


def milliseconds(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    picture, times = np.zeros((1, 3, SIDE, SIDE), np.float32), []
    for _ in range(300):
        start = time.process_time()
        session.run(None, {"images": picture})
        times.append(time.process_time() - start)
    return 1000 * np.median(times)


def describe(model, file):
    parameters = sum(weight.numel() for weight in model.parameters())
    options = {"imgsz": SIDE, "project": Path.cwd(), "plots": False}
    boxes = YOLO(file, task="detect").val(data="data.yaml", **options).box
    return (
        f"{parameters:,} parameters, {Path(file).stat().st_size / 1e6:.1f} MB, "
        f"{milliseconds(file):.2f} ms, mAP50 {boxes.map50:.3f}, mAP50-95 {boxes.map:.3f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path, default=DEBIAN)
    arguments = parser.parse_args()
    source = arguments.data.resolve()
    onnxruntime.disable_telemetry_events()
    arguments.folder.mkdir(exist_ok=True)
    os.chdir(arguments.folder)
    if not Path("data.yaml").exists():
        for split in PICTURES:
            write_pictures(source, split)
        splits = "train: images/train\nval: images/t10k"
        Path("data.yaml").write_text(f"path: {Path.cwd()}\n{splits}\nnc: 10")
    best = Path("dense/weights/best.pt")
    if not best.exists():
        options = {"epochs": 12, "imgsz": SIDE, "nbs": 16, "val": False, "plots": False}
        YOLO("yolov8n.yaml").train(data="data.yaml", project=Path.cwd(), name="dense", **options)
    dense = YOLO(best)
    before = describe(dense, dense.export(format="onnx", simplify=False))
    sys.argv = [str(EXAMPLE), str(best), "data.yaml", "images/train", "--epochs", "3"]
    done = runpy.run_path(str(EXAMPLE))
    after = describe(done["model"], done["file"])
    print(f"Dense: {before}\nPruned and trained: {after}")


if __name__ == "__main__":
    main()
