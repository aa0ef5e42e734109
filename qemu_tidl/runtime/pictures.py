"""From a picture's pixels to a model's input. Nothing here imports torch."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import Image, ImageOps

from qemu_tidl.errors import TidlError
from qemu_tidl.files import PathLike
from qemu_tidl.graph.ops import shape_text

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF", "JPEG2000", "AVIF")
SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pnm", ".gif", ".jp2", ".avif",
    ".heic", ".heif", ".dng", ".exr",  # which Pillow cannot read, and a folder must not pass over in silence
)  # fmt: skip
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

Box = tuple[float, float, float, float]
"""Left, top, right, bottom, as shares of a picture's width and height."""


@dataclass(frozen=True)
class Preprocessing:
    """From a picture to a model's input: `(pixel - mean) * scale`, at the input's size.

    Without a mean and a scale, pixels are divided by 255, or by 65,535 if they have 16 bits.

    Args:
        mean, scale: one value for all planes, or one per plane.
        keeps_aspect: cut the input's shape from the picture's middle, rather than squeeze the whole picture into it.
        order: of the planes.
        square: resize to a square of this side, and take the input from its middle.
        middle: the share of the picture's height and width to keep, before resizing.
        real: whether the result is the model's real input. If not, it is the device's integers.
    """

    SUFFIXES: ClassVar[Sequence[str]] = SUFFIXES

    mean: Sequence[float] = ()
    scale: Sequence[float] = ()
    keeps_aspect: bool = False
    order: Literal["RGB", "BGR"] = "RGB"
    square: int | None = None
    middle: float = 1.0
    real: bool = True

    def __post_init__(self) -> None:
        for name in ("mean", "scale"):
            given = getattr(self, name)
            object.__setattr__(self, name, () if given is None else tuple(np.ravel(given).astype(float).tolist()))
        if not all(abs(value) < 1e15 for value in (*self.mean, *self.scale)) or not all(self.scale):
            raise TidlError(f"The mean {self.mean} and the scale {self.scale} must be finite, and no scale zero.")
        if self.order not in ("RGB", "BGR") or not 0 < self.middle <= 1 or not 0 <= (self.square or 0) < 1 << 13:
            raise TidlError("A preprocessing's order is RGB or BGR, its middle up to 1, and its square below 8192.")

    @property
    def is_stated(self) -> bool:
        return bool(self.mean or self.scale)

    @property
    def terms(self) -> tuple[Sequence[float], Sequence[float]]:
        """The mean and the scale that 8-bit pixels get."""
        return self.mean or (0.0,), self.scale or (1.0 if self.mean or not self.real else 1 / 255,)

    def __str__(self) -> str:
        mean, scale = self.terms
        steps: list[str] = [self.order]
        steps += [f"the middle {self.middle:.1%}"] if self.middle < 1 else []
        steps += ["cropped to the input's aspect"] * self.keeps_aspect
        steps += [f"resized to {self.square}x{self.square} and cropped" if self.square else "resized"]
        steps += [f"minus {_numbers(mean)}"] if any(mean) else []
        steps += [f"times {_numbers(scale)}"] if set(scale) != {1} else []
        return ", ".join([*steps, *(["quantized"] if self.real else [])])

    def read(self, path: PathLike, shape: Sequence[int], box: Box | None = None) -> np.ndarray:
        """One frame of C x H x W, as float32. A `box` takes the place of the whole picture, as in augmentation."""
        if len(shape) != 3 or shape[0] not in (1, 3):
            raise TidlError(f"a picture has 1 or 3 planes, and the input is {shape_text(shape)}. Use a .npy file")
        bands, stored = _open(Path(path), shape[0], keeps_counts=self.is_stated and self.real)
        planes = np.concatenate([np.atleast_3d(np.asarray(self._fitted(band, shape, box))) for band in bands], 2)
        planes = planes.transpose(2, 0, 1)[:: -1 if self.order == "BGR" else 1]
        if stored == "F" and not self.is_stated:  # real values already
            return planes.astype(np.float32, order="C")
        if stored == "I" and not (self.is_stated and self.real):
            planes = planes / 257 if self.real else planes // 256
        return self.values(planes)

    def _fitted(self, picture: Image.Image, shape: Sequence[int], box: Box | None) -> Image.Image:
        _, height, width = shape
        if self.middle < 1:
            picture = _middle(picture, *(max(1, round(side * self.middle)) for side in picture.size))
        left, top, right, bottom = np.multiply(box or (0, 0, 1, 1), picture.size * 2).tolist()
        if self.keeps_aspect:
            across, down = right - left, bottom - top
            spare = max(across - down * width / height, 0) / 2, max(down - across * height / width, 0) / 2
            left, top, right, bottom = left + spare[0], top + spare[1], right - spare[0], bottom - spare[1]
        # An input larger than the square cannot be cut from it.
        size = (self.square, self.square) if self.square and self.square >= max(height, width) else (width, height)
        shrinks = size[0] <= right - left and size[1] <= bottom - top
        method = Image.Resampling.BOX if shrinks else Image.Resampling.BILINEAR
        return _middle(picture.resize(size, method, (left, top, right, bottom)), width, height)

    def values(self, pixels: np.ndarray) -> np.ndarray:
        """For pixels whose first axis is the plane."""
        planes = len(pixels)
        for name, values in zip(("mean", "scale"), self.terms, strict=True):
            if len(values) not in (1, planes):
                raise TidlError(f"the {name} has {len(values)} values for {planes} planes. Give one, or one per plane")
        mean, scale = (np.reshape(values, (-1,) + (1,) * (pixels.ndim - 1)) for values in self.terms)
        with np.errstate(over="ignore"):  # callers refuse what is infinite
            return ((pixels - mean) * scale).astype(np.float32, order="C")


