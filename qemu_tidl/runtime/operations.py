"""Each op on N x C x H x W tensors, with no rounding. Integer and float runs share these."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qemu_tidl.fixed.arrays import swap_channel_axes
from qemu_tidl.fixed.gradients import Number, rounded_, straight_through
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Layer
from qemu_tidl.graph.window import Pair, Window
from qemu_tidl.targets.base import Parameters

_FEW_CHANNELS = 16


def size_of(x: Tensor) -> Pair:
    return x.shape[2], x.shape[3]


def per_channel(values: Tensor) -> Tensor:
    return values.reshape(-1, 1, 1)


def unstrided(op: ops.Conv, x: Tensor) -> tuple[ops.Conv, Tensor]:
    """With channels last, oneDNN's gradient of a strided 1x1 convolution of odd channel counts corrupts the heap."""
    window, (rows, columns) = op.window, op.window.stride
    if window.kernel != (1, 1) or rows == columns == 1 or op.in_channels // op.groups % 16 == 0:
        return op, x
    x = F.pad(x, borders) if any(borders := window.borders(size_of(x))) else x
    return replace(op, window=Window((1, 1))), x[:, :, ::rows, ::columns]


def linear(op: ops.Op, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(op, ops.Conv):
        op, x = unstrided(op, x)
    match op:
        case ops.Conv(window=window):
            is_plain = window.is_even and not window.centred
            x, padding = (x, window.padding) if is_plain else (F.pad(x, window.borders(size_of(x))), (0, 0))
            return F.conv2d(x, weight, bias, window.stride, padding, window.dilation, op.groups)
        case ops.Deconv(window=window):
            weight = swap_channel_axes(weight, op.groups)
            return F.conv_transpose2d(x, weight, bias, window.stride, window.padding, 0, op.groups, window.dilation)
        case ops.MatMul():
            return F.linear(x, weight, bias)
        case ops.Dense():
            return F.linear(x.flatten(1), weight, bias)[:, None, None]
    if x.shape[1] >= _FEW_CHANNELS or x.stride(1) != 1:
        product = x * per_channel(weight)
        return product if bias is None else product.add_(per_channel(bias))
    # torch vectorizes along the innermost axis alone, so make that a whole row of pixels.
    pixels, width = x.permute(0, 2, 3, 1), x.shape[3]
    rows = pixels.flatten(2) * weight.repeat(width)
    return (rows if bias is None else rows.add_(bias.repeat(width))).view(pixels.shape).permute(0, 3, 1, 2)


def combine(op: ops.Op, inputs: Sequence[Tensor], gains: Sequence[Any]) -> Tensor:
    """The accumulators of an op without weights. The result never shares memory with an input."""
    x = inputs[0]
    match op:
        case ops.Eltwise(kind="sum"):
            x = torch.broadcast_tensors(*inputs)[0] if op.broadcasts else x
            sums, is_number = x * gains[0], not isinstance(gains[1], Tensor)
            return sums.add_(inputs[1], alpha=gains[1]) if is_number else sums + inputs[1] * gains[1]
        case ops.Eltwise(kind="max" | "min" as kind):
            return (torch.maximum if kind == "max" else torch.minimum)(x * gains[0], inputs[1] * gains[1])
        case ops.MatrixProduct():
            return x @ (inputs[1].mT if op.transposes else inputs[1])
        case ops.Eltwise():
            return x * inputs[1]
        case ops.Concat():
            return torch.cat([part * gain for part, gain in zip(inputs, gains, strict=True)], op.axis + 1)
        case ops.Pool():
            return window_sums(x, op.window) * torch.as_tensor(gains[0]).to(x)
    assert isinstance(op, ops.GlobalPool)
    return _pooled_shape(op, x.sum((2, 3))) * gains[0]


def window_sums(x: Tensor, window: Window) -> Tensor:
    borders = window.borders(size_of(x))
    return F.avg_pool2d(F.pad(x, borders) if any(borders) else x, window.kernel, window.stride, divisor_override=1)


def merged_average(pool: ops.Pool | None, levels: Tensor) -> Tensor:
    """A layer's output behind its merged pool, if that is an average."""
    if pool is None or pool.kind != "average":
        return levels
    total, share = window_sums(levels.float(), pool.window), 1 / (pool.window.kernel[0] * pool.window.kernel[1])
    return straight_through(rounded_(total, share), total, share)


def max_pool(x: Tensor, window: Window, lowest: float = -torch.inf) -> Tensor:
    """`lowest` is the value of a window that holds only padding."""
    height, width = window.output_size(size_of(x))
    borders = window.borders(size_of(x))
    if x.requires_grad or torch.compiler.is_compiling() or (x.is_floating_point() and x.device.type != "cpu"):
        regular = window.rounding != "caffe" and not window.centred and window.is_even
        if regular and all(2 * pad <= size for pad, size in zip(window.padding, window.kernel, strict=True)):
            return F.max_pool2d(x, window.kernel, window.stride, window.padding, ceil_mode=window.rounding == "ceil")
    if any(borders):
        x = F.pad(x, borders, value=lowest)
    # torch's routine always finds the indices too, and is three times slower than this.
    (rows, columns), (down, across) = window.kernel, window.stride
    x = reduce(torch.maximum, (x[:, :, i : i + (height - 1) * down + 1 : down] for i in range(rows)))
    return reduce(torch.maximum, (x[..., i : i + (width - 1) * across + 1 : across] for i in range(columns)))


def move(op: ops.Op, x: Tensor, lowest: float = -torch.inf) -> tuple[Tensor, ...]:
    """The outputs of an op that has no accumulators."""
    match op:
        case ops.Pool():
            return (max_pool(x, op.window, lowest),)
        case ops.GlobalPool():
            return (_pooled_shape(op, x.amax((2, 3))),)
        case ops.Slice():
            return tuple(x.split(list(op.channels), 1))
        case ops.Crop(offset=(top, left), size=(height, width)):
            return (x[:, :, top : top + height, left : left + width],)
        case ops.Resize(mode="nearest"):
            return (F.interpolate(x.float(), scale_factor=op.factor).to(x.dtype),)
        case ops.Resize():
            # In stages of 4 and 2, which float32 gets exact, since every weight is a whole number of 64ths.
            blend = F.interpolate(x.float(), scale_factor=min(op.factor, 4), mode="bilinear")
            blend = straight_through(blend.detach().floor(), blend)
            return move(replace(op, factor=op.factor // 4), blend) if op.factor > 4 else (blend,)
        case ops.ArgMax():
            return (argmax(x),)
        case ops.Detach():
            return (x.detach(),)
        case ops.Copy() | ops.TrainingOnly():
            return (x,)
        case ops.Reshape():
            return (x.reshape(-1, *op.shape),)
        case ops.Transpose():
            moved = x.reshape(-1, *op.dimensions).permute(0, *(axis + 1 for axis in op.order))
            return (moved.reshape(-1, *(op.then.shape if op.then else ops.as_shape(moved.shape[1:]))),)
        case ops.ColumnExtreme():
            return ((x.amax if op.kind == "max" else x.amin)(2, keepdim=True),)
        case ops.Spacing(stride=stride, offset=offset):
            spaced = x.new_zeros(*x.shape[:2], x.shape[2] * stride, x.shape[3] * stride)
            spaced[..., offset::stride, offset::stride] = x
            return (spaced,)
        case ops.Part():
            return (x.narrow(op.axis + 1, op.start, op.stop - op.start),)
        case ops.Pad():
            return (F.pad(x, op.borders),)
    assert isinstance(op, ops.Flatten)
    return (x.reshape(len(x), 1, 1, -1),)


def looked_up(table: Tensor, indices: Tensor) -> Tensor:
    """`table[indices]`, in their layout and several times as fast."""
    if torch.compiler.is_compiling():
        return table[indices]
    order = (0, 2, 3, 1) if indices.stride(1) == 1 else (0, 1, 2, 3)
    dense = indices.permute(order).contiguous()
    return table.index_select(0, dense.view(-1)).view(dense.shape).permute([*map(order.index, range(4))])


def nonlinear(op: ops.Op, x: Tensor) -> Tensor:
    """The float function of a model's table, softmax or LayerNorm."""
    match op:
        case ops.AxisSoftmax():
            return x.softmax(op.axis + 1)
        case ops.LayerNorm():
            return F.layer_norm(x, x.shape[3:], eps=op.epsilon)
        case ops.Pointwise(name="elu"):
            return F.elu(x, op.alpha)
    assert isinstance(op, ops.Pointwise)
    return (getattr(torch, op.name, None) or getattr(F, op.name))(x)


def dropped(op: ops.Dropout, x: Tensor) -> Tensor:
    """As in training. A flat tensor's channels lie along its width."""
    return F.dropout2d(x, op.share) if op.whole_channels and x.shape[1:3] != (1, 1) else F.dropout(x, op.share)


def softmax_levels(x: Tensor, input_step: Number, top: Number) -> Tensor:
    """For each frame, its probabilities as shares of `top`, rounded down."""
    logits = x.flatten(1).double()
    odds = ((logits - logits.detach().amax(1, keepdim=True)) * input_step).exp()
    levels = odds * top / odds.sum(1, keepdim=True)
    return straight_through(levels.detach().floor(), levels).float()


def argmax(x: Tensor, last_wins: bool = False) -> Tensor:
    """Over the channels. Of equal ones the first wins, or the last."""
    x, last = x.detach(), x.shape[1] - 1
    if x.is_floating_point() or last > 127:
        indices = (x.flip(1) if last_wins else x).max(1, keepdim=True).indices
        return (last - indices if last_wins else indices).float()
    # With the index in the low bits a plain maximum finds it, five times faster.
    inverted = 0 if last_wins else 127
    priorities = per_channel(torch.arange(last + 1, dtype=torch.int16, device=x.device) ^ inverted)
    keys = x.contiguous().to(torch.int16).mul_(128).add_(priorities)
    return (keys.amax(1, keepdim=True) & 127 ^ inverted).to(torch.uint8)


def _pooled_shape(op: ops.GlobalPool, pooled: Tensor) -> Tensor:
    return pooled[:, None, None] if op.flat else pooled[..., None, None]


def float_sums(layer: Layer, parameters: Parameters, inputs: Sequence[Tensor]) -> Tensor:
    """What an accumulating layer computes in plain float, before its activation."""
    op, size = layer.op, size_of(inputs[0])
    if parameters.weight is not None:
        return linear(op, inputs[0], parameters.weight, parameters.bias)
    if isinstance(op, ops.Pool):
        return combine(op, inputs, [1 / op.window.areas(size)])
    return combine(op, inputs, [1 / (size[0] * size[1])] if isinstance(op, ops.GlobalPool) else [1.0] * len(inputs))


def activate(layer: Layer, parameters: Parameters, sums: Tensor) -> Tensor:
    if parameters.slope is not None:
        return F.prelu(sums, parameters.slope)
    return sums if layer.activation is Activation.NONE else sums.clamp(*layer.activation.bounds)


def run_in_float(layer: Layer, parameters: Parameters, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The layer as the float model computes it: the reference for calibration and analysis."""
    match layer.op:
        case ops.Input():
            return (inputs[0],)
        case ops.Softmax():
            return (inputs[0].flatten(1).softmax(1).view(inputs[0].shape),)
        case ops.Resize(mode="bilinear", factor=factor):
            return (F.interpolate(inputs[0], scale_factor=factor, mode="bilinear"),)
        case ops.Pointwise() | ops.AxisSoftmax() | ops.LayerNorm() as op:
            return (nonlinear(op, inputs[0]),)
        case ops.Unsupported(shapes=shapes):
            return tuple(inputs[0].new_zeros(len(inputs[0]), *shape) for shape in shapes)
        case op if not op.accumulates:
            return move(op, inputs[0])
    return (merged_pool_in_float(layer, activate(layer, parameters, float_sums(layer, parameters, inputs))),)


def merged_pool_in_float(layer: Layer, x: Tensor) -> Tensor:
    return run_in_float(Layer(layer.name, layer.pool), Parameters(), [x])[0] if layer.pool else x
