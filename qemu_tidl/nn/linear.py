"""The layers of a classifier's head."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from qemu_tidl.engine.node import Symbol
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation
from qemu_tidl.graph.window import Window
from qemu_tidl.nn.base import DeviceModule


class Linear(DeviceModule, nn.Linear):
    """`torch.nn.Linear` as the device's inner product, on inputs of N x features."""

    def expand(self, x: Symbol) -> Symbol:
        if x.rank != 2:
            raise self._refuse(f"it got {x}, and needs N x {self.in_features}", "Flatten its input")
        op: ops.Op = ops.Dense(self.in_features, self.out_features)
        source = self._own_source()
        if self.weight.numel() == 1 and not x.target.supports(op, x.frame_shape):
            op = ops.Conv(1, 1, Window((1, 3), padding=(0, 1)))
            source = replace(source, arrange=_between_zero_taps, upgrade=_between_zero_taps)
        return self._add(self._layer(op), [x], source)[0]


def _between_zero_taps(weight: Tensor) -> Tensor:
    return F.pad(weight[None, None], (1, 1))


class LinearReLU(Linear):
    """`Linear` and `ReLU` as one layer."""

    activation = Activation.RELU


class Softmax(DeviceModule, nn.Softmax):
    """The device's SoftMax on N x classes: probabilities in 255ths, rounded down."""

    ranged = False

    def expand(self, x: Symbol) -> Symbol:
        if x.rank != 2 or self.dim not in (None, 1, -1):
            raise self._refuse(
                f"it got {x} with dim={self.dim}, and qemu_tidl's Softmax needs N x classes",
                "Flatten its input, use argmax, or leave it on the host",
            )
        return self._add(self._layer(ops.Softmax()), [x])[0]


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
