"""Where the CPU's integer routines can take over a whole convolution."""

from collections.abc import Callable
from math import prod

import numpy as np
from torch import Tensor

from qemu_tidl.cpu.byte_sums import ByteSum, byte_sum, int8_is_exact
from qemu_tidl.cpu.fused_stage import fused_stage
from qemu_tidl.cpu.geometry import geometry_of
from qemu_tidl.cpu.int32_stage import int32_stage
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.targets.base import Formula

Shortcut = Callable[[Tensor], Tensor]
"""From a layer's input to its output, before any merged pool."""

# What int8 costs, counted in the products whose saving pays for it: at all, to pack a weight, to cast an input.
_CALL_COST, _WEIGHT_COST, _INPUT_COST = 100e6, 300, 40


def shortcut(
    op: ops.Conv, formula: Formula, in_bytes: ByteSum | None, padded: Shortcut, sums: Callable[[Tensor, bool], Tensor]
) -> Shortcut | None:
    """`sums` gives the accumulators without their bias, and is told whether those beyond 2^24 must be exact."""
    bias = np.zeros(op.out_channels) if formula.bias is None else formula.bias
    if (
        in_bytes
        and in_bytes.can_fuse
        and (fused := fused_stage(bias, formula.multiplier, formula.shift, formula.output))
    ):
        if formula.limits == (formula.output.low, formula.output.high):
            return lambda x: in_bytes.fused(padded(x), fused)
        return lambda x: in_bytes.fused(padded(x), fused).clamp_(*formula.limits)
    if formula.fits_float32 or not isinstance(formula.shift, np.ndarray) or prod(op.weight_shape[1:]) >= 1 << 16:
        return None  # float32 is faster, or the sums could pass 2^31
    stage = int32_stage(bias, formula.multiplier, formula.shift, formula.output)
    return None if stage is None else lambda x: stage(sums(x, stage.wide))


def bytes_pay(op: ops.Conv, x: Tensor) -> bool:
    """Whether int8 wins back, in a single call, the time that it takes to prepare."""
    weights = prod(op.weight_shape)
    products = weights * x.numel() / (op.in_channels * prod(op.window.stride))
    return x.is_cpu and products >= _CALL_COST + _WEIGHT_COST * weights + _INPUT_COST * x.numel() and int8_is_exact()


def sums_in_bytes(op: ops.Conv, centred: Tensor, format: Format, codes: Tensor) -> Tensor | None:
    """For one call of an evened convolution: its sums without a bias, or None where they may be inexact."""
    geometry = geometry_of(op)
    routine = byte_sum(codes, geometry, format, for_one_call=True) if geometry else None
    return routine(centred + format.zero_point if format.zero_point else centred, None, 0, False) if routine else None
