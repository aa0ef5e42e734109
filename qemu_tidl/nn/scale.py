"""BatchNorm and lone activations, which the device runs as one kind of layer: a scale per channel."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from qemu_tidl.engine.node import Symbol
from qemu_tidl.engine.source import Norm, Source
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation
from qemu_tidl.graph.window import Window
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.conv import only_taps


def as_filter(channels: int, source: Source) -> tuple[ops.Conv, Source]:
    """A scale as a depthwise convolution, which can hold a bias that is large beside its input."""
    conv = ops.Conv(channels, channels, Window((3, 3), padding=(1, 1)), channels)
    return conv, replace(source, arrange=partial(only_taps, rows=(1, 2), columns=(1, 2)))


class Scale(DeviceModule):
    """Any chain of per-channel affines, then an activation."""

    merged_slope: Callable[[], Tensor | float] | None = None

    def slope(self) -> Tensor | float | None:
        return self.merged_slope() if self.merged_slope else None

    def expand(self, x: Symbol) -> Symbol:
        op, slope = ops.Scale(self._channels() or x.frame_shape[0]), None if self.slope() is None else self.slope
        if slope is not None and (x.target.merges_slope or not (self.affines or self.stage.is_adjusted)):
            return self._add(self._layer(op), [x], Source(affines=self.affines, slope=slope))[0]
        layer, source = self._layer(op), Source(affines=self.affines)
        if self.stage.as_filter:
            conv, source = as_filter(op.channels, source)
            layer = replace(layer, op=conv)
        if slope is None:
            return self._add(layer, [x], source)[0]
        scaled = self._add(replace(layer, activation=Activation.NONE), [x], source)
        return self._add_helper("slope", op, scaled, Source(slope=slope))

    def _channels(self) -> int | None:
        """How many channels its parameters are for, if they say."""
        slope = self.slope()
        counts = [affine.module.num_features for affine in self.affines if isinstance(affine, Norm)]
        return counts[0] if counts else len(slope) if isinstance(slope, Tensor) and len(slope) > 1 else None


class BatchNorm2d(Scale, nn.BatchNorm2d):
    """A real `torch.nn.BatchNorm2d` in training, and the device's scale layer in `eval()`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.affines = (Norm(self),)


class BnReLU2d(BatchNorm2d):
    """`BatchNorm2d` and `ReLU` as one layer."""

    activation = Activation.RELU


class ReLU(Scale, nn.ReLU):
    """A layer of its own, which rounds once more. It never changes its input, even with `inplace`."""

    activation = Activation.RELU


class ReLU6(Scale, nn.ReLU6):
    activation = Activation.RELU6


class PReLU(Scale, nn.PReLU):
    activation = Activation.PRELU

    def slope(self) -> Tensor:
        return self.weight


class LeakyReLU(Scale, nn.LeakyReLU):
    activation = Activation.PRELU

    def slope(self) -> float:
        return self.negative_slope
