"""Layers that put a frame's values into another order or shape."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from torch import Tensor, nn

from qemu_tidl.engine.node import Symbol
from qemu_tidl.engine.source import Source
from qemu_tidl.graph import forms, ops
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.conv import point_convolution

MOST_RESAMPLED = 256
"""The longest side of a map that is resampled by matrices, whose work grows with the square of it."""

Axes = tuple[int, ...]


def rearranged(
    module: DeviceModule, x: Symbol, dimensions: Axes, order: Axes, result: ops.Reshape, role: str = ""
) -> Symbol:
    """Take a frame as `dimensions`, put those into `order`, and reshape. With a role, no layer is the module's own."""
    *first, last = forms.transpositions(dimensions, order, result, x.target.supports)
    for index, op in enumerate(first):
        x = module._add_helper(f"{role}step{index}", op, [x])
    return module._add_helper(role, last, [x]) if role else module._add(module._layer(last), [x])[0]


def permuted(module: DeviceModule, x: Symbol, order: Axes, role: str) -> Symbol:
    shape = ops.as_shape([x.frame_shape[axis] for axis in order])
    return rearranged(module, x, x.frame_shape, order, ops.Reshape(shape), role)


def resampled(module: DeviceModule, x: Symbol, rows: Tensor, columns: Tensor) -> Symbol:
    """`rows @ x @ columns.T`, for any resize or average that the device has no layer for.

    Each axis in turn becomes the channels of a 1x1 convolution.
    """
    for role, order, matrix in ("rows", (1, 0, 2), rows), ("columns", (2, 1, 0), columns):
        x = permuted(module, x, order, f"to_{role}")
        op, arrange = point_convolution(matrix.shape[1], len(matrix), x)
        source = Source(arrange=partial(_weights, arrange(matrix)))
        x = module._add_helper(role, op, [x], source, float(matrix.abs().sum(1).max()))
    return permuted(module, x, (1, 2, 0), "back")


def _weights(matrix: Tensor, ones: Tensor) -> Tensor:
    return matrix.to(ones.device)


class Rearrangement(DeviceModule):
    ranged = False

    def __init__(self, dimensions: Axes, order: Axes, result: ops.Reshape) -> None:
        super().__init__()
        self.arrangement = dimensions, order, result

    def expand(self, x: Symbol) -> Symbol:
        return rearranged(self, x, *self.arrangement)


class Reshape(DeviceModule):
    """`x.reshape(len(x), *shape)`, for a frame's `shape` of one axis or of three."""

    ranged = False

    def __init__(self, *shape: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shape = shape

    def expand(self, x: Symbol) -> Symbol:
        shape = [prod(x.frame_shape) // -prod(self.shape) if length == -1 else length for length in self.shape]
        if len(shape) not in (1, 3):
            raise self._refuse(f"its shape has {len(shape)} axes", "Give it one or three, or use qt.prepare")
        return self._add(self._layer(ops.Reshape(ops.as_shape(shape), len(shape) + 1)), [x])[0]


class Permute(DeviceModule):
    """`x.permute(dims)` of N x C x H x W. The batch stays first."""

    ranged = False

    def __init__(self, dims: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dims = tuple(dims)

    def expand(self, x: Symbol) -> Symbol:
        order = tuple(axis % 4 - 1 for axis in self.dims)
        if x.rank != 4 or order[:1] != (-1,) or sorted(order) != [-1, 0, 1, 2]:
            raise self._refuse(f"it got {x} with dims={self.dims}", "Name the four axes of a map, the batch first")
        return permuted(self, x, order[1:], "")


def shuffles(function: str, shape: ops.Shape, factor: int) -> tuple[Axes, Axes, ops.Shape]:
    """What one of torch's shuffles takes a frame as, the order that it puts that in, and the result's shape."""
    channels, height, width = shape
    if function == "channel_shuffle":
        return (factor, channels // factor, height * width), (1, 0, 2), shape
    if function == "pixel_shuffle":
        channels //= factor**2
        return (channels, factor, factor, height, width), (0, 3, 1, 4, 2), (channels, height * factor, width * factor)
    height, width = height // factor, width // factor
    return (channels, height, factor, width, factor), (0, 2, 4, 1, 3), (channels * factor**2, height, width)


class _Shuffle(DeviceModule):
    ranged = False
    function: str
    factor_name: str

    def expand(self, x: Symbol) -> Symbol:
        dimensions, order, shape = shuffles(self.function, x.frame_shape, factor := getattr(self, self.factor_name))
        if x.rank != 4 or prod(dimensions) != prod(x.frame_shape):
            raise self._refuse(f"it got {x}, which its factor of {factor} does not divide", "Give it a map that fits")
        return rearranged(self, x, dimensions, order, ops.Reshape(shape))


class PixelShuffle(_Shuffle, nn.PixelShuffle):
    function, factor_name = "pixel_shuffle", "upscale_factor"


class PixelUnshuffle(_Shuffle, nn.PixelUnshuffle):
    function, factor_name = "pixel_unshuffle", "downscale_factor"


class ChannelShuffle(_Shuffle, nn.ChannelShuffle):
    function, factor_name = "channel_shuffle", "groups"


class ZeroPad2d(DeviceModule, nn.ZeroPad2d):
    """A layer of its own, so prefer a convolution's padding."""

    ranged = False

    def expand(self, x: Symbol) -> Symbol:
        return self._add(self._layer(ops.Pad(self.padding)), [x])[0]
