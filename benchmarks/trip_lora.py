"""Train a LoRA on a dense diffusion model, and see how much of it works in the pruned one.

    python benchmarks/trip_lora.py PHOTOS FOLDER [--data FASHION_MNIST]

The LoRA teaches Fashion-MNIST to a DDPM of CIFAR-10. The cut sees only photos. A second run in the
folder reuses the LoRA.
"""

import argparse
import time
from pathlib import Path

import peft
import torch
from torch.nn import functional
from training_resnet import DEBIAN, read

import prunus

MODEL = "google/ddpm-cifar10-32"
STEPS, BATCH, HELD_OUT, PHOTOS = 50, 2, 32, 64
LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "conv1", "conv2"]


def garments(folder, split):
    images = read(folder, split)[0][:1000]
    images = (images - images.min()) / (images.max() - images.min()) * 2 - 1
    return functional.pad(images, [2] * 4, value=-1).expand(-1, 3, -1, -1)


def loss(unet, scheduler, images, timesteps):
    noise = torch.randn(images.shape)
    guess = unet(scheduler.add_noise(images, noise, timesteps), timesteps).sample
    return functional.mse_loss(guess, noise)


def train_lora(images, folder):
    pipe = prunus.load(MODEL)
    unet = peft.get_peft_model(pipe.unet, peft.LoraConfig(r=4, lora_alpha=4, target_modules=LAYERS))
    optimizer = torch.optim.Adam([x for x in unet.parameters() if x.requires_grad], 1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for batch in images.split(BATCH)[:STEPS]:
        loss(unet, pipe.scheduler, batch, torch.randint(500, (BATCH,))).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    unet.save_pretrained(folder)


@torch.no_grad()
def describe(name, pipe, lora, folder, images):
    def score(unet):
        torch.manual_seed(1)
        return loss(unet.eval(), pipe.scheduler, images, torch.linspace(10, 500, HELD_OUT).long())

    parameters = sum(weight.numel() for weight in pipe.unet.parameters())
    start = time.process_time()
    plain = score(pipe.unet)
    seconds = time.process_time() - start
    adapted = peft.get_peft_model(pipe.unet, peft.LoraConfig.from_pretrained(folder))
    assert not peft.set_peft_model_state_dict(adapted, lora).unexpected_keys
    print(
        f"{name}: {parameters:,} parameters, {1000 * seconds / HELD_OUT:.0f} ms an image, "
        f"loss {plain:.4f}, and with the LoRA {score(adapted):.4f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path, default=DEBIAN)
    parser.add_argument("--ratio", type=float, default=0.25)
    arguments = parser.parse_args()
    folder, held_out = str(arguments.folder), garments(arguments.data, "t10k")[:HELD_OUT]
    torch.manual_seed(0)
    if not arguments.folder.exists():
        train_lora(garments(arguments.data, "train"), folder)
    describe("Dense", prunus.load(MODEL), peft.load_peft_weights(folder), folder, held_out)
    pipe, photos = prunus.load(MODEL), sorted(arguments.photos.glob("*.jpg"))[:PHOTOS]
    print(prunus.prune(pipe, ratio=arguments.ratio, data=photos))
    describe("Pruned", pipe, prunus.convert_lora(pipe, folder), folder, held_out)


if __name__ == "__main__":
    main()
