"""Where the int8 routine's own output stage provably gives the device's integers, it saves four passes.

The routine computes `sums * gain + bias` in float32 and rounds ties to even; the device computes it exactly and
rounds them up. Both only ever rise with the sums, so they agree everywhere if they step at the same sums.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qemu_tidl.fixed.format import Format

_RELATIVE_ERROR = 3 * 2.0**-24  # of three float32 roundings, in any order


@dataclass(frozen=True)
class FusedStage:
    gain: Tensor
    bias: Tensor
    """In output levels, and nudged so that no sum lies within float32's error of a step."""
    signed: bool


def fused_stage(bias: np.ndarray, multiplier: Any, shift: Any, output: Format) -> FusedStage | None:
    """From one multiplier and shift, or one of each per channel. None if no nudge will do."""
    multiplier, shift = np.atleast_1d(multiplier, shift)
    if output.bits != 8 or not 0 < multiplier.min() <= multiplier.max() < 1 << 24:
        return None
    gain, grid = multiplier * 0.5**shift, (multiplier & -multiplier) * 0.5**shift
    levels = bias.astype(np.float64) * gain
    reach = abs(levels).reshape(len(gain), -1).max(1) + 1
    # Where every value is a multiple of half the grid that float32 holds exactly, that half breaks the ties.
    nudge, rounds = grid / 2 * (grid <= 0.5), np.maximum(reach, 256) > grid * 2**23
    steps, spacing = np.arange(output.low, output.high) + 0.5, gain[rounds, None]
    past = np.ceil(steps / spacing) * spacing - steps  # how far the first sum that rounds up lies past each step
    error = _RELATIVE_ERROR * (abs(steps) + reach[rounds, None] - output.low)
    least, most = (error - past).max(1), (spacing - past - error).min(1)
    if (least >= most).any():
        return None
    nudge[rounds] = (least + most) / 2
    return FusedStage(torch.from_numpy(gain).float(), torch.from_numpy(levels + nudge).float(), output.signed)
