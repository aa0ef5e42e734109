"""Labelled pictures in folders."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from qemu_tidl import Preprocessing, TidlError

IGNORED = 255
"""The mask value of pixels that have no class."""
NO_LABEL = -100
"""The same in a batch, where 255 may be a class. Torch's losses skip it."""
_SMALLEST_CROP = 0.8

Box = tuple[float, float, float, float]
Key = tuple[int, int | None]
"""A picture's index, and the seed of its augmentation or None for none. Equal keys give equal samples."""


def _visible(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise TidlError(f"{folder} is not a folder. See --help for the layout of the data.")
    return sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=lambda path: path.name)


def _pictures(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.suffix.lower() in Preprocessing.SUFFIXES]


def _read(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise TidlError(f"{path}: cannot read it as a picture ({error}). Replace or remove it.") from None


class Pictures(Dataset):
    """Samples are the model's input, made as `qemu-tidl run` makes it, and a label."""

    keeps_aspect: bool

    def __init__(
        self, paths: list[Path], folder: Path, shape: tuple[int, ...], flip: bool, steps: Preprocessing
    ) -> None:
        if not paths:
            raise TidlError(f"{folder} holds no pictures. See --help for the layout of the data.")
        self.paths, self.shape, self.flip = paths, shape, flip
        self.preprocessing = replace(steps, keeps_aspect=self.keeps_aspect)

    @property
    def files(self) -> list[Path]:
        return self.paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, key: Key) -> tuple[Tensor, Tensor]:
        index, seed = key
        path, chance = self.paths[index], random.Random(seed)
        zoom, across, down = (
            (1.0, 0, 0) if seed is None else (chance.uniform(_SMALLEST_CROP, 1), chance.random(), chance.random())
        )
        left, top = (1 - zoom) * across, (1 - zoom) * down
        box, mirrors = (
            (left, top, min(left + zoom, 1), min(top + zoom, 1)),
            self.flip and seed is not None and chance.random() < 0.5,
        )
        try:
            frame = torch.from_numpy(self.preprocessing.read(path, self.shape, box))
        except TidlError as error:
            raise TidlError(f"{path}: {error}.") from None
        label = self._label(index, box)
        return (frame.flip(-1), label.flip(-1) if label.dim() else label) if mirrors else (frame, label)

    def _label(self, index: int, box: Box) -> Tensor:
        raise NotImplementedError


class ClassFolders(Pictures):
    """`root/split/<class>/<picture>`. The classes are numbered in the order of their names under `train`."""

    keeps_aspect = True

    def __init__(
        self, root: Path, split: str, shape: tuple[int, ...], classes: int, flip: bool, steps: Preprocessing
    ) -> None:
        names = [path.name for path in _visible(root / "train") if path.is_dir()]
        if len(names) != classes:
            raise TidlError(
                f"{root / 'train'} has {len(names)} class folders, and the model scores {classes} classes. "
                "Give each class a folder, even an empty one."
            )
        self.numbers = {name: number for number, name in enumerate(names)}
        folders = [path for path in _visible(root / split) if path.is_dir()]
        for folder in folders:
            if folder.name not in self.numbers:
                raise TidlError(f"{folder}: there is no such class in {root / 'train'}. Rename or remove it.")
        super().__init__([path for folder in folders for path in _pictures(folder)], root / split, shape, flip, steps)

    def _label(self, index: int, box: Box) -> Tensor:
        return torch.tensor(self.numbers[self.paths[index].parent.name])


class MaskFolders(Pictures):
    """`root/split/images/<name>.*`, each with `root/split/masks/<name>.png`."""

    keeps_aspect = False

    def __init__(
        self, root: Path, split: str, shape: tuple[int, ...], classes: int, flip: bool, steps: Preprocessing
    ) -> None:
        images, masks = root / split / "images", root / split / "masks"
        super().__init__(_pictures(images), images, shape, flip, steps)
        self.classes = classes
        self.masks = {path.stem: path for path in _pictures(masks) if path.suffix.lower() == ".png"}
        for path in self.paths:
            if path.stem not in self.masks:
                raise TidlError(f"{path} has no mask. Add {masks / path.stem}.png, or remove the picture.")

    @property
    def files(self) -> list[Path]:
        return [*self.paths, *self.masks.values()]

    def _label(self, index: int, box: Box) -> Tensor:
        path = self.masks[self.paths[index].stem]
        mask, size = _read(path), _read(self.paths[index]).size
        if len(mask.getbands()) > 1 or mask.size != size:
            raise TidlError(
                f"{path} is {mask.width}x{mask.height} in mode {mask.mode}. "
                f"Save it at its picture's size, {size[0]}x{size[1]}, with one class number per pixel."
            )
        left, top, right, bottom = np.multiply(box, size * 2).tolist()
        view = mask.resize((self.shape[2], self.shape[1]), Image.Resampling.NEAREST, (left, top, right, bottom))
        labels = torch.from_numpy(np.array(view)).long()
        labels[labels == IGNORED] = NO_LABEL
        if labels.max() >= self.classes:
            raise TidlError(
                f"{path} holds class {int(labels.max())}, and the model scores {self.classes} classes. "
                f"Number them from 0, and mark pixels without a class as {IGNORED}."
            )
        return labels
