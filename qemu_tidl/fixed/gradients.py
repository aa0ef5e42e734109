"""Rounding on float tensors that hold whole numbers, with straight-through gradients."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

Observer = Callable[[Tensor], None]

_HALF = torch.tensor(0.5)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, values: list[Tensor], slope: float | Tensor) -> Tensor:
        ctx.slope = slope
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.slope, None, None


def straight_through(value: Tensor, source: Tensor | None, slope: float | Tensor = 1.0) -> Tensor:
    """`value` to the bit, with the gradient of `source * slope`.

    The textbook `source + (value - source).detach()` rounds twice and does not return `value`.
    """
    if source is None or not (source.requires_grad and torch.is_grad_enabled()):
        return value
    return _StraightThrough.apply(source, [value], slope)


def _add_half(values: Tensor, gain: float | Tensor, half: float) -> Tensor:
    addend = _HALF if half == 0.5 else _HALF * 2 * half
    if isinstance(gain, Tensor):
        return torch.addcmul(addend if values.is_cpu else values.new_full((), half), values, gain, out=values)
    return torch.add(addend, values, alpha=gain, out=values)


class Mask(Enum):
    """How the backward pass learns which values saturated."""

    OUTPUT = auto()
    """From the output, which costs no memory if the next layer keeps it anyway."""
    BYTES = auto()
    """From an int8 copy of it, for when nothing else keeps it."""
    NONE = auto()
    """Not at all, for a layer that cannot saturate."""


class _Requantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, settings: tuple[Any, ...]) -> Tensor:
        gain, ctx.low, ctx.high, observe, half, mask, ctx.slope = settings
        if gain is None:  # already in levels, and not whole numbers, so that ties do not matter
            values.round_()
        else:
            _add_half(values, gain, half).floor_()
        if observe:
            observe(values)
        ctx.mark_dirty(values.clamp_(ctx.low, ctx.high))
        if mask is not Mask.NONE:
            fits = mask is Mask.BYTES and ctx.low >= -128 and ctx.high <= 127
            ctx.save_for_backward(values.to(torch.int8) if fits else values)
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        has_slope, saved = isinstance(ctx.slope, Tensor) or ctx.slope not in (None, 1), ctx.saved_tensors
        if not saved:
            return gradient * ctx.slope if has_slope else gradient, None
        passed = torch.ops.aten.hardtanh_backward.default(gradient, saved[0].to(gradient.dtype), ctx.low, ctx.high)
        return passed.mul_(ctx.slope) if has_slope else passed, None


def requantize_(
    values: Tensor,
    gain: float | Tensor | None,
    low: int,
    high: int,
    observe: Observer | None = None,
    half: float = 0.5,
    mask: Mask = Mask.OUTPUT,
    gain_in_gradient: bool = True,
) -> Tensor:
    """In place, `floor(values * gain + 1/2)` saturated to `low..high`. Ties go up, unlike `torch.round`.

    `observe` sees the rounded values before they saturate. Values on a limit pass no gradient.
    """
    return _Requantize.apply(values, (gain, low, high, observe, half, mask, gain if gain_in_gradient else None))


def requantize_to_bytes(
    values: Tensor, gain: float | Tensor, low: int, high: int, signed: bool, half: float = 0.5
) -> Tensor:
    """`requantize_` for inference: the result is int8 or uint8, and `values` is used up."""
    _add_half(values, gain, half)
    if low < 0:  # otherwise the cast's truncation is the floor
        values.floor_()
    return to_bytes(values.clamp_(low, high), signed)


def to_bytes(values: Tensor, signed: bool) -> Tensor:
    if signed or not values.is_floating_point():
        return values.to(torch.int8 if signed else torch.uint8)
    return values.to(torch.int16).to(torch.uint8)  # four times faster than torch's direct cast
