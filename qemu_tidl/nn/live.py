"""Training with a real BatchNorm behind weights that are rounded as the device will round them.

The BatchNorm's running scale is folded in before rounding, then divided out of the weights again. That costs
a pass over the weights, where dividing it out of the activations would cost one over those.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qemu_tidl.fixed.arrays import beside
from qemu_tidl.fixed.gradients import straight_through
from qemu_tidl.fixed.sums import centred
from qemu_tidl.graph import ops
from qemu_tidl.nn.convolution import real_sums
from qemu_tidl.nn.fixed_tensor import FixedTensor
from qemu_tidl.nn.folding import Folded, Source, Transform, along_outputs
from qemu_tidl.runtime.operations import linear, per_channel
from qemu_tidl.targets.base import Kernel


def live_levels(
    op: ops.Weighted, x: FixedTensor, source: Source, kernel: Kernel, folded: Folded, output_gain: Tensor | None
) -> Transform:
    """From the values of `x` to the layer's output in levels, not yet rounded. It uses the kernel's weight up."""
    assert folded.own is not None and folded.factor is not None
    own, format, codes, step = folded.own, x.format, kernel.weight, x.format.true_scale
    levels = on_device(kernel.accumulator_scale * kernel.gain, own)
    steps = source.unfolded(levels if output_gain is None else output_gain * levels, kernel.output.zero_point)
    inverse = (folded.factor * on_device(kernel.accumulator_scale, own)).reciprocal_().nan_to_num_(posinf=0, neginf=0)
    # A channel whose scale is zero keeps its float weights, so that the scale still gets a gradient.
    if may_have_zeros := not (own.is_cpu and inverse.numpy().all()):
        is_zero = inverse == 0
        codes = torch.where(along_outputs(is_zero, own), folded.before_steps.detach(), codes)
        inverse.masked_fill_(is_zero, step)
    if isinstance(op, ops.Conv):
        sums = real_sums(op, x, Folded(own, bias=source.bias, gains=folded.gains), codes, inverse, not may_have_zeros)
        return lambda values: steps(sums(values))
    rounded, exact = codes.mul_(along_outputs(inverse, own)), folded.before_steps
    if not isinstance(op, ops.Scale):
        weight = straight_through(rounded, exact, step)
        return lambda values: steps(linear(op, centred(values, format), weight, source.bias))
    # Normalizing would cancel an error that is one factor per channel, so it is added afterwards.
    error = per_channel((rounded - exact.detach() * step) * folded.factor * levels)

    def scaled(values: Tensor) -> Tensor:
        values = centred(values, format)
        sums = steps(linear(op, values, exact * step, source.bias)).addcmul_(values, error)
        if kernel.slope is None:
            return sums
        slope = source.slope.expand(len(own)) if isinstance(source.slope, Tensor) else None
        return F.prelu(sums, straight_through(torch.as_tensor(kernel.slope).float(), slope))

    return scaled


def live_float_sums(op: ops.Op, real: Tensor, source: Source, folded: Folded, output_gain: Tensor | None) -> Tensor:
    """The same in plain float and real units, without moving the running statistics."""
    gain = 1.0 if output_gain is None else output_gain
    return source.unfolded(gain, track=False)(linear(op, real, folded.before_steps, source.bias))


def on_device(values: Any, like: Tensor) -> Any:
    """A kernel's number as it is, or its per-channel array as a tensor."""
    return beside(values, like) if isinstance(values, np.ndarray) else values
