"""A convolution in training, as one autograd node from the float parameters to the sums.

It keeps no product of the folding, and goes forward on the int8 kernels where those pay.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qemu_tidl.fixed.byte_sums import byte_sum
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.gradients import straight_through
from qemu_tidl.fixed.sums import centred
from qemu_tidl.graph import ops
from qemu_tidl.nn.fixed_tensor import FixedTensor
from qemu_tidl.nn.folding import Folded, Transform, along_outputs
from qemu_tidl.runtime.operations import linear, per_channel
from qemu_tidl.runtime.weights import evened, geometry_of

# What int8 costs, counted in the products whose saving pays for it: at all, to pack a weight, to cast an input.
_CALL_COST, _WEIGHT_COST, _INPUT_COST = 100e6, 300, 40


class _Slopes(NamedTuple):
    """The weight in use stands for `own * gains * factor * scale`, and the bias for `bias * scale`."""

    gains: float | Tensor
    scale: float | Tensor

    @staticmethod
    def of(folded: Folded, input: Format, scale: float | Tensor) -> "_Slopes":
        return _Slopes(input.true_scale if folded.gains is None else folded.gains * input.true_scale, scale)


class _Convolution(torch.autograd.Function):
    """Sums that are known already, with the gradients of the convolution that they stand for."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, own: Tensor, factor: Tensor | None, bias: Tensor | None, known: tuple[Any, ...]
    ) -> Tensor:
        ctx.op, sums, weight, ctx.slopes = known
        ctx.save_for_backward(x, weight, own, factor)
        return sums

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, own, factor), window, (gains, scale) = ctx.saved_tensors, ctx.op.window, ctx.slopes
        (for_x, for_own, for_factor, for_bias, _), is_last = ctx.needs_input_grad, not torch.is_grad_enabled()
        rows = along_outputs(scale if factor is None else factor * scale, own)
        weight = weight if is_last else straight_through(weight, own * gains * rows)
        geometry = window.stride, window.padding, window.dilation, False, (0, 0), ctx.op.groups
        of_x, of_weight, _ = torch.ops.aten.convolution_backward.default(
            gradient, x, weight, None, *geometry, (for_x, for_own or for_factor, False)
        )
        of_own = of_factor = None
        if for_own or for_factor:
            # In the parameter's own layout, which spares the optimizer and DistributedDataParallel a copy.
            of_own = (of_weight.contiguous() if own.is_contiguous() else of_weight).mul_(gains)
            of_factor = (of_own * own).sum((1, 2, 3)) * scale if for_factor else None
            if isinstance(rows, Tensor) or rows != 1:
                of_own = of_own.mul_(rows) if is_last else of_own * rows
        of_bias = gradient.sum((0, 2, 3)) * scale if for_bias else None  # oneDNN's own can take five times as long
        return of_x if for_x else None, of_own, of_factor, of_bias, None


def device_sums(
    op: ops.Conv, x: FixedTensor, folded: Folded, codes: Tensor, bias: Tensor | None, scale: Any, gain: Any
) -> Transform:
    """From the values of `x` to the device's accumulators, at `scale` per real unit. It uses `codes` up.

    Their gradient includes the output's `gain`, which costs a pass over the weights and not one over the outputs.
    """
    op, padded = evened(op, x.format.zero_point)
    format, in_bytes, codes = x.format, _in_bytes(op, x, codes), _channels_last(codes)
    rows, slopes = along_outputs(gain, codes), _Slopes.of(folded, format, scale * gain)

    def convolve(values: Tensor) -> Tensor:
        values = padded(values)
        real, sums = centred(values, format), in_bytes(values)
        if sums is None:
            sums = linear(op, real.detach(), codes, bias)
        elif bias is not None:
            sums.add_(per_channel(bias))
        return _Convolution.apply(real, folded.own, folded.factor, folded.bias, (op, sums, codes.mul_(rows), slopes))

    return convolve


def real_sums(op: ops.Conv, x: FixedTensor, unfolded: Folded, codes: Tensor, inverse: Tensor, whole: bool) -> Transform:
    """To the float layer's sums, were its weights `codes` times each channel's `inverse`. It uses `codes` up."""
    op, padded = evened(op, x.format.zero_point)
    format, in_bytes = x.format, _in_bytes(op, x, codes, whole)
    weight, slopes = _channels_last(codes).mul_(along_outputs(inverse, codes)), _Slopes.of(unfolded, format, 1.0)
    bias = None if unfolded.bias is None else unfolded.bias.detach()

    def convolve(values: Tensor) -> Tensor:
        values = padded(values)
        real, sums = centred(values, format), in_bytes(values)
        if sums is None:
            sums = linear(op, real.detach(), weight, bias)
        elif bias is None:
            sums.mul_(per_channel(inverse))
        else:
            torch.addcmul(per_channel(bias), sums, per_channel(inverse), out=sums)
        return _Convolution.apply(real, unfolded.own, None, unfolded.bias, (op, sums, weight, slopes))

    return convolve


def _in_bytes(op: ops.Conv, x: FixedTensor, codes: Tensor, whole: bool = True) -> Callable[[Tensor], Tensor | None]:
    """To the sums without a bias, or to None where int8 is slower or may be inexact."""
    count, geometry = x.values.numel(), geometry_of(op)
    assert geometry  # only TI's files have windows without one
    products = codes.numel() * count / (op.in_channels * prod(op.window.stride))
    pays = products >= _CALL_COST + _WEIGHT_COST * codes.numel() + _INPUT_COST * count
    kernel = byte_sum(codes, geometry, x.format, for_one_call=True) if pays and whole and x.whole else None
    return lambda values: kernel(values.detach(), None, 0, wide=False) if kernel else None


def _channels_last(weight: Tensor) -> Tensor:
    """As the activations are. A convolution would otherwise copy its weight twice, forward and backward."""
    return weight.contiguous(memory_format=torch.channels_last)
