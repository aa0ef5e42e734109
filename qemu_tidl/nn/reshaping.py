"""Layers that move values without changing them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from qemu_tidl.engine.node import Symbol
from qemu_tidl.engine.source import Source
from qemu_tidl.graph import ops
from qemu_tidl.graph.window import Pair, Window
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.carrier import pair
from qemu_tidl.nn.conv import UPSAMPLING_WINDOW, only_taps
from qemu_tidl.nn.rearranging import MOST_RESAMPLED, resampled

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

    def expand(self, x: Symbol) -> Symbol:
        return cropped(self, ops.Crop(self.offset, self.size), x)


def cropped(module: DeviceModule, op: ops.Crop, x: Symbol, role: str = "") -> Symbol:
    layer, channels = module._layer(op), x.frame_shape[0]
    layer.output_shapes([x.frame_shape])
    if x.target.supports(op, x.frame_shape):
        return module._add_helper(role, op, [x]) if role else module._add(layer, [x])[0]
    (top, left), count = op.offset, 0
    while x.frame_shape[1:] != op.size:
        rows, columns = (
            min(has - wants, _MOST_CROPPED_AT_ONCE) for has, wants in zip(x.frame_shape[1:], op.size, strict=True)
        )
        row, column = min(top, rows), min(left, columns)
        conv = ops.Conv(channels, channels, Window((rows + 1, columns + 1)), channels)
        tap = partial(only_taps, rows=(row, row + 1), columns=(column, column + 1))
        x = module._add_helper(f"part{count}", conv, [x], Source(arrange=tap))
        top, left, count = top - row, left - column, count + 1
    return x


class Upsample(DeviceModule, nn.Upsample):
    """Where the device has no resize, each doubling of `nearest` is a deconvolution.

    A size that no power of two reaches takes a product with a matrix on each axis, where the device can transpose.
    """

    ranged = False

    def expand(self, x: Symbol) -> Symbol:
        size = x.frame_shape[1:]
        wanted = pair(self.size or [n * f for n, f in zip(size, pair(self.scale_factor), strict=True)])
        factor, change = wanted[0] / size[0], f"{ops.shape_text(size)} to {wanted[0]:g}x{wanted[1]:g}"
        if size == wanted:
            return x
        if size == (1, 1):  # which every mode only repeats
            x = self._resized(ops.Resize("nearest", 1 << (int(max(wanted)) - 1).bit_length()), x)
            return (
                x
                if x.frame_shape[1:] == wanted
                else cropped(self, ops.Crop((0, 0), pair([*map(int, wanted)])), x, "crop")
            )
        if self.align_corners:
            raise self._refuse(
                f"it resizes {change} with align_corners", "Replace it with qt.substitute, and fine-tune"
            )
        if self.mode not in ("nearest", "nearest-exact", "bilinear"):
            raise self._refuse(f"qemu_tidl does not resize in mode '{self.mode}'", "Use 'nearest'")
        is_whole = factor % 1 == 0 and wanted[1] == size[1] * factor
        fits_matrices = x.target.has(ops.Transpose((), ())) and max(*size, *wanted) <= MOST_RESAMPLED
        if fits_matrices and not (is_whole and int(factor).bit_count() == 1) and wanted[0] % 1 == wanted[1] % 1 == 0:
            mode = "linear" if self.mode == "bilinear" else self.mode
            eyes = (torch.eye(length, device="cpu")[None] for length in size)
            return resampled(
                self, x, *(F.interpolate(a, int(n), mode=mode)[0].T for a, n in zip(eyes, wanted, strict=True))
            )
        if not is_whole:
            raise self._refuse(f"it resizes {change}", "Use one whole factor for both axes")
        return self._resized(ops.Resize("bilinear" if self.mode == "bilinear" else "nearest", int(factor)), x)

    def _resized(self, op: ops.Resize, x: Symbol) -> Symbol:
        if x.target.supports(op, x.frame_shape) or op.mode != "nearest" or op.factor.bit_count() != 1:
            return self._add(self._layer(op), [x])[0]
        doubling = ops.Deconv(x.frame_shape[0], x.frame_shape[0], UPSAMPLING_WINDOW, x.frame_shape[0])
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
