"""An 8-bit output stage in int32, for multipliers whose products outgrow float32. It is faster than float64."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.sums import FLOAT32_EXACT


@dataclass(frozen=True)
class Int32Stage:
    """`((sums + bias) * multiplier + half) >> shift`, saturated by first keeping the sums within `lowest..highest`."""

    lowest: Tensor
    highest: Tensor
    multiplier: Tensor
    addend: Tensor
    shift: Tensor
    dtype: torch.dtype
    wide: bool
    """Whether sums beyond 2^24 can escape saturation."""

    def __call__(self, sums: Tensor) -> Tensor:
        """`sums` holds no bias, and stays below 2^31."""
        values = sums.int()
        torch.addcmul(self.addend, values.clamp_(self.lowest, self.highest), self.multiplier, out=values)
        return values.bitwise_right_shift_(self.shift).to(self.dtype)


def int32_stage(bias: np.ndarray, multiplier: np.ndarray, shift: np.ndarray, output: Format) -> Int32Stage | None:
    """From one value per channel. None unless every step fits 32 bits, and every level can be reached."""
    if output.bits != 8 or shift.max() > 23 or (multiplier > 1 << shift).any():
        return None
    addend = bias.astype(np.int64) * multiplier + (1 << shift) // 2
    lowest = -((addend - (output.low << shift)) // multiplier)
    highest = (((output.high + 1) << shift) - 1 - addend) // multiplier
    reach = np.maximum(abs(lowest), abs(highest))
    if max(abs(addend).max(), (reach * multiplier).max()) >= 2**31:
        return None
    parts = (torch.from_numpy(part).int().view(-1, 1, 1) for part in (lowest, highest, multiplier, addend, shift))
    return Int32Stage(*parts, dtype=torch.int8 if output.signed else torch.uint8, wide=reach.max() >= FLOAT32_EXACT)  # type: ignore[misc, arg-type]
