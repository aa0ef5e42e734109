"""The sample frames that calibration's methods work on: all of one size, and few or small enough to fit in memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import ceil, sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qemu_tidl.errors import TidlError
from qemu_tidl.nn.recording import Recording, record

FEWEST_FRAMES = 4
"""Below this, the methods would fit the samples and not the data."""
KEPT_VALUES = 3 << 25
"""In the largest tensor, over all frames."""
_ENOUGH_FRAMES = 8
_CROPS = 32
_CROP_STEP = 32  # so that a network's strides divide a crop as they do the frame

Frame = tuple[Tensor, ...]
"""A batch of one for each of the model's arguments."""


class _Kept(NamedTuple):
    arguments: tuple[Tensor, ...]
    numbers: Tensor
    largest: int
    """The values of one frame in the largest tensor."""


class Selection:
    """It thins the frames out evenly as more arrive."""

    def __init__(self) -> None:
        self._kept: list[_Kept] = []
        self._offered, self._stride = 0, 1

    def offer(self, chunk: tuple[Tensor, ...], numbers: Tensor, recording: Recording) -> None:
        self._offered += 1
        if (self._offered - 1) % self._stride:
            return
        largest = max(tensor.values.numel() for tensor in recording.tensors.values()) // len(numbers)
        self._kept.append(_Kept(tuple(argument.clone() for argument in chunk), numbers, largest))
        is_over = sum(len(kept.numbers) * kept.largest for kept in self._kept) > KEPT_VALUES
        if is_over and len(self._kept) > 1 and sum(len(kept.numbers) for kept in self._kept[::2]) >= _ENOUGH_FRAMES:
            self._kept, self._stride = self._kept[::2], 2 * self._stride

    def frames(self, model: nn.Module, strays: Tensor) -> tuple[Frame, list[Tensor]]:
        """A frame of the commonest size, and a batch: of whole frames or, if those are large or differ, of crops."""
        every = [
            (tuple(argument[index : index + 1] for argument in kept.arguments), kept.largest)
            for kept in self._kept
            for index, number in enumerate(kept.numbers)
            if number not in strays
        ] or [(tuple(argument[:1] for argument in self._kept[0].arguments), self._kept[0].largest)]
        ((size, count),) = Counter(_sizes(frame) for frame, _ in every).most_common(1)
        alike = [frame for frame, _ in every if _sizes(frame) == size]
        largest = next(largest for frame, largest in every if _sizes(frame) == size)
        fitting = KEPT_VALUES // largest
        if fitting < min(count, _ENOUGH_FRAMES) or 2 * count < len(every):
            sources = alike if 2 * count >= len(every) else [frame for frame, _ in every]
            for crops in _crops(sources, largest):
                if _layers(model, crops[0]) == _layers(model, alike[0]):
                    return alike[0], _stacked(crops)
        return alike[0], _stacked(alike[:: ceil(count / max(fitting, FEWEST_FRAMES))] if count > fitting else alike)


def _sizes(frame: Frame) -> tuple[torch.Size, ...]:
    return tuple(argument.shape[1:] for argument in frame)


def _stacked(frames: Sequence[Frame]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*frames, strict=True)]


def _crops(frames: Sequence[Frame], largest: int) -> Iterator[list[Frame]]:
    """The largest that fit, and then smaller numbers of larger ones, for a model that does not take those."""
    if any(x.dim() != 4 or x.shape[2:] != frame[0].shape[2:] for frame in frames for x in frame):
        return
    height, width = (min(frame[0].shape[axis] for frame in frames) for axis in (2, 3))
    per_pixel = largest / frames[0][0].shape[2:].numel()
    for count in (_CROPS, _ENOUGH_FRAMES):
        share = min(1.0, sqrt(KEPT_VALUES / (count * per_pixel * height * width)))
        # What is cut off is a multiple of the step, so that a size such as 513 stays one more than a multiple.
        rows, columns = (side - ceil(side * (1 - share) / _CROP_STEP) * _CROP_STEP for side in (height, width))
        if min(rows, columns) > 0:
            generator, crops = torch.Generator().manual_seed(0), []
            for index in range(
                count if share < 1 else min(len(frames), int(KEPT_VALUES / (per_pixel * rows * columns)))
            ):
                frame = frames[
                    index * len(frames) // count if len(frames) > count and share < 1 else index % len(frames)
                ]
                spare = frame[0].shape[2] - rows, frame[0].shape[3] - columns
                top, left = (int(torch.randint(room + 1, (), generator=generator)) for room in spare)
                crops.append(tuple(x[..., top : top + rows, left : left + columns] for x in frame))
            yield crops


def _layers(model: nn.Module, frame: Frame) -> list[Any] | None:
    """What calibration's results are tied to. None if the model does not take this size."""
    try:
        recording = record(model, frame)
    except (TidlError, RuntimeError):
        return None
    nodes = (node for node, _ in recording.states())
    found = [(x.layer.name, x.layer.activation, x.source.weight and x.layer.op.weight_shape) for x in nodes]  # type: ignore[attr-defined]
    return None if recording.refusals() else found
