"""TIDL-RT's float32 routines."""

from typing import Any

import numpy as np

from qemu_tidl.fixed.arrays import Array

LOG2_E, LN_2 = 1.44269504090, 0.693147180559945

_ESTIMATE_READS, _ESTIMATE_BITS = -(1 << 15), 9


def exponential(values: np.ndarray) -> np.ndarray:
    """TI's own, which is up to 0.24% off."""
    exponent = values * LOG2_E
    whole = np.trunc(exponent)
    rest = (exponent - whole) * LN_2
    square = rest * rest
    series = 1 + rest + square * 0.5 + square * rest * 0.1666667 + square * square * 0.0416667
    power = np.ldexp(series, whole.clip(-17, 15).astype(np.int32))
    return np.where(whole < -16, 0, np.where(whole > 14, np.finfo(np.float32).max, power))


def estimated(values: Array, power: float, library: Any = np) -> Array:
    """The processor's estimate of the power -1 or -0.5. `library` is NumPy or torch, whichever `values` belongs to.

    This is what the C66x gives. No model of the C7x's own instruction was at hand.
    """
    read = (values.view(library.int32) & _ESTIMATE_READS).view(library.float32)
    fraction, exponent = library.frexp(library.asarray(read, dtype=library.float64) ** power)
    rounded = library.asarray((fraction * (1 << _ESTIMATE_BITS)).round(), dtype=library.float32)
    return library.ldexp(rounded, exponent - _ESTIMATE_BITS)
