"""Learned rounding: round each weight so that it cancels the error of those rounded before it.

This is the closed-form method of GPTQ (Frantar et al., 2022), on the covariance of the layer's inputs.
"""

from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from qemu_tidl.engine.fixed_tensor import FixedTensor
from qemu_tidl.graph import ops
from qemu_tidl.targets.base import Formula

_MAX_FAN_IN = 5000  # the covariance grows with its square
_DAMPING = 0.02
_BLOCK = 64


def is_learnable(op: ops.Op) -> bool:
    return isinstance(op, ops.Conv | ops.Dense) and 1 < prod(op.weight_shape[1:]) <= _MAX_FAN_IN


def weight_shift(op: ops.Op, weight: Tensor, formula: Formula, x: FixedTensor) -> Tensor:
    """What to add to `weight` so that it rounds to better integers on the same grid, given sample inputs."""
    groups = op.groups if isinstance(op, ops.Conv) else 1
    patches = _patches(op, x, groups)
    if patches.shape[2] > 16 * patches.shape[1]:  # with so few samples the covariance says too little
        return torch.zeros_like(weight)
    scale = torch.as_tensor(formula.accumulator_scale * x.format.true_scale).to(weight).reshape(-1, 1)
    wanted, nearest = weight.flatten(1) * scale, torch.as_tensor(formula.weight).to(weight).flatten(1)
    # The extremes define the grid, so they stay and nothing may pass them. Zeros stay for their speed.
    if len(scale) > 1:
        high = wanted.abs().amax(1, keepdim=True)
        low = -high
    else:
        low, high = wanted.amin(), wanted.amax()
    held = (wanted == low) | (wanted == high) | (wanted == 0)
    lowest, highest = torch.where(held, nearest, low.ceil()), torch.where(held, nearest, high.floor())

    covariance = patches.mT @ patches
    diagonal = covariance.diagonal(dim1=1, dim2=2)
    order = diagonal.mean(0).argsort(descending=True)
    diagonal += _DAMPING * max(1, patches.shape[2] / patches.shape[1]) * diagonal.mean(1, keepdim=True) + 1e-3
    wanted, lowest, highest = (part.unflatten(0, (groups, -1))[..., order] for part in (wanted, lowest, highest))
    factor = torch.linalg.cholesky(covariance[:, order][..., order].flip(1, 2)).flip(1, 2)
    integers = _round_in_turn(wanted, lowest, highest, factor)[..., order.argsort()].flatten(0, 1)
    return (integers / scale - weight.flatten(1)).masked_fill_(held, 0).view(weight.shape)


def _patches(op: ops.Op, inputs: FixedTensor, groups: int) -> Tensor:
    """groups x samples x fan-in: the inputs at a fixed random choice of output positions, less their mean."""
    x = inputs.values
    if isinstance(op, ops.Conv):
        window = op.window
        x = F.pad(x, window.borders((x.shape[2], x.shape[3])), value=inputs.format.zero_point)
        for axis in (0, 1):
            x = x.unfold(2 + axis, window.extent[axis], window.stride[axis])
        x = x[..., :: window.dilation[0], :: window.dilation[1]].permute(0, 2, 3, 1, 4, 5)
        total = x.shape[:3].numel()
        count = min(total, max(4096, 2 * x.shape[3:].numel() // groups))
        chosen = torch.randperm(total, generator=torch.Generator().manual_seed(0))[:count].to(x.device)
        x = x[chosen // x.shape[1:3].numel(), chosen // x.shape[2] % x.shape[1], chosen % x.shape[2]]
    patches = x.reshape(len(x), groups, -1).float().transpose(0, 1)
    return patches - patches.mean(1, keepdim=True)


def _round_in_turn(wanted: Tensor, lowest: Tensor, highest: Tensor, factor: Tensor) -> Tensor:
    """Minimize `|(wanted - integers) @ factor|` column by column, for an upper triangular `factor`."""
    feedback = factor / factor.diagonal(dim1=1, dim2=2)[:, None]
    wanted, lowest, highest = (part.mT.contiguous() for part in (wanted, lowest, highest))
    errors = torch.zeros_like(wanted)
    for start in range(0, wanted.shape[1], _BLOCK):
        block = slice(start, start + _BLOCK)
        aims = wanted[:, block] + feedback[:, :start, block].mT @ errors[:, :start]
        for offset in range(aims.shape[1]):
            column = start + offset
            errors[:, column] = wanted[:, column] - aims[:, offset].round().clamp_(
                lowest[:, column], highest[:, column]
            )
            aims.addcmul_(feedback[:, column, block, None], errors[:, column, None])
    return (wanted - errors).round().mT
