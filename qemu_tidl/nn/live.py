"""Training with a real BatchNorm behind weights that are rounded as the device will round them.

The BatchNorm's running scale is folded in before rounding, then divided out of the weights again. That costs
a pass over the weights, where dividing it out of the activations would cost one over those.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qemu_tidl.fixed.gradients import straight_through
from qemu_tidl.fixed.sums import centred
from qemu_tidl.graph import ops
from qemu_tidl.nn.fixed_tensor import FixedTensor
from qemu_tidl.nn.folding import Folded, Source, along_outputs
from qemu_tidl.runtime.operations import linear, per_channel
from qemu_tidl.targets.base import Kernel


def live_sums(
    op: ops.Weighted, x: FixedTensor, source: Source, kernel: Kernel, folded: Folded, output_gain: Tensor | None
) -> Tensor:
    """The layer's output in levels, not yet rounded. It uses the kernel's weight up."""
    assert folded.own is not None and folded.factor is not None
    values, step, own, factor = centred(x.values, x.format), x.format.true_scale, folded.own, folded.factor
    levels = on_device(kernel.accumulator_scale * kernel.gain, own)
    gain = levels if output_gain is None else output_gain * levels
    inverse = (factor * on_device(kernel.accumulator_scale, own)).reciprocal_().nan_to_num_(posinf=0, neginf=0)
    rounded = kernel.weight.mul_(along_outputs(inverse, own))
    # A channel whose scale is zero keeps its float weights, so that the scale still gets a gradient.
    if own.is_cuda or not inverse.all():
        rounded.addcmul_(own.detach(), along_outputs(inverse == 0, own), value=step)
    if isinstance(op, ops.Scale):  # normalizing would cancel an error that is one factor per channel
        sums = source.unfolded(linear(op, values, own * step, source.bias), gain, kernel.output.zero_point)
        sums = torch.addcmul(sums, values, per_channel((rounded - own.detach() * step) * factor * levels))
    else:
        sums = linear(op, values, straight_through(laid_out_like(x, rounded), own, step), source.bias)
        sums = source.unfolded(sums, gain, kernel.output.zero_point)
    if kernel.slope is None:
        return sums
    slope = source.slope.expand(len(own)) if isinstance(source.slope, Tensor) else None
    return F.prelu(sums, straight_through(kernel.slope.float(), slope))


def live_float_sums(op: ops.Op, real: Tensor, source: Source, folded: Folded, output_gain: Tensor | None) -> Tensor:
    """The same in plain float and real units, without moving the running statistics."""
    assert folded.own is not None
    gain = 1.0 if output_gain is None else output_gain
    return source.unfolded(linear(op, real, folded.own, source.bias), gain, track=False)


def laid_out_like(x: FixedTensor, weight: Tensor) -> Tensor:
    """A convolution would otherwise copy its weight into its input's layout twice, forward and backward."""
    is_channels_last = weight.dim() == 4 and x.values.stride(1) == 1
    return weight.contiguous(memory_format=torch.channels_last) if is_channels_last else weight


def on_device(values: Any, like: Tensor) -> Any:
    """A kernel's number as it is, or its per-channel array as a tensor."""
    return torch.from_numpy(values).to(like, non_blocking=True) if isinstance(values, np.ndarray) else values
