"""The few operations that NumPy and torch spell differently, so that one rule serves files and models.

Nothing here imports torch: a tensor's own methods do the work.
"""

from typing import Any

import numpy as np

Array = Any
"""A NumPy array when read from a file, a torch tensor when it comes from a model."""


def on_host(values: Array) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.numpy(force=True)


def beside(values: Any, other: Array) -> Array:
    """A number or host array in the type and on the device of `other`, without waiting for that device."""
    if isinstance(other, np.ndarray):
        return np.asarray(values, other.dtype)
    return other.new_tensor(values, device="cpu").to(other.device, non_blocking=True)


def double(values: Array) -> Array:
    return values.astype(np.float64) if isinstance(values, np.ndarray) else values.double()


def single(values: Array) -> Array:
    return values.astype(np.float32) if isinstance(values, np.ndarray) else values.float()


def truncated(values: Array) -> Array:
    return np.trunc(values) if isinstance(values, np.ndarray | float | np.floating) else values.trunc()


def rounded_away(values: Array) -> Array:
    """To the nearest whole number, with halves away from zero."""
    # Adding a full half would carry the largest number below one half up to 1.
    almost_half = 0.5 - 2.0 ** (-25 if values.dtype.itemsize == 4 else -54)
    if isinstance(values, np.ndarray | np.floating):
        return np.trunc(values + np.copysign(values.dtype.type(almost_half), values))
    return values.add(values.sign(), alpha=almost_half).trunc_()


def rows(weight: Array) -> Array:
    """One row per output channel."""
    return weight.reshape(len(weight), -1)


def times_rows(weight: Array, factors: np.ndarray) -> Array:
    return weight * beside(factors, weight).reshape(-1, *[1] * (weight.ndim - 1))


def swap_channel_axes(weight: Array, groups: int) -> Array:
    """Between a deconvolution weight as torch and ONNX have it, with input channels first, and ours."""
    grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])
