"""The layers of a classifier's head, and of a transformer."""

from dataclasses import replace
from math import prod
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from qemu_tidl.engine.node import Symbol
from qemu_tidl.engine.state import LayerState
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Layer
from qemu_tidl.graph.window import Window
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.conv import point_convolution
from qemu_tidl.nn.rearranging import permuted, rearranged


class Linear(DeviceModule, nn.Linear):
    """`torch.nn.Linear` as the device's inner product, on inputs of N x features. C7x takes maps too."""

    def expand(self, x: Symbol) -> Symbol:
        if x.rank == 4 and x.frame_shape[2] == self.in_features and x.target.has(ops.Transpose((), ())):
            return permuted(self, self._on_channels(permuted(self, x, (2, 0, 1), "to_channels")), (1, 2, 0), "back")
        if x.rank != 2:
            raise self._refuse(f"it got {x}, and needs N x {self.in_features}", "Flatten its input")
        op: ops.Op = ops.Dense(self.in_features, self.out_features)
        source = self._own_source()
        if self.weight.numel() == 1 and not x.target.supports(op, x.frame_shape):
            op = ops.Conv(1, 1, Window((1, 3), padding=(0, 1)))
            source = replace(source, arrange=_between_zero_taps, upgrade=_between_zero_taps)
        return self._add(self._layer(op), [x], source)[0]

    def _on_channels(self, x: Symbol) -> Symbol:
        op, arrange = point_convolution(self.in_features, self.out_features, x)
        return self._add(self._layer(op), [x], replace(self._own_source(), arrange=arrange))[0]


class ChannelLinear(Linear):
    """Over a map's channels, which is how `qt.prepare` lays tokens out."""

    @property
    def op(self) -> ops.Conv:
        return ops.Conv(self.in_features, self.out_features, Window((1, 1)))

    def expand(self, x: Symbol) -> Symbol:
        return self._on_channels(x)


def _between_zero_taps(weight: Tensor) -> Tensor:
    return F.pad(weight[None, None], (1, 1))


class LinearReLU(Linear):
    """`Linear` and `ReLU` as one layer."""

    activation = Activation.RELU


class Softmax(DeviceModule, nn.Softmax):
    """On `Eve`, of N x classes, in 255ths that are rounded down. On `C7x`, over any axis but the batch."""

    ranged = False

    def expand(self, x: Symbol) -> Symbol:
        axis = (1 if self.dim is None else self.dim) % x.rank
        if axis and x.target.has(ops.AxisSoftmax()):
            columns = prod(x.sizes[: axis - 1]), x.sizes[axis - 1], prod(x.sizes[axis:])
            shares = self._add(self._layer(ops.AxisSoftmax()), [self._add_helper("columns", ops.Reshape(columns), [x])])
            return self._add_helper("back", ops.Reshape(x.frame_shape, x.rank), shares)
        if x.rank != 2 or axis != 1:
            raise self._refuse(
                f"it got {x} with dim={self.dim}, and qemu_tidl's Softmax needs N x classes",
                "Flatten its input, use argmax, or leave it on the host",
            )
        return self._add(self._layer(ops.Softmax()), [x])[0]


class LayerNorm(DeviceModule, nn.LayerNorm):
    """Over the last axis. Its weight and bias are a second layer, which `qt.prepare` folds into a following Linear."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.bare = LayerState(device=kwargs.get("device"))

    def expand(self, x: Symbol) -> Symbol:
        if self.normalized_shape != x.frame_shape[2:]:
            raise self._refuse(f"it got {x}, and normalizes over the last axis alone", "Reshape its input")
        norm = self._layer(ops.LayerNorm(self.eps))
        if self.weight is None:
            return self._add(norm, [x])[0]
        (normal,) = self._add(norm, [x], state=self.bare)
        scale = Layer(f"{self.name}.scale", ops.Scale(x.frame_shape[2]), sources=self.sources)
        (scaled,) = self._add(scale, [permuted(self, normal, (2, 0, 1), "to_channels")], self._own_source())
        return rearranged(self, scaled, scaled.frame_shape, (1, 2, 0), ops.Reshape(x.frame_shape, x.rank), "back")


class ArgMax(DeviceModule):
    """`torch.argmax` over the channels of N x C x H x W. Of equal ones, `Eve` picks the last, `C7x` the first."""

    ranged = False

    def __init__(self, dim: int = 1, keepdim: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dim, self.keepdim = dim, keepdim

    def expand(self, x: Symbol) -> Symbol:
        if x.rank != 4 or self.dim not in (1, -3):
            raise self._refuse(
                f"it got {x} with dim={self.dim}, and qemu_tidl's is over a map's channels",
                "Leave it on the host",
            )
        return self._add(self._layer(ops.ArgMax(self.keepdim)), [x])[0]
