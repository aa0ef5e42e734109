"""Convolutions whose sums come from the weights' codes, and whose gradients are those of other weights."""

from typing import Any

import torch
from torch import Tensor

from qemu_tidl.cpu.geometry import evened
from qemu_tidl.cpu.shortcuts import bytes_pay, sums_in_bytes
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.runtime.operations import linear, per_channel, unstrided

_LARGE = 1 << 18  # gradient values, beyond which oneDNN's own sum for the bias can take five times as long as torch's


class _Convolution(torch.autograd.Function):
    """Sums that are known already, with the gradients of `conv(x, weight) + bias`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, known: tuple[ops.Conv, Tensor]) -> Tensor:
        ctx.op, sums = known
        ctx.save_for_backward(x, weight)
        return sums

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), window, (for_x, for_weight, for_bias, _) = ctx.saved_tensors, ctx.op.window, ctx.needs_input_grad
        sums_apart = for_bias and gradient.is_cpu and gradient.numel() > _LARGE
        geometry = window.stride, window.padding, window.dilation, False, (0, 0), ctx.op.groups
        of_x, of_weight, of_bias = torch.ops.aten.convolution_backward.default(
            gradient.to(x.dtype), x, weight, [len(weight)], *geometry, (for_x, for_weight, for_bias and not sums_apart)
        )
        of_bias = gradient.sum((0, 2, 3)) if sums_apart else of_bias
        return of_x if for_x else None, of_weight if for_weight else None, of_bias if for_bias else None, None


def device_sums(
    op: ops.Conv, x: Tensor, format: Format | None, codes: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """The device's accumulators, in float32. `format` is that of `x`, unless it holds fractions."""
    op, x = unstrided(op, x)
    op, padded = evened(op, 0)
    x = padded(x)
    whole, fixed_bias = x.detach().float(), None if bias is None else bias.detach()
    sums = sums_in_bytes(op, whole, format, codes) if format and bytes_pay(op, x) else None
    if sums is None:
        sums = linear(op, whole, codes, fixed_bias)
    elif fixed_bias is not None:
        sums.add_(per_channel(fixed_bias))
    return _Convolution.apply(x, weight.to(x.dtype), bias, (op, sums))


def real_sums(
    op: ops.Conv, x: Tensor, format: Format | None, code: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """`linear`, for a weight that is a whole number of times `code` in each output channel."""
    op, x = unstrided(op, x)
    if format and x.dtype == torch.float32 and bytes_pay(op, x):
        even, padded = evened(op, 0)
        wider = padded(x)
        if (sums := sums_in_bytes(even, wider.detach(), format, (weight.detach() / code).round_())) is not None:
            sums.mul_(per_channel(code))
            return _Convolution.apply(
                wider, weight, bias, (even, sums if bias is None else sums.add_(per_channel(bias.detach())))
            )
    return linear(op, x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