TI_TYPES = {
    0: Preprocessing(order="BGR", square=256, real=False),
    1: Preprocessing((104, 117, 123), order="BGR", square=256, real=False),
    2: Preprocessing((128,), middle=0.875, real=False),
    3: Preprocessing(square=32, real=False),
    4: Preprocessing(order="BGR", real=False),
    5: Preprocessing((128,), real=False),
    6: Preprocessing((123.68, 116.28, 103.53), (1 / 58.395, 1 / 57.12, 1 / 57.375)),
}
"""TI's `preProcType`."""


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _open(path: Path, planes: int, keeps_counts: bool) -> tuple[list[Image.Image], str]:
    """One picture of bytes, or one of floats per plane; and how the file stores them: L, I for 16 bits, or F."""
    try:
        picture, layout = _decoded(path)
        if picture.mode[0] in "IF":
            return [Image.fromarray(np.asarray(picture).astype(np.float32))] * planes, picture.mode[0]
        if not (keeps_counts and layout):
            return [picture.convert("L" if planes == 1 else "RGB")], "L"
        if layout not in ("RGB;16B", "RGBA;16B") or path.suffix.lower() != ".png":
            raise ValueError("its colours have 16 bits, which are read only from an RGB PNG")
        # Pillow keeps the high byte of each colour. With the other byte order, it keeps the low one.
        high, low = (np.asarray(x.convert("RGB"), np.float32) for x in (picture, _decoded(path, f"{layout[:-1]}L")[0]))
        counts = high * 256 + low
        return [*map(Image.fromarray, [counts @ _LUMA] if planes == 1 else counts.transpose(2, 0, 1))], "I"
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise TidlError(f"cannot read it as a picture ({error}). Save it again as JPEG or PNG") from None


def _decoded(path: Path, layout: str = "") -> tuple[Image.Image, str]:
    """Upright. With Pillow's name for the layout of its bytes, if it has 16 bits a value."""
    Image.init()
    with warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as stored:
            if stored.format not in ("JPEG", "MPO") and getattr(stored, "n_frames", 1) > 1:
                raise ValueError("it holds several, and only the first would count")
            settings: Any = stored.tile[0].args if stored.tile else ""
            is_wide = ";16" in str(settings) or (
                stored.format == "PPM" and isinstance(settings, tuple) and settings[-1] > 255
            )
            if layout:
                stored.tile = [tile._replace(args=layout) for tile in stored.tile]
            return ImageOps.exif_transpose(stored), str(settings) * (is_wide and stored.format != "BMP")


def _middle(picture: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture.crop((left, top, left + width, top + height))


def _numbers(values: Sequence[float]) -> str:
    return " ".join(f"{value:g}" for value in (values if len(set(values)) > 1 else values[:1]))
