"""Rounding on float tensors that hold whole numbers, with straight-through gradients."""

from collections.abc import Callable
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
    if isinstance(gain, Tensor):
        return torch.addcmul(values.new_full((), half), values, gain, out=values)
    return torch.add(_HALF if half == 0.5 else _HALF * 2 * half, values, alpha=gain, out=values)


class _Requantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, gain: float | Tensor, low: int, high: int, observe: Observer | None, half: float
    ) -> Tensor:
        _add_half(values, gain, half).floor_()
        if observe:
            observe(values)
        ctx.mark_dirty(values.clamp_(low, high))
        # The next layer keeps the output anyway, so it serves as the mask at no cost in memory.
        ctx.save_for_backward(values)
        ctx.gain, ctx.low, ctx.high = gain, low, high
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None, None]:
        passed = torch.ops.aten.hardtanh_backward(gradient, ctx.saved_tensors[0], ctx.low, ctx.high)
        if isinstance(ctx.gain, Tensor) or ctx.gain != 1:
            passed.mul_(ctx.gain)
        return passed, None, None, None, None, None


def requantize_(
    values: Tensor, gain: float | Tensor, low: int, high: int, observe: Observer | None = None, half: float = 0.5
) -> Tensor:
    """In place, `floor(values * gain + 1/2)` saturated to `low..high`. Ties go up, unlike `torch.round`.

    `observe` sees the rounded values before they saturate. Values on a limit pass no gradient.
    """
    return _Requantize.apply(values, gain, low, high, observe, half)


def requantize_to_bytes(
    values: Tensor, gain: float | Tensor, low: int, high: int, signed: bool, half: float = 0.5
) -> Tensor:
    """`requantize_` for inference: the result is int8 or uint8, and `values` is used up."""
    _add_half(values, gain, half)
    if low < 0:  # otherwise the cast's truncation is the floor
        values.floor_()
    values.clamp_(low, high)
    # torch casts float to uint8 four times slower than to int16.
    return values.to(torch.int8) if signed else values.to(torch.int16).to(torch.uint8)
