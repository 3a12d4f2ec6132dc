"""Decode images and audio clips."""

from __future__ import annotations

import io
import unicodedata
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.base.inputs import Inputs

MAX_SECONDS = 30
WHITES = (1, 2**8 - 1, 2**12 - 1, 2**16 - 1)
LEAST_CONTRAST = 1 / 16
LIGHT = 200
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def read_image(source: Any) -> Any:
    """A path, bytes or an image of Pillow, as upright RGB of 8 bits with no transparency."""
    pillow = require("PIL.Image")
    try:
        is_open = isinstance(source, pillow.Image)
        with nullcontext(source) if is_open else pillow.open(_file(source)) as file:
            image = require("PIL.ImageOps").exif_transpose(file)
            if image.mode.startswith(("I", "F")):  # converting would clip these
                image = pillow.fromarray(_eight_bits(np.asarray(image)))
            if image.has_transparency_data:
                image = _on_background(image.convert("RGBA"))
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise _unreadable(source, "an image", error) from error


def _eight_bits(pixels: Any) -> Any:
    """Files do not say which value is white. Take the usual one, unless that loses the picture."""
    finite = pixels[np.isfinite(pixels)].astype(np.float64)
    if not finite.size:
        raise ValueError("none of its values is a number")
    low, high = finite.min(), finite.max()
    black, white = 0, next((white for white in WHITES if high <= white), high)
    if low < high and (low < 0 or high - low < white * LEAST_CONTRAST):
        black, white = low, high
    shares = (np.nan_to_num(pixels.astype(np.float64), nan=black) - black) / (white - black)
    return (shares.clip(0, 1) * 255).round().astype(np.uint8)


def _on_background(image: Any) -> Any:
    """On white, as viewers show it, unless what is drawn is itself nearly white."""
    grey, opacity = (np.asarray(band, np.float64) for band in image.convert("LA").split())
    is_light = (grey * opacity).sum() > LIGHT * opacity.sum()
    background = require("PIL.Image").new("RGBA", image.size, "black" if is_light else "white")
    background.alpha_composite(image)
    return background


def read_audio(source: Path | bytes, rate: int) -> Any:
    """The start of a clip, in mono at ``rate`` samples a second."""
    soundfile = require("soundfile")
    try:
        with soundfile.SoundFile(_file(source)) as file:
            clip = file.read(MAX_SECONDS * file.samplerate, dtype="float32", always_2d=True)
            if not len(clip):
                raise ValueError("it is empty")
            return require("soxr").resample(clip.mean(1), file.samplerate, rate)
    except (OSError, ValueError, soundfile.SoundFileError) as error:
        raise _unreadable(source, "audio", error) from error


def standard_images(images: list[Any], channels: int, height: int, width: int) -> Inputs:
    """For a model that has no transform of its own: crop to size, then normalise as ImageNet."""
    fitted = [require("PIL.ImageOps").fit(image, (width, height)) for image in images]
    if channels == 1:
        grey = np.stack([np.asarray(image.convert("L")) for image in fitted])
        return Inputs(torch.from_numpy(grey).unsqueeze(1) / 255)
    batch = torch.from_numpy(np.stack(fitted)) / 255
    batch = (batch - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
    return Inputs(batch.permute(0, 3, 1, 2).contiguous())


def _file(source: Path | bytes) -> Path | io.BytesIO:
    if not isinstance(source, Path):
        return io.BytesIO(source)
    # macOS stores an accent as a character of its own, so a table and a folder may disagree.
    others = (Path(unicodedata.normalize(form, str(source))) for form in ("NFC", "NFD"))
    for path in source, *others:
        if path.is_file():
            return path
    raise PrunusError(f"The data lists {source}, which does not exist. Correct or remove it.")


def _unreadable(source: Path | bytes, what: str, error: Exception) -> PrunusError:
    name = source if isinstance(source, Path) else "a row of the data"
    return PrunusError(f"Cannot read {name} as {what} ({error}). Replace or remove it.")
