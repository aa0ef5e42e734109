"""Learned rounding: fit a layer's integers to the float model's sums, given the inputs that the device gives it.

The weights first move to take out what they can of earlier layers' errors. Then each is rounded so that it cancels the
error of those before it, which is the closed-form method of GPTQ (Frantar et al., 2022).
"""

from math import prod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qemu_tidl.engine.fixed_tensor import FixedTensor
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.targets.base import Formula

_MAX_FAN_IN = 5000  # the covariance grows with its square
_DAMPING = 0.05
_RIDGE = 3.0
"""How firmly the weights stay the float model's, in inputs per sample: more inputs are more easily overfitted."""
_CLIPS = 17
"""How many ends are tried, from the extreme weight down to a quarter of it."""
_LEAST_IMPORTANCE = 0.2
_SAMPLES = 1 << 15
_PATCH_VALUES = 1 << 26
_CUT_OFF_SHARE = 0.03
_BLOCK = 64


def is_learnable(op: ops.Op, formula: Formula) -> bool:
    """Weights that vanish beside their bias are let be: training could not undo a shift larger than they are."""
    fits = isinstance(op, ops.Conv | ops.Dense) and 1 < prod(op.weight_shape[1:]) <= _MAX_FAN_IN
    return fits and abs(formula.weight).max() > 2


class Codes:
    """The integers that a layer's weights may take without moving its grid. All its tensors have a row per channel.

    The extremes define the grid, so they stay and nothing may pass them. Zeros stay for their speed.
    """

    def __init__(self, weight: Tensor, formula: Formula, input_step: float) -> None:
        self.scale = torch.as_tensor(formula.accumulator_scale * input_step).to(weight).reshape(-1, 1)
        self._weight, self.nearest = weight.flatten(1), torch.as_tensor(formula.weight).to(weight).flatten(1)
        rows, self._held = self._weight, self._weight == 0
        if len(self.scale) > 1:
            (self._high, at), top = rows.abs().max(1, keepdim=True), self.nearest.abs().amax(1, keepdim=True)
            self._low, bottom = -self._high, -top
            self._held.scatter_(1, at, True)
        else:
            (self._low, self._high), (bottom, top) = rows.aminmax(), self.nearest.aminmax()
            self._held.view(-1)[torch.stack([rows.argmin(), rows.argmax()])] = True
        self.lowest, self.highest = self.nearest.where(self._held, bottom), self.nearest.where(self._held, top)

    def weights(self, integers: Tensor) -> Tensor:
        """Those that round to these integers."""
        return self._weight.where(self._held, (integers / self.scale).clamp(self._low, self._high))


