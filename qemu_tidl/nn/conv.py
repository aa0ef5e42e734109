"""Convolution and deconvolution, alone and merged with what follows them."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qemu_tidl.engine.node import Symbol
from qemu_tidl.engine.source import Norm, Source, Transform
from qemu_tidl.engine.state import LayerState
from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.arrays import swap_channel_axes
from qemu_tidl.graph import forms, ops
from qemu_tidl.graph.graph import Activation, Layer
from qemu_tidl.graph.window import Borders, Pair, Window
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.carrier import pair
from qemu_tidl.targets.base import Target

UPSAMPLING_WINDOW = Window((4, 4), (2, 2), (1, 1))
"""The one deconvolution that TI's files show."""


def spread(weight: Tensor, taps: Borders) -> Tensor:
    """With zero taps around it."""
    return F.pad(weight, taps)


class Conv2d(DeviceModule, nn.Conv2d):
    """`torch.nn.Conv2d` on the device. The keyword `target` names the device."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.widen_borders((0, 0, 0, 0))

    def widen_borders(self, extra: Borders) -> None:
        """Take over the zero padding that the model applies before this layer."""
        self._extra = extra
        self._geometry()

    @property
    def op(self) -> ops.Op:
        return self._geometry()[2]

    def _geometry(self) -> tuple[ops.Conv, Borders, ops.Op]:
        """Its op without padding, that padding, and its op with even padding."""
        if self.padding_mode != "zeros":
            raise self._refuse(
                f"it pads in mode '{self.padding_mode}', and qemu_tidl pads with zeros", "Pad with zeros"
            )
        rows, columns = pair(self.padding)
        padding = self._reversed_padding_repeated_twice if isinstance(rows, str) else (columns, columns, rows, rows)
        a, b, c, d = (own + more for own, more in zip(padding, self._extra, strict=True))
        window = Window(pair(self.kernel_size), pair(self.stride), dilation=pair(self.dilation))
        unpadded = ops.Conv(self.in_channels, self.out_channels, window, self.groups)
        if not (even := forms.evenly_padded(unpadded, (a, b, c, d))):
            raise self._refuse("its padding is uneven and its kernel dilated", "Pad both sides alike")
        return unpadded, (a, b, c, d), even.op

    def expand(self, x: Symbol) -> Symbol:
        return _convolved(self, *self._geometry()[:2], x, self._own_source())


def _convolved(module: DeviceModule, op: ops.Conv, borders: Borders, x: Symbol, source: Source) -> Symbol:
    """In a form that the target has. If it has none, `prepare` and `export` refuse the evenly padded one."""
    joined = next(n for n in range(1, op.groups + 1) if op.groups % n == 0 and op.groups // n <= x.target.most_groups)
    if joined > 1:
        op, source = replace(op, groups=op.groups // joined), _ungrouped(source, op.groups, joined)
    form, even = _conv_form(x.target, op, borders, x.frame_shape)
    taps = form[0].taps
    if any(taps):
        source = replace(source, arrange=partial(_spread_after, source.arrange, taps))
    if taps != even.taps:
        a, b, c, d = (new - old for new, old in zip(taps, even.taps, strict=True))
        source = replace(source, upgrade=partial(spread, taps=(a, b, c, d)))
    return module.add_form(form, 0, x, {0: source})


@lru_cache(maxsize=4096)
def _conv_form(target: Target, op: ops.Conv, borders: Borders, shape: ops.Shape) -> tuple[forms.Form, forms.Piece]:
    even = forms.evenly_padded(op, borders)
    assert even
    try:
        return forms.conv_form(op, borders, shape, target.supports) or (even,), even
    except TidlError:  # the layer itself says that the map does not fit it
        return (even,), even


def point_convolution(inputs: int, outputs: int, x: Symbol) -> tuple[ops.Op, Transform]:
    """A matrix as a 1x1 convolution, or as the nearest that the target has; and what makes its weight of the matrix."""
    (piece, *_), _ = _conv_form(x.target, ops.Conv(inputs, outputs, Window((1, 1))), (0, 0, 0, 0), x.frame_shape)
    return piece.op, partial(_as_kernel, piece.taps)


def _as_kernel(taps: Borders, matrix: Tensor) -> Tensor:
    return spread(matrix[..., None, None], taps) if any(taps) else matrix[..., None, None]


def _spread_after(arrange: Transform | None, taps: Borders, weight: Tensor) -> Tensor:
    return spread(arrange(weight) if arrange else weight, taps)


class ConvTranspose2d(DeviceModule, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on the device.

    Where the device's deconvolution has no bias or activation, a scale layer behind it takes them. Where it is
    only depthwise, any other becomes a layer that puts zeros between the pixels, then a convolution.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.bare = LayerState(device=kwargs.get("device"))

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

    def expand(self, x: Symbol) -> Symbol:
        op, (below, beside), shape = self.op, pair(self.output_padding), x.frame_shape
        own = self._own_source()
        source = Source(own.weight, arrange=partial(_deconv_weight, groups=self.groups, taps=(0, beside, 0, below)))
        if not x.target.supports(op, shape):
            if x.target.supports(replace(op, groups=1), shape):
                op, source = replace(op, groups=1), _ungrouped(source, op.groups, op.groups)
            elif op.window.dilation == (1, 1) and (result := self._as_convolution(x, op)) is not None:
                return result
        has_extras = self.bias is not None or bool(self.affines) or self.activation is not Activation.NONE
        if not x.target.needs_tail(op, has_extras):
            return self._add(self._layer(op), [x], replace(source, bias=own.bias, affines=self.affines))[0]
        bare = self._add(Layer(self.name, op, sources=self.sources[:1]), [x], source, self.bare)
        tail = Layer(
            f"{self.name}.scale", ops.Scale(self.out_channels), activation=self.activation, sources=self.sources
        )
        return self._add(tail, bare, replace(own, weight=None))[0]

    def _as_convolution(self, x: Symbol, op: ops.Deconv) -> Symbol | None:
        """None if the target has no such convolution either."""
        (rows, columns), window = pair(self.kernel_size), op.window
        top, left = rows - 1 - window.padding[0], columns - 1 - window.padding[1]
        # With stride 2, the layer that spreads the pixels ends on a row and a column of zeros.
        (channels, height, width), step = x.frame_shape, window.stride[0]
        bottom, right = top + window.kernel[0] - rows - (step - 1), left + window.kernel[1] - columns - (step - 1)
        conv = ops.Conv(self.in_channels, self.out_channels, Window((rows, columns)), self.groups)
        borders, shape = (left, right, top, bottom), (channels, step * height, step * width)
        form, _ = _conv_form(x.target, conv, borders, shape)
        if window.stride not in ((1, 1), (2, 2)) or not x.target.supports(form[0].op, shape):
            return None
        if window.stride == (2, 2):
            spacing = ops.Deconv(self.in_channels, self.in_channels, UPSAMPLING_WINDOW, self.in_channels)
            source = Source(arrange=partial(only_taps, rows=(1, 2), columns=(1, 2)))
            if not x.target.supports(spacing, x.frame_shape):
                spacing, source = replace(spacing, groups=1), Source(arrange=_spacing_between_channels)
            x = self._add_helper("spread", spacing, [x], source)
        source = replace(self._own_source(), arrange=partial(_flipped_weight, groups=self.groups))
        return _convolved(self, conv, borders, x, source)


def only_taps(ones: Tensor, rows: Pair, columns: Pair) -> Tensor:
    """A kernel that copies values: ones in the half-open ranges, zeros elsewhere."""
    kernel = torch.zeros_like(ones)
    kernel[..., slice(*rows), slice(*columns)] = 1
    return kernel


def _deconv_weight(weight: Tensor, groups: int, taps: Borders) -> Tensor:
    return spread(swap_channel_axes(weight, groups), taps)


def _flipped_weight(weight: Tensor, groups: int) -> Tensor:
    return swap_channel_axes(weight.flip(2, 3), groups)


def _ungrouped(source: Source, groups: int, joined: int) -> Source:
    """With so many groups `joined` into one, and zeros between the channels of different ones."""

    def dense(weight: Tensor) -> Tensor:
        own = torch.eye(joined, dtype=weight.dtype, device=weight.device).repeat(groups // joined, 1)
        own = own.repeat_interleave(len(weight) // groups, 0)
        return (weight[:, None] * own[..., None, None, None]).flatten(1, 2)

    return replace(
        source, arrange=lambda weight: dense(source.arrange(weight) if source.arrange else weight), upgrade=dense
    )


def _spacing_between_channels(ones: Tensor) -> Tensor:
    return only_taps(ones, (1, 2), (1, 2)) * torch.eye(len(ones), device=ones.device)[..., None, None]


class _WithBatchNorm(DeviceModule):
    out_channels: int

    def __init__(self, *args: Any, eps: float = 1e-5, momentum: float | None = 0.1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.bn = nn.BatchNorm2d(
            self.out_channels, eps, momentum, device=kwargs.get("device"), dtype=kwargs.get("dtype")
        )
        self.affines = (Norm(self.bn, self, "bn"),)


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
