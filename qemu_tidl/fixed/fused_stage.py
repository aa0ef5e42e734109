"""Where the int8 kernel's own output stage provably gives the device's integers, it saves four passes.

The kernel computes `sums * gain + bias` in float32 and rounds ties to even; the device computes it exactly and
rounds them up. Both only ever rise with the sums, so they agree everywhere if they step at the same sums.
"""

from dataclasses import dataclass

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


def fused_stage(bias: np.ndarray, multiplier: int, shift: int, output: Format) -> FusedStage | None:
    """None if no nudge will do."""
    if output.bits != 8 or not 0 < multiplier < 1 << 24:
        return None
    gain, steps = multiplier * 0.5**shift, np.arange(output.low, output.high) + 0.5
    levels = bias.astype(np.float64) * gain
    past = np.ceil(steps / gain) * gain - steps  # how far the first sum that rounds up lies past each step
    reach, grid = abs(levels).max() + 1, (multiplier & -multiplier) * 0.5**shift
    if max(reach, 256) <= grid * 2**23:  # every value is a multiple of half the grid that float32 holds exactly
        return _stage(gain, levels + grid / 2 * (grid <= 0.5), output)
    error = _RELATIVE_ERROR * (abs(steps) + reach - output.low)
    least, most = (error - past).max(), (gain - past - error).min()
    return _stage(gain, levels + (least + most) / 2, output) if least < most else None


def _stage(gain: float, levels: np.ndarray, output: Format) -> FusedStage:
    bias = torch.from_numpy(levels).float()
    return FusedStage(bias.new_tensor([gain]), bias, output.signed)
