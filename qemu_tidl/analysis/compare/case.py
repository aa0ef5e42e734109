"""What the tests for a cause get to look at."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qemu_tidl.analysis.compare.results import MAP_SIDE, Difference
from qemu_tidl.targets.dumps import Family


@dataclass(frozen=True)
class Case:
    """A tensor where an error starts."""

    expected: np.ndarray
    actual: np.ndarray
    side: str
    """The letter of the side that holds `actual`."""
    family: Family
    is_input: bool = False
    zero_point: int = 0

    @cached_property
    def wrong(self) -> np.ndarray:
        return self.expected != self.actual

    @cached_property
    def error(self) -> np.ndarray:
        return subtract(self.actual, self.expected)

    @cached_property
    def largest(self) -> float:
        return float(np.abs(self.error).max())

    @cached_property
    def step(self) -> float:
        """One level. Real values of unknown scale show theirs as the gap between neighbouring values."""
        if "f" not in self.expected.dtype.kind or "f" not in self.actual.dtype.kind:
            return 1.0
        values = np.unique(self.expected)
        return 1.001 * max(float(np.diff(values).min()) if len(values) > 16 else 0.0, 1e-5 * np.abs(values).max())

    @cached_property
    def unclipped(self) -> np.ndarray:
        """Where neither side is at an end of its range, so that no ReLU or saturation hides a change."""
        return inside(self.expected) & inside(self.actual)


def inside(values: np.ndarray) -> np.ndarray:
    return (values > values.min()) & (values < values.max())


def median(values: np.ndarray) -> float:
    """Always one of the values, where NumPy's may lie between two."""
    return float(np.partition(values, len(values) // 2)[len(values) // 2])


def subtract(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    wide = np.int16 if first.itemsize == second.itemsize == 1 else np.float64
    return np.subtract(first, second, dtype=wide)


def difference(first: np.ndarray, second: np.ndarray) -> Difference:
    error = np.abs(subtract(first, second))
    plane = error.max(0) if min(error.shape[1:]) > 1 else error.reshape(1, -1)
    for axis, length in enumerate(plane.shape):
        plane = np.maximum.reduceat(plane, np.arange(0, length, -(-length // MAP_SIDE)), axis)
    plane = np.minimum(plane, np.finfo(np.float32).max).astype(np.float32)
    return Difference(int(np.count_nonzero(error)), error.size, float(error.max()), float(error.mean()), plane)
