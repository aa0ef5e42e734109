"""How a parameter's real values become integers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qemu_tidl.fixed.arrays import Array, rounded_away, rows, times_rows


@dataclass(frozen=True)
class Grid:
    """`code = round(value * factor * scale)`, kept within `low..high`. It holds none of the values themselves."""

    scale: Any
    """A number, or an array of one per output channel."""
    low: int
    high: int
    round_add: float | None = None
    """What is added to a magnitude before its fraction is dropped. None rounds halves to the even code."""
    factor: float = 1.0
    """For a target whose files must hold other values than the model's."""
    peak: float | None = None
    """If given, the first value of the largest magnitude is stretched to this magnitude."""
    faint: np.ndarray | None = None
    """The output channels whose first code is `high`, whatever its value."""

    def moved(self, values: np.ndarray) -> np.ndarray:
        """With `factor` and `peak` applied."""
        moved = values if self.factor == 1 else values * self.factor
        return moved if self.peak is None else self.stretched_(moved.copy())

    def codes(self, values: np.ndarray) -> np.ndarray:
        levels = times_rows(self.moved(values), self.scale)
        if self.round_add is None:
            np.rint(levels, out=levels)
        elif self.round_add == 0.5:
            levels = rounded_away(levels)
        else:
            levels = np.copysign(np.floor(np.abs(levels, dtype=np.float64) + self.round_add), levels)
        codes = levels.clip(self.low, self.high, out=levels).astype(values.dtype, order="C", copy=False)
        if self.faint is not None:
            rows(codes)[self.faint, 0] = self.high
        return codes

    def stretched_(self, values: Array) -> Array:
        """In place, on a contiguous array or tensor."""
        flat = values.reshape(-1)
        largest = abs(flat).argmax()[None]
        flat[largest] = ((flat[largest] > 0) * 2 - 1) * self.peak
        return values
