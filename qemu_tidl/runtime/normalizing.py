"""TIDL-RT's Softmax and LayerNorm, from whole numbers to whole numbers. Neither passes a gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qemu_tidl.fixed.gradients import Number
from qemu_tidl.fixed.routines import estimated
from qemu_tidl.graph import ops


def softmax_codes(op: ops.AxisSoftmax, x: Tensor, odds: Tensor, scale: Number) -> Tensor:
    """Before saturation. `odds` has the exponential for each distance from the maximum."""
    x, axis = x.detach().float(), op.axis + 1
    shares = odds[(x.amax(axis, keepdim=True) - x).round_().int().clamp_(max=len(odds) - 1)]
    total = shares.sum(axis, keepdim=True, dtype=torch.float64).float()
    fraction, exponent = torch.frexp(estimated(total, -1.0, torch) * scale)
    gain = torch.ldexp((fraction * 256).floor_(), exponent - 8)
    # Bytes times a multiplier of 8 bits, plus a half, fit float32.
    levels = (shares.double() if len(odds) > 256 else shares).mul_(gain).add_(0.5).floor_().float()
    return levels.transpose(2, 3) if op.transposes else levels


def softmax_in_lanes(op: ops.AxisSoftmax, x: Tensor, odds: Tensor, lowest: int) -> Tensor:
    """The probabilities of one row in float32, whose sum depends on the order of its terms."""
    count = x.shape[3]
    row = F.pad(x.float().flatten(1), (0, -count % op.lanes if count >= op.lanes else 0), value=lowest)
    shares = odds[(row.amax(1, keepdim=True) - row).long()]
    lanes = sum(shares.split(op.lanes, 1))
    assert isinstance(lanes, Tensor)
    return (shares * (1 / sum(lanes.split(1, 1))))[:, None, None, :count]


def layer_norm_codes(x: Tensor, epsilon: Number, scale: Number, refines: bool) -> Tensor:
    """Before saturation. `epsilon` is in the variance's units here: levels squared, times the row's length squared."""
    x, count = x.detach().float(), x.shape[3]
    wide = x.double()
    total = wide.sum(3, keepdim=True)
    variance = (count * wide.square_().sum(3, keepdim=True) - total.square()).float() + epsilon
    root = estimated(variance.clamp_(min=1e-30), -0.5, torch)
    root = root * (1.5 - 0.5 * variance * root * root) if refines else root
    return (count * x).sub_(total.float()).mul_(scale * root).round_()
