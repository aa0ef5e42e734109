"""Max and average pooling."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qemu_tidl.engine.node import Symbol
from qemu_tidl.engine.source import Source
from qemu_tidl.errors import TidlError
from qemu_tidl.graph import forms, ops
from qemu_tidl.graph.window import Pair, Window
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.carrier import max_pool_window, pair
from qemu_tidl.nn.conv import only_taps
from qemu_tidl.nn.rearranging import MOST_RESAMPLED, resampled
from qemu_tidl.targets.base import Target


class Pooling(DeviceModule):
    kind: ops.PoolKind

    def window(self, size: Pair) -> Window:
        raise NotImplementedError

    def op(self, size: Pair) -> ops.Pool | ops.GlobalPool:
        window = self.window(size)
        covers_all = window.kernel == size and window.padding == (0, 0)
        return ops.GlobalPool(self.kind) if covers_all else ops.Pool(self.kind, window)

    def expand(self, x: Symbol) -> Symbol:
        if x.rank != 4:
            raise self._refuse(f"it got {x}, and needs N x C x H x W", "Pool before flattening")
        form = _pool_form(x.target, self.op(x.frame_shape[1:]), x.frame_shape)
        own = max((index for index, piece in enumerate(form) if piece.op.accumulates), default=len(form) - 1)
        convolutions = {index: piece for index, piece in enumerate(form) if isinstance(piece.op, ops.Conv)}
        sources = {index: Source(arrange=partial(_mean_kernel, piece)) for index, piece in convolutions.items()}
        return self.add_form(form, own, x, sources)


@lru_cache(maxsize=1024)
def _pool_form(target: Target, op: ops.Pool | ops.GlobalPool, shape: ops.Shape) -> forms.Form:
    """If the target has none, `prepare` and `export` refuse the pool as it is."""
    with suppress(TidlError):  # the layer itself says that the map does not fit it
        op.output_shapes([shape])
        if not target.supports(op, shape) and (form := forms.pool_form(op, shape, target.supports)) is not None:
            return form
    return (forms.Piece(op),)


def _mean_kernel(piece: forms.Piece, ones: Tensor) -> Tensor:
    left, right, top, bottom = piece.taps
    rows, columns = (top, ones.shape[2] - bottom), (left, ones.shape[3] - right)
    return only_taps(ones, rows, columns) * piece.gain / ((rows[1] - top) * (columns[1] - left))


class MaxPool2d(Pooling, nn.MaxPool2d):
    kind, ranged = "max", False

    def window(self, size: Pair) -> Window:
        window = max_pool_window(
            self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, self.return_indices
        )
        if window is None:
            raise self._refuse("qemu_tidl's max pooling has no dilation and returns no indices", "Do without them")
        return window


class AvgPool2d(Pooling, nn.AvgPool2d):
    kind = "average"

    def window(self, size: Pair) -> Window:
        kernel, padding = pair(self.kernel_size), pair(self.padding)
        window = Window(kernel, pair(self.stride), padding, rounding="ceil" if self.ceil_mode else "floor")
        if any(padding) and not self.count_include_pad:
            raise self._refuse("the device's average counts the padding", "Set count_include_pad=True and fine-tune")
        if self.divisor_override and (window.areas(size) != self.divisor_override).any():
            raise self._refuse("the device's average divides by the window's size", "Drop divisor_override")
        return window


class _Adaptive(Pooling):
    output_size: Any

    def wanted(self, size: Sequence[int]) -> Pair:
        return pair([wanted or given for wanted, given in zip(pair(self.output_size), size, strict=True)])

    def divides(self, size: Sequence[int]) -> bool:
        return not any(map(operator.mod, size, self.wanted(size)))

    def window(self, size: Pair) -> Window:
        rows, columns = self.wanted(size)
        if not self.divides(size) or getattr(self, "return_indices", False):
            raise self._refuse(
                f"a {ops.shape_text(size)} map does not split into {rows}x{columns} windows, or indices are wanted",
                "Choose an output size that divides the map, such as 1",
            )
        kernel = size[0] // rows, size[1] // columns
        return Window(kernel, kernel)


class AdaptiveAvgPool2d(_Adaptive, nn.AdaptiveAvgPool2d):
    kind = "average"

    def expand(self, x: Symbol) -> Symbol:
        size = x.frame_shape[1:]
        if x.rank != 4 or self.divides(size) or not x.target.has(ops.Transpose((), ())) or max(size) > MOST_RESAMPLED:
            return super().expand(x)
        pairs = zip(size, self.wanted(size), strict=True)
        return resampled(self, x, *(F.adaptive_avg_pool1d(torch.eye(old, device="cpu"), new).T for old, new in pairs))


class AdaptiveMaxPool2d(_Adaptive, nn.AdaptiveMaxPool2d):
    kind, ranged = "max", False
