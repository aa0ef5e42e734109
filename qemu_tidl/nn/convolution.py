"""A convolution in training, as one autograd node from the float parameters to the sums.

It keeps no product of the folding, and goes forward on the int8 kernels where those pay.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from qemu_tidl.fixed.byte_sums import byte_sum
from qemu_tidl.fixed.gradients import spare, straight_through
from qemu_tidl.fixed.sums import centred
from qemu_tidl.graph import ops
from qemu_tidl.nn.fixed_tensor import FixedTensor
from qemu_tidl.nn.folding import Folded, along_outputs
from qemu_tidl.runtime.operations import linear, per_channel
from qemu_tidl.runtime.weights import geometry_of

# What int8 costs, counted in the products whose saving pays for it: at all, to pack a weight, to cast an input.
_CALL_COST, _WEIGHT_COST, _INPUT_COST = 100e6, 300, 40


class _Convolution(torch.autograd.Function):
    """Known sums, with the gradient of `conv(x, weight) + bias * scale`.

    `weight` stands for `own * gains * factor * scale * step`.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, own: Tensor, factor: Tensor | None, bias: Tensor | None, known: tuple[Any, ...]
    ) -> Tensor:
        ctx.op, sums, weight, ctx.gains, ctx.scale, ctx.step = known
        ctx.save_for_backward(x, weight, own, factor)
        return sums

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, own, factor), window, scale = ctx.saved_tensors, ctx.op.window, ctx.scale
        (for_x, for_own, for_factor, for_bias, _), is_last = ctx.needs_input_grad, not torch.is_grad_enabled()
        rows = along_outputs(scale if factor is None else factor * scale, own)
        gains = ctx.step if ctx.gains is None else ctx.gains * ctx.step
        weight = weight if is_last else straight_through(weight, own * gains * rows)
        geometry = window.stride, window.padding, window.dilation, False, (0, 0), ctx.op.groups
        of_x, of_weight, _ = torch.ops.aten.convolution_backward.default(
            gradient, x, weight, None, *geometry, (for_x, for_own or for_factor, False)
        )
        of_own = of_factor = None
        if for_own or for_factor:
            # In the parameter's own layout, which spares the optimizer and DistributedDataParallel a copy.
            of_own = torch.mul(of_weight, gains, out=torch.empty_like(own) if is_last else None)
            of_factor = (of_own * own).sum((1, 2, 3)) * scale if for_factor else None
            if isinstance(rows, Tensor) or rows != 1:
                of_own = torch.mul(of_own, rows, out=of_own if is_last else None)
        of_bias = gradient.sum((0, 2, 3)) * scale if for_bias else None  # oneDNN's own can take five times as long
        return spare(of_x) if for_x else None, of_own, of_factor, of_bias, None


def device_sums(
    op: ops.Conv, x: FixedTensor, folded: Folded, codes: Tensor, bias: Tensor | None, scale: Any, gain: Any
) -> Callable[[Tensor], Tensor]:
    """From the values of `x` to the device's accumulators, at `scale` per real unit. It uses `codes` up.

    Their gradient includes the output's `gain`, which costs a pass over the weights and not one over the outputs.
    """
    format, in_bytes, rows, scale = x.format, _in_bytes(op, x, codes), along_outputs(gain, codes), scale * gain

    def convolve(values: Tensor) -> Tensor:
        real, sums, weight = centred(values, format), in_bytes(values), _laid_out_like(values, codes)
        if sums is None:
            sums = linear(op, real.detach(), weight, bias)
        elif bias is not None:
            sums.add_(per_channel(bias))
        known = op, sums, weight.mul_(rows), folded.gains, scale, format.true_scale
        return _Convolution.apply(real, folded.own, folded.factor, folded.bias, known)

    return convolve


def real_sums(
    op: ops.Conv, x: FixedTensor, unfolded: Folded, codes: Tensor, inverse: Tensor
) -> Callable[[Tensor], Tensor]:
    """To the float layer's sums, were its weights `codes` times each channel's `inverse`. It uses `codes` up."""
    format, in_bytes, rows = x.format, _in_bytes(op, x, codes), along_outputs(inverse, codes)
    bias = None if unfolded.bias is None else unfolded.bias.detach()

    def convolve(values: Tensor) -> Tensor:
        real, sums, weight = centred(values, format), in_bytes(values), _laid_out_like(values, codes).mul_(rows)
        if sums is None:
            sums = linear(op, real.detach(), weight, bias)
        elif bias is None:
            sums.mul_(per_channel(inverse))
        else:
            torch.addcmul(per_channel(bias), sums, per_channel(inverse), out=sums)
        known = op, sums, weight, unfolded.gains, 1.0, format.true_scale
        return _Convolution.apply(real, unfolded.own, None, unfolded.bias, known)

    return convolve


def _in_bytes(op: ops.Conv, x: FixedTensor, codes: Tensor) -> Callable[[Tensor], Tensor | None]:
    """To the exact sums without a bias, or to None where float32 is faster."""
    count = x.values.numel()
    products = codes.numel() * count / (op.in_channels * prod(op.window.stride))
    pays = x.whole and products > _CALL_COST + _WEIGHT_COST * codes.numel() + _INPUT_COST * count
    geometry = geometry_of(op) if pays else None
    kernel = byte_sum(codes, geometry, x.format, for_one_call=True) if geometry else None
    return lambda values: kernel(values.detach(), None, 0, wide=False) if kernel and values.stride(1) == 1 else None


def _laid_out_like(x: Tensor, weight: Tensor) -> Tensor:
    """A convolution would otherwise copy its weight into its input's layout twice, forward and backward."""
    return weight.contiguous(memory_format=torch.channels_last) if x.stride(1) == 1 else weight
