"""Small helpers on arrays. Importing this does not import torch."""

from typing import Any

import numpy as np

Array = Any
"""A NumPy array or a torch tensor."""


def almost_half(itemsize: int) -> float:
    """What rounding adds to a float of this many bytes. A full half would carry the number just below it up to 1."""
    return 0.5 - 2.0 ** (-25 if itemsize == 4 else -54)


def rounded_away(values: Array) -> Array:
    """To the nearest whole number, with halves away from zero."""
    half = almost_half(values.dtype.itemsize)
    if isinstance(values, np.ndarray | np.floating):
        return np.trunc(values + np.copysign(values.dtype.type(half), values))
    return values.abs().add_(half).floor_().copysign_(values)  # trunc takes ten times as long as floor


def rows(weight: Array) -> Array:
    """One row per output channel."""
    return weight.reshape(len(weight), -1)


def times_rows(weight: np.ndarray, factors: Any) -> np.ndarray:
    """By one factor, or by one per output channel, in the weight's own precision."""
    return weight * np.asarray(factors, weight.dtype).reshape(-1, *[1] * (weight.ndim - 1))


def swap_channel_axes(weight: Array, groups: int) -> Array:
    """Between a deconvolution weight as torch and ONNX have it, with input channels first, and ours."""
    grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])