class Fit:
    """One layer's inputs at a fixed random choice of output positions, and what the float model sums there."""

    def __init__(self, layer: Layer, weight: Tensor, x: FixedTensor, sums: Tensor) -> None:
        op = layer.op
        self._groups, self._step = op.groups if isinstance(op, ops.Conv) else 1, x.format.true_scale
        patches, wanted = _sampled(layer, x, sums, self._groups)
        _, count, fan_in = patches.shape
        self.is_known = fan_in <= 16 * count  # with fewer samples the covariance says too little
        self.aim = weight.flatten(1)
        """The best weights before rounding."""
        if self.is_known:
            self._covariance = patches.mT @ patches
            diagonal = self._covariance.diagonal(dim1=1, dim2=2)
            self._energy, mean = diagonal.clone(), diagonal.mean(1, keepdim=True)
            diagonal += _DAMPING * max(1, fan_in / count) * mean + 1e-3
            missing = wanted / self._step - patches @ self.aim.unflatten(0, (self._groups, -1)).mT
            ridge = self._covariance + torch.diag_embed(_RIDGE * fan_in / count * mean.expand(-1, fan_in))
            change = torch.cholesky_solve(patches.mT @ missing, torch.linalg.cholesky(ridge))
            self.aim = (self.aim + change.mT.flatten(0, 1)).masked_fill_(self.aim == 0, 0)

    def clipped(self, formula: Formula, importance: Tensor, is_symmetric: bool) -> Tensor:
        """`aim` within the ends that give the least error, given how much each output channel matters.

        With few levels, finer steps for most weights are worth cutting off a few. A step per channel needs no such cut.
        """
        (low, high), lowest, highest = map(float, self.aim.aminmax()), formula.weight.min(), formula.weight.max()
        if not (self.is_known and low < 0 < high and np.ndim(formula.accumulator_scale) == 0):
            return self.aim
        importance = importance + _LEAST_IMPORTANCE * importance.mean()
        costs = self._energy.repeat_interleave(len(self.aim) // self._groups, 0) * importance[:, None]
        shares = 2 ** -torch.linspace(0, 2, _CLIPS, device=costs.device)
        is_far = (self.aim < low * shares[-1]) | (self.aim > high * shares[-1])
        far, far_costs = self.aim[is_far], costs[is_far]
        if is_symmetric:
            reach = max(-low, high) * shares
            lows, highs, levels = -reach, reach, 2 * max(-lowest, highest)
        else:
            lows, highs, levels = (low * shares)[:, None], (high * shares)[None], highest - lowest
        below, above = ((x.clamp(min=0).square() @ far_costs) for x in (lows[..., None] - far, far - highs[..., None]))
        errors = below + above + costs.sum() * ((highs - lows) / float(levels)).square() / 12
        lows, highs = (x.expand_as(errors).flatten()[errors.argmin()] for x in (lows, highs))
        return self.aim.clamp(lows, highs)

    def rounded(self, codes: Codes) -> Tensor:
        """Integers."""
        if not self.is_known:
            return codes.nearest
        order = self._energy.mean(0).argsort(descending=True)
        parts = (self.aim * codes.scale, codes.lowest, codes.highest)
        wanted, lowest, highest = (part.unflatten(0, (self._groups, -1))[..., order] for part in parts)
        factor = torch.linalg.cholesky(self._covariance[:, order][..., order].flip(1, 2)).flip(1, 2)
        return _round_in_turn(wanted, lowest, highest, factor)[..., order.argsort()].flatten(0, 1)


def _sampled(layer: Layer, inputs: FixedTensor, sums: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """groups x samples x fan-in, and groups x samples x channels; each less its mean."""
    op, x = layer.op, inputs.values
    if isinstance(op, ops.Conv):
        window = op.window
        x = F.pad(x, window.borders((x.shape[2], x.shape[3])), value=inputs.format.zero_point)
        for axis in (0, 1):
            x = x.unfold(2 + axis, window.extent[axis], window.stride[axis])
        x = x[..., :: window.dilation[0], :: window.dilation[1]].permute(0, 2, 3, 1, 4, 5)
        total, fan_in = x.shape[:3].numel(), x.shape[3:].numel() // groups
        count = min(total, max(4096, min(_SAMPLES, 32 * fan_in, _PATCH_VALUES // (fan_in * groups)), 2 * fan_in))
        chosen = torch.randperm(total, generator=torch.Generator().manual_seed(0))[:count].to(x.device)
        at = chosen // x.shape[1:3].numel(), chosen // x.shape[2] % x.shape[1], chosen % x.shape[2]
        x, sums = x[at], sums.permute(0, 2, 3, 1)[at]
    patches, wanted = (part.reshape(len(x), groups, -1).float().transpose(0, 1) for part in (x, sums))
    shares = torch.ones_like(wanted[..., :1])
    if wanted.shape[2] == 1:  # a channel with inputs of its own need not fit where its activation cuts it off
        (floor, cap), margin = layer.activation.bounds, wanted.std(1, keepdim=True) / 4
        shares.masked_fill_((wanted < floor - margin) | (wanted > cap + margin), _CUT_OFF_SHARE)
    patches, wanted = (
        part - (part * shares).sum(1, keepdim=True) / shares.sum(1, keepdim=True) for part in (patches, wanted)
    )
    return patches.mul_(shares.sqrt()), wanted.mul_(shares.sqrt())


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
