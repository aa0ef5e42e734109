"""Rounding on float tensors that hold whole numbers, with straight-through gradients.

Under `torch.compile` the gradients are spelled as plain arithmetic, which the compiler fuses.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor

Number = Any
"""A Python number or a tensor. A compiled graph gets tensors, so that it outlives a change of scales."""

_HALF = torch.tensor(0.5)


class Mask(Enum):
    """How the backward pass learns which values saturated."""

    OUTPUT = auto()
    """From the output, which costs no memory if the next layer keeps it anyway."""
    COPY = auto()
    """From a copy of it in small integers, for when nothing else keeps it."""
    NONE = auto()
    """Not at all, for a layer that cannot saturate."""


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *sources: Tensor) -> Tensor:
        value, ctx.slopes, ctx.limits, mask = settings
        if (
            mask is Mask.COPY
            and value.dtype == torch.float32
            and (reach := max(~int(ctx.limits[0]), ctx.limits[1])) < 1 << 15
        ):
            ctx.save_for_backward(value.to(torch.int8 if reach < 128 else torch.int16))
        elif mask is not Mask.NONE:
            ctx.save_for_backward(value)
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (*slopes, last), saved = ctx.slopes, ctx.saved_tensors
        if saved:
            gradient = torch.ops.aten.hardtanh_backward.default(gradient, saved[0], *ctx.limits)
        others = [gradient * slope for slope in slopes]
        if isinstance(last, Tensor) or last != 1:
            gradient = gradient.mul_(last) if saved and not torch.is_grad_enabled() else gradient * last
        return None, *others, gradient


class _Masked(torch.autograd.Function):
    """For the compiler. It would store a mask that is spelled with comparisons, which takes twice as long on a CPU."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Tensor, low: Tensor, high: Tensor) -> Tensor:
        ctx.save_for_backward(value, low, high)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        value, low, high = ctx.saved_tensors
        return gradient * torch.minimum(value - low, high - value).clamp(0, 1), None, None, None


def straight_through(
    value: Tensor, source: Tensor | None, slope: Number = 1.0, limits: Any = None, mask: Mask = Mask.NONE
) -> Tensor:
    """`value` to the bit, with the gradient of `source * slope`. With a mask, values on the `limits` pass none.

    The textbook `source + (value - source).detach()` rounds twice and does not return `value`.
    """
    return value if source is None else straight_through_sum(value, [source], [slope], limits, mask)


def straight_through_sum(
    value: Tensor, sources: Sequence[Tensor], slopes: Sequence[Number], limits: Any, mask: Mask
) -> Tensor:
    """With the gradient of the sum of each source times its slope."""
    if not (torch.is_grad_enabled() and any(source.requires_grad for source in sources)):
        return value
    if not torch.compiler.is_compiling():
        return _StraightThrough.apply((value.detach(), slopes, limits, mask), *sources)
    zero: Any = sum((source - source.detach()) * slope for source, slope in zip(sources, slopes, strict=True))
    if mask is Mask.NONE:
        return value + zero.to(value.dtype)
    return _Masked.apply(zero, value, *limits)


def scaled(values: Tensor, gain: Number, offset: Number, out: Tensor | None = None) -> Tensor:
    """`values * gain + offset`, in one pass."""
    if torch.compiler.is_compiling():
        return values * gain + offset
    if not isinstance(offset, Tensor):
        if isinstance(gain, Tensor) and not values.is_cpu:  # a GPU's `addcmul` takes no number that lies on the CPU
            offset = values.new_full((), offset)
        else:
            offset = _HALF if offset == 0.5 else torch.from_numpy(np.array(offset, np.float64))
    if isinstance(gain, Tensor):
        return torch.addcmul(offset, values, gain, out=out)
    return torch.add(offset, values, alpha=gain, out=out)


def rounded_(values: Tensor, gain: Number | None, offset: Number = 0.5) -> Tensor:
    """`floor(values * gain + offset)`, without gradients. Ties go up, unlike `torch.round`'s. It overwrites `values`.

    Without a gain, the values are in levels already and no whole numbers, so that ties do not matter.
    """
    if gain is None:
        return values.detach().round() if torch.compiler.is_compiling() else values.detach().round_()
    return scaled(values := values.detach(), gain, offset, values).floor_()


def requantize_to_bytes(values: Tensor, gain: Number, low: int, high: int, signed: bool, half: float = 0.5) -> Tensor:
    """`rounded_` for inference, saturated to `low..high`. The result is int8 or uint8."""
    scaled(values, gain, half, values)
    if low < 0:  # otherwise the cast's truncation is the floor
        values.floor_()
    return to_bytes(values.clamp_(low, high), signed)


def to_bytes(values: Tensor, signed: bool) -> Tensor:
    if signed or not values.is_floating_point():
        return values.to(torch.int8 if signed else torch.uint8)
    return values.to(torch.int16).to(torch.uint8)  # four times faster than torch's direct cast
