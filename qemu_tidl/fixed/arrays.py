"""The few operations that NumPy and torch spell differently, so that one rule serves files and models.

Importing this does not import torch.
"""

from typing import Any

import numpy as np

Array = Any
"""A NumPy array or a torch tensor."""

_HANDY_SIZE = 1 << 15  # beyond this, torch's threads win


def handy(*tensors: Any) -> tuple[Array, ...]:
    """Without gradients; and small tensors on the CPU as NumPy views, whose calls cost a third of torch's."""
    if all(x is None or (x.is_cpu and x.numel() <= _HANDY_SIZE and x.itemsize >= 4) for x in tensors):  # no bfloat16
        return tuple(None if tensor is None else tensor.numpy(force=True) for tensor in tensors)
    return tuple(None if tensor is None else tensor.detach() for tensor in tensors)


def on_host(values: Array) -> Any:
    return values if isinstance(values, np.ndarray | np.generic) else values.numpy(force=True)


def beside(values: Any, other: Array) -> Array:
    """An array in the type and on the device of `other`, without waiting for that device."""
    if isinstance(other, np.ndarray):
        return np.asarray(values, other.dtype)
    import torch

    return torch.as_tensor(values).to(other, non_blocking=True)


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
    return values.abs().add_(almost_half).floor_().copysign_(values)  # trunc takes ten times as long as floor


def rounded_within_(values: Array, low: int, high: int) -> Array:
    """In place, to the nearest whole number with halves to the even one, and then within `low..high`."""
    return clipped_(np.rint(values, out=values) if isinstance(values, np.ndarray) else values.round_(), low, high)


def clipped_(values: Array, low: float, high: float) -> Array:
    if isinstance(values, np.ndarray):
        return np.minimum(np.maximum(values, low, out=values), high, out=values)
    return values.clamp_(low, high)


def extremes(values: Array) -> tuple[Array, Array]:
    return (values.min(), values.max()) if isinstance(values, np.ndarray) else (values.amin(), values.amax())


def rows(weight: Array) -> Array:
    """One row per output channel."""
    return weight.reshape(len(weight), -1)


def times_rows(weight: Array, factors: np.ndarray) -> Array:
    return weight * beside(factors, weight).reshape(-1, *[1] * (weight.ndim - 1))


def swap_channel_axes(weight: Array, groups: int) -> Array:
    """Between a deconvolution weight as torch and ONNX have it, with input channels first, and ours."""
    grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])
