"""BatchNorm and lone activations, which the device runs as one kind of layer: a scale per channel."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.fixed_tensor import FixedTensor
from qemu_tidl.nn.folding import Norm, Source


class Scale(DeviceModule):
    """Any chain of per-channel affine steps, then an activation."""

    merged_slope: Callable[[], Tensor | float] | None = None

    def slope(self) -> Tensor | float | None:
        return self.merged_slope() if self.merged_slope else None

    def compute(self, x: FixedTensor) -> FixedTensor:
        op, slope = ops.Scale(self._channels() or x.frame_shape[0]), self.slope()
        if slope is None or x.target.merges_slope or not (self.steps or self.stage.is_adjusted):
            return self.stage.run(self._layer(op), [x], Source(steps=self.steps, slope=slope))[0]
        scaled = self.stage.run(replace(self._layer(op), activation=Activation.NONE), [x], Source(steps=self.steps))
        return self._helper("slope", op, scaled, Source(slope=slope))

    def _channels(self) -> int | None:
        """How many channels its parameters are for, if they say."""
        slope = self.slope()
        counts = [step.module.num_features for step in self.steps if isinstance(step, Norm)]
        return counts[0] if counts else len(slope) if isinstance(slope, Tensor) and len(slope) > 1 else None


class BatchNorm2d(Scale, nn.BatchNorm2d):
    """A real `torch.nn.BatchNorm2d` in training, and the device's scale layer in `eval()`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.steps = (Norm(self),)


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
