"""JPEG and PNG files as planes of pixels. Nothing here imports torch."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from qemu_tidl.errors import TidlError
from qemu_tidl.graph.ops import shape_text

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp")
_FORMATS = ("JPEG", "PNG", "BMP")


@dataclass(frozen=True)
class Preprocessing:
    """From a picture to `(pixel - mean) * scale`, in the size of a model's input."""

    mean: Sequence[float] = (0.0,)
    scale: Sequence[float] = (1.0,)
    """One value for all planes, or one per plane."""
    order: Literal["RGB", "BGR"] = "RGB"
    square: int | None = None
    """Resize to a square of this side, and take the input from its middle."""
    middle: float = 1.0
    """The share of the picture's height and width to keep, before resizing."""
    real: bool = False
    """Whether the result is the model's real input. If not, it is the device's integers."""

    def __post_init__(self) -> None:
        if not all(abs(value) < 1e15 for value in (*self.mean, *self.scale)) or not all(self.scale):
            raise TidlError(f"The mean {self.mean} and the scale {self.scale} must be finite, and no scale zero.")

    def __str__(self) -> str:
        steps: list[str] = [self.order]
        steps += [f"the middle {self.middle:.1%}"] if self.middle < 1 else []
        steps += [f"resized to {self.square}x{self.square} and cropped" if self.square else "resized"]
        steps += [f"minus {_numbers(self.mean)}"] if any(self.mean) else []
        steps += [f"times {_numbers(self.scale)}"] if set(self.scale) != {1} else []
        return ", ".join([*steps, *(["quantized"] if self.real else [])])

    def pixels(self, path: Path, shape: Sequence[int]) -> np.ndarray:
        if len(shape) != 3 or shape[0] not in (1, 3):
            raise TidlError(f"a picture has 1 or 3 planes, and the input is {shape_text(shape)}. Use a .npy file")
        channels, height, width = shape
        picture = _open(path, "L" if channels == 1 else "RGB")
        if self.middle < 1:
            picture = _middle(picture, *(max(1, round(side * self.middle)) for side in picture.size))
        # An input larger than the square cannot be cut from it.
        size = (self.square, self.square) if self.square and self.square >= max(height, width) else (width, height)
        shrinks = size[0] <= picture.width and size[1] <= picture.height
        picture = picture.resize(size, Image.Resampling.BOX if shrinks else Image.Resampling.BILINEAR)
        planes = np.atleast_3d(np.asarray(_middle(picture, width, height))).transpose(2, 0, 1)
        return planes[::-1] if self.order == "BGR" else planes

    def values(self, pixels: np.ndarray) -> np.ndarray:
        planes = len(pixels)
        for name, values in (("mean", self.mean), ("scale", self.scale)):
            if len(values) not in (1, planes):
                raise TidlError(f"the {name} has {len(values)} values for {planes} planes. Give one, or one per plane")
        mean, scale = (np.reshape(values, (-1,) + (1,) * (pixels.ndim - 1)) for values in (self.mean, self.scale))
        return ((pixels - mean) * scale).astype(np.float32, order="C")


TI_TYPES = {
    0: Preprocessing(order="BGR", square=256),
    1: Preprocessing((104, 117, 123), order="BGR", square=256),
    2: Preprocessing((128,), middle=0.875),
    3: Preprocessing(square=32),
    4: Preprocessing(order="BGR"),
    5: Preprocessing((128,)),
    6: Preprocessing((123.68, 116.28, 103.53), (1 / 58.395, 1 / 57.12, 1 / 57.375), real=True),
}
"""TI's `preProcType`."""


def normalization(mean: Sequence[float] | None, scale: Sequence[float] | None) -> Preprocessing:
    """A model's real input: `(pixel - mean) * scale`, or `pixel / 255` if neither is given."""
    means, scales = (() if values is None else tuple(np.ravel(values).tolist()) for values in (mean, scale))
    return Preprocessing(means or (0.0,), scales or (1.0 if means else 1 / 255,), real=True)


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _open(path: Path, mode: str) -> Image.Image:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path, formats=_FORMATS) as stored:
                picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        return picture.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise TidlError(f"cannot read it as a picture ({error}). Save it again as JPEG or PNG") from None


def _middle(picture: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture.crop((left, top, left + width, top + height))


def _numbers(values: Sequence[float]) -> str:
    return " ".join(f"{value:g}" for value in (values if len(set(values)) > 1 else values[:1]))
