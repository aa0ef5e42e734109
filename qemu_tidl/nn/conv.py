"""Convolution and deconvolution, alone and merged with what follows them."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qemu_tidl.fixed.arrays import swap_channel_axes
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Layer
from qemu_tidl.graph.window import Borders, Pair, Window
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.carrier import pair
from qemu_tidl.nn.fixed_tensor import FixedTensor
from qemu_tidl.nn.folding import Norm, Source
from qemu_tidl.nn.stage import Stage

UPSAMPLING_WINDOW = Window((4, 4), (2, 2), (1, 1))
"""The one deconvolution that TI's files show."""


def evenly_padded(kernel: Pair, borders: Borders, dilation: Pair = (1, 1)) -> tuple[Pair, Pair, Borders] | None:
    """Devices pad both sides alike. Returns the kernel, the padding, and the zero taps that make up for it."""
    left, right, top, bottom = borders
    rows, columns = max(top, bottom, 0), max(left, right, 0)
    gaps = (
        (columns - left, dilation[1]),
        (columns - right, dilation[1]),
        (rows - top, dilation[0]),
        (rows - bottom, dilation[0]),
    )
    if any(gap % step for gap, step in gaps):
        return None
    a, b, c, d = (gap // step for gap, step in gaps)
    return (kernel[0] + c + d, kernel[1] + a + b), (rows, columns), (a, b, c, d)


def spread(weight: Tensor, taps: Borders) -> Tensor:
    """With zero taps around it."""
    return F.pad(weight, taps)


class Conv2d(DeviceModule, nn.Conv2d):
    """`torch.nn.Conv2d` on the device. The keyword `target` names the device."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.padding_mode != "zeros":
            raise self._refuse(f"the device cannot pad in mode '{self.padding_mode}'", "Pad with zeros")
        self.widen_borders((0, 0, 0, 0))

    def widen_borders(self, extra: Borders) -> None:
        """Take over the zero padding that the model applies before this layer."""
        a, b, c, d = (own + more for own, more in zip(self._reversed_padding_repeated_twice, extra, strict=True))
        even = evenly_padded(pair(self.kernel_size), (a, b, c, d), pair(self.dilation))
        if even is None:
            raise self._refuse("its padding is uneven and its kernel dilated", "Pad both sides alike")
        kernel, padding, taps = even
        window = Window(kernel, pair(self.stride), padding, pair(self.dilation))
        self.op = ops.Conv(self.in_channels, self.out_channels, window, self.groups)
        self._arrange = partial(spread, taps=taps) if any(taps) else None

    def compute(self, x: FixedTensor) -> FixedTensor:
        source = Source(self.weight, self.bias, self.steps, arrange=self._arrange)
        return self.stage.run(self._layer(self.op), [x], source)[0]


class ConvTranspose2d(DeviceModule, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on the device.

    Where the device's deconvolution has no bias or activation, a scale layer behind it takes them. Where it is
    only depthwise, any other becomes a layer that puts zeros between the pixels, then a convolution.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.bare = Stage(device=kwargs.get("device"))

    def forward(self, input: Any, output_size: list[int] | None = None) -> Any:
        result = super().forward(input)
        if output_size is not None and tuple(output_size[-2:]) != tuple(result.shape[-2:]):
            raise self._refuse(f"output_size {output_size} differs from its own", "Set output_padding instead")
        return result

    @property
    def op(self) -> ops.Deconv:
        kernel, stride, padding, dilation = map(pair, (self.kernel_size, self.stride, self.padding, self.dilation))
        below, beside = pair(self.output_padding)
        if dilation != (1, 1) and (below or beside):
            raise self._refuse("it has both dilation and output_padding", "Drop one of them")
        # Zero taps at the far end lengthen the output as `output_padding` does.
        window = Window((kernel[0] + below, kernel[1] + beside), stride, padding, dilation)
        return ops.Deconv(self.in_channels, self.out_channels, window, self.groups)

    def compute(self, x: FixedTensor) -> FixedTensor:
        op, (below, beside) = self.op, pair(self.output_padding)
        if not x.target.supports(op) and op.window.stride in ((1, 1), (2, 2)) and op.window.dilation == (1, 1):
            return self._as_convolution(x, op)
        arrange = partial(_deconv_weight, groups=self.groups, taps=(0, beside, 0, below))
        has_extras = self.bias is not None or bool(self.steps) or self.activation is not Activation.NONE
        if not x.target.needs_tail(op, has_extras):
            return self.stage.run(self._layer(op), [x], Source(self.weight, self.bias, self.steps, arrange=arrange))[0]
        bare = self.bare.run(Layer(self.name, op, sources=self.sources[:1]), [x], Source(self.weight, arrange=arrange))
        tail = Layer(
            f"{self.name}.scale", ops.Scale(self.out_channels), activation=self.activation, sources=self.sources
        )
        return self.stage.run(tail, bare, Source(None, self.bias, self.steps))[0]

    def _as_convolution(self, x: FixedTensor, op: ops.Deconv) -> FixedTensor:
        (rows, columns), window = pair(self.kernel_size), op.window
        top, left = rows - 1 - window.padding[0], columns - 1 - window.padding[1]
        bottom, right = top + window.kernel[0] - rows, left + window.kernel[1] - columns
        if window.stride == (2, 2):
            spacing = ops.Deconv(self.in_channels, self.in_channels, UPSAMPLING_WINDOW, self.in_channels)
            x = self._helper("spread", spacing, x, Source(arrange=partial(only_taps, rows=(1, 2), columns=(1, 2))))
            bottom, right = bottom - 1, right - 1  # that layer ends on a row and a column of zeros
        even = evenly_padded((rows, columns), (left, right, top, bottom))
        assert even
        conv = ops.Conv(self.in_channels, self.out_channels, Window(even[0], padding=even[1]), self.groups)
        arrange = partial(_flipped_weight, groups=self.groups, taps=even[2])
        return self.stage.run(self._layer(conv), [x], Source(self.weight, self.bias, self.steps, arrange=arrange))[0]


def only_taps(ones: Tensor, rows: Pair, columns: Pair) -> Tensor:
    """A kernel that copies values: ones in the half-open ranges, zeros elsewhere."""
    kernel = torch.zeros_like(ones)
    kernel[..., slice(*rows), slice(*columns)] = 1
    return kernel


def _deconv_weight(weight: Tensor, groups: int, taps: Borders) -> Tensor:
    return spread(swap_channel_axes(weight, groups), taps)


def _flipped_weight(weight: Tensor, groups: int, taps: Borders) -> Tensor:
    return _deconv_weight(weight.flip(2, 3), groups, taps)


class _WithBatchNorm(DeviceModule):
    out_channels: int

    def __init__(self, *args: Any, eps: float = 1e-5, momentum: float | None = 0.1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.bn = nn.BatchNorm2d(
            self.out_channels, eps, momentum, device=kwargs.get("device"), dtype=kwargs.get("dtype")
        )
        self.steps = (Norm(self.bn, self, "bn"),)


class ConvReLU2d(Conv2d):
    """`Conv2d` and `ReLU` as one layer."""

    activation = Activation.RELU


class ConvBn2d(_WithBatchNorm, Conv2d):
    """`Conv2d` and `BatchNorm2d` as one layer. The keywords `eps` and `momentum` go to `self.bn`."""


class ConvBnReLU2d(ConvBn2d):
    """`Conv2d`, `BatchNorm2d` and `ReLU` as one layer."""

    activation = Activation.RELU


class ConvTransposeBn2d(_WithBatchNorm, ConvTranspose2d):
    """`ConvTranspose2d` and `BatchNorm2d`, in as few layers as the device allows."""


class ConvTransposeBnReLU2d(ConvTransposeBn2d):
    """`ConvTranspose2d`, `BatchNorm2d` and `ReLU`, in as few layers as the device allows."""

    activation = Activation.RELU
