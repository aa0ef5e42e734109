"""Layers that move values without changing them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from qemu_tidl.engine.node import Symbol
from qemu_tidl.engine.source import Source
from qemu_tidl.graph import ops
from qemu_tidl.graph.window import Pair, Window
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.carrier import pair
from qemu_tidl.nn.conv import UPSAMPLING_WINDOW, only_taps

_MOST_CROPPED_AT_ONCE = 6  # by a 7x7 kernel


class Flatten(DeviceModule, nn.Flatten):
    ranged = False

    def expand(self, x: Symbol) -> Symbol:
        if self.start_dim % x.rank != 1 or self.end_dim % x.rank != x.rank - 1:
            raise self._refuse("qemu_tidl flattens whole frames only", "Use start_dim=1 and end_dim=-1")
        return x if x.rank == 2 else self._add(self._layer(ops.Flatten()), [x])[0]


class Slice(DeviceModule):
    """`torch.split(x, channels, dim=1)`."""

    ranged, returns_tuple = False, True

    def __init__(self, channels: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.channels = tuple(channels)

    def expand(self, x: Symbol) -> tuple[Symbol, ...]:
        return tuple(self._add(self._layer(ops.Slice(self.channels)), [x]))


class Crop(DeviceModule):
    """`x[:, :, top : top + height, left : left + width]`, for `offset` (top, left) and `size` (height, width).

    Where the device's own Crop cannot be trusted, unpadded depthwise convolutions with a single tap do the same.
    """

    ranged = False

    def __init__(self, offset: Pair | int, size: Pair | int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.offset, self.size = pair(offset), pair(size)

    def op(self, size: Pair) -> ops.Crop:
        return ops.Crop(self.offset, self.size)

    def expand(self, x: Symbol) -> Symbol:
        op, channels = self.op(x.frame_shape[1:]), x.frame_shape[0]
        layer = self._layer(op)
        layer.output_shapes([x.frame_shape])
        if x.target.supports(op, x.frame_shape):
            return self._add(layer, [x])[0]
        (top, left), count = op.offset, 0
        while x.frame_shape[1:] != op.size:
            rows, columns = (
                min(has - wants, _MOST_CROPPED_AT_ONCE) for has, wants in zip(x.frame_shape[1:], op.size, strict=True)
            )
            row, column = min(top, rows), min(left, columns)
            conv = ops.Conv(channels, channels, Window((rows + 1, columns + 1)), channels)
            tap = partial(only_taps, rows=(row, row + 1), columns=(column, column + 1))
            x = self._add_helper(f"part{count}", conv, [x], Source(arrange=tap))
            top, left, count = top - row, left - column, count + 1
        return x


class Upsample(DeviceModule, nn.Upsample):
    """By a whole factor. Where the device has no resize, each doubling of `nearest` is a deconvolution."""

    ranged = False

    def op(self, size: Pair) -> ops.Resize:
        wanted = pair(self.size) if self.size else [n * f for n, f in zip(size, pair(self.scale_factor), strict=True)]
        factor = wanted[0] / size[0]
        if factor % 1 or wanted[1] != size[1] * factor or self.align_corners:
            raise self._refuse(
                f"it resizes {ops.shape_text(size)} to {wanted[0]:g}x{wanted[1]:g}"
                + " with align_corners" * bool(self.align_corners),
                "Use one whole factor for both axes, without align_corners",
            )
        if self.mode not in ("nearest", "nearest-exact", "bilinear"):
            raise self._refuse(f"qemu_tidl does not resize in mode '{self.mode}'", "Use 'nearest'")
        return ops.Resize("bilinear" if self.mode == "bilinear" else "nearest", int(factor))

    def expand(self, x: Symbol) -> Symbol:
        op, channels = self.op(x.frame_shape[1:]), x.frame_shape[0]
        if op.factor > 1 and (
            x.target.supports(op, x.frame_shape) or op.mode != "nearest" or op.factor.bit_count() != 1
        ):
            return self._add(self._layer(op), [x])[0]
        doubling = ops.Deconv(channels, channels, UPSAMPLING_WINDOW, channels)
        for count in range(op.factor.bit_length() - 1):
            x = self._add_helper(
                f"double{count}", doubling, [x], Source(arrange=partial(only_taps, rows=(1, 3), columns=(1, 3)))
            )
        return x


class Dropout(DeviceModule, nn.Dropout):
    ranged = False

    def expand(self, x: Symbol) -> Symbol:
        return self._add(self._layer(ops.Dropout(self.p)), [x])[0] if self.p else x


class Dropout2d(DeviceModule, nn.Dropout2d):
    ranged = False

    def expand(self, x: Symbol) -> Symbol:
        return self._add(self._layer(ops.Dropout(self.p, whole_channels=True)), [x])[0] if self.p else x
