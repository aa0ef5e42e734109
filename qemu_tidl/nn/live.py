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
from qemu_tidl.nn.adjustments import Adjustments
from qemu_tidl.nn.fixed_tensor import FixedTensor
from qemu_tidl.nn.folding import Source, along_outputs
from qemu_tidl.runtime.operations import linear, per_channel
from qemu_tidl.targets.base import Kernel


def live_sums(
    op: ops.Weighted, x: FixedTensor, source: Source, kernel: Kernel, factor: Tensor, adjustments: Adjustments
) -> Tensor:
    """The layer's output in levels, not yet rounded. `factor` is what folding put on each channel."""
    values, step = centred(x.values, x.format), x.format.true_scale
    own = adjustments.on_inputs(op, source.own_weight(op, values.device))
    gain = on_device(kernel.accumulator_scale * kernel.gain, own)
    units = factor * on_device(kernel.accumulator_scale, own)
    if adjustments.output_gain is not None:
        gain, units = adjustments.output_gain * gain, units.mul_(adjustments.output_gain)
    # A channel whose scale is zero keeps its float weights, so that the scale still gets a gradient.
    inverse = units.reciprocal_().nan_to_num_(posinf=0, neginf=0)
    rounded = kernel.weight.mul_(along_outputs(inverse, own))
    rounded.addcmul_(own.detach(), along_outputs(inverse == 0, own), value=step)
    if isinstance(op, ops.Scale):  # normalizing would cancel an error that is one factor per channel
        sums = source.unfolded(linear(op, values, own * step, source.bias), gain, kernel.output.zero_point)
        sums = torch.addcmul(sums, values, per_channel((rounded - own.detach() * step) * factor * gain))
    else:
        sums = linear(op, values, straight_through(rounded, own, step), source.bias)
        sums = source.unfolded(sums, gain, kernel.output.zero_point)
    if kernel.slope is None:
        return sums
    slope = source.slope.expand(len(own)) if isinstance(source.slope, Tensor) else None
    return F.prelu(sums, straight_through(kernel.slope.float(), slope))


def live_float_sums(op: ops.Weighted, real: Tensor, source: Source, adjustments: Adjustments) -> Tensor:
    """The same in plain float and real units, without moving the running statistics."""
    own = adjustments.on_inputs(op, source.own_weight(op, real.device))
    gain = 1.0 if adjustments.output_gain is None else adjustments.output_gain
    return source.unfolded(linear(op, real, own, source.bias), gain, track=False)


def on_device(values: Any, like: Tensor) -> Any:
    """A kernel's number as it is, or its per-channel array as a tensor."""
    return torch.from_numpy(values).to(like, non_blocking=True) if isinstance(values, np.ndarray) else values
