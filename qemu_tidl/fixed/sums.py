"""Sums of products of integers, exact on float routines.

A direct or GEMM routine in float32 is exact, in any order of summation, while no partial sum reaches 2^24.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.gradients import straight_through

FLOAT32_EXACT = 1 << 24

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""A map such as a convolution: (input, weight with output channels first, bias) to accumulators."""


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def centred(values: Tensor, format: Format, dtype: torch.dtype = torch.float32) -> Tensor:
    """The integers less their zero point, as floats."""
    values = values.to(dtype)
    return values - format.zero_point if format.zero_point else values


def partial_sum_bound(weight: Tensor, format: Format) -> float:
    """The largest magnitude that any partial sum of any output channel can reach."""
    rows = weight.detach().reshape(len(weight), -1)
    total = rows.abs().sum(1)
    if total.max() >= FLOAT32_EXACT / 2:  # float32 may have rounded
        rows = rows.double()
        total = rows.abs().sum(1)
    if format.low == format.zero_point:  # inputs of one sign: positive and negative weights never add up
        total = (total + rows.sum(1).abs()) / 2
    return float(total.max()) * format.peak


def float32_is_trusted(device: torch.device) -> bool:
    """Whether float32 routines multiply and add plainly, under the settings now in force.

    cuDNN may pick TF32, Winograd or FFT, and no setting rules them all out, so CUDA is never trusted.
    """
    mkldnn = torch.backends.mkldnn
    settings = (mkldnn.enabled, mkldnn.conv.fp32_precision, mkldnn.matmul.fp32_precision)  # type: ignore[attr-defined]
    return device.type == "cpu" and _float32_passes(settings)


@cache
def _float32_passes(settings: tuple[bool, str, str]) -> bool:
    if {"bf16", "tf32"} & set(settings):
        return False
    # A batch of 16 is where torch turns to NNPACK's Winograd routine if it has no oneDNN.
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(0, 256, (16, 16, 12, 12), generator=generator, device="cpu").float()
    weight = torch.randint(-399, 400, (16, 16, 3, 3), generator=generator, device="cpu").float()
    with without_autocast(x.device):
        return torch.equal(F.conv2d(x, weight).double(), F.conv2d(x.double(), weight.double()))


def split(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """`weight = high * 2^bits + low`, with `low` centred on zero and carrying the whole gradient."""
    high = (weight.detach() * 2.0**-bits).round_()
    return high, weight - high * 2.0**bits


class FloatSum:
    """Exact, differentiable accumulators on any device: in float32, in two float32 parts, or in float64."""

    def __init__(self, linear: Linear, weight: Tensor, format: Format) -> None:
        self._linear, self._format, self._weight = linear, format, weight
        self._parts: list[Tensor] = []
        self._bits, self._bound = 0, 0.0
        if weight.device.type == "cpu":
            self._parts, self._bound = [weight], partial_sum_bound(weight, format)
        if self._bound >= FLOAT32_EXACT:
            self._bits = int(weight.detach().abs().max()).bit_length() // 2 + 1
            self._parts = list(split(weight, self._bits))
            self._bound = max(partial_sum_bound(part, format) for part in self._parts)

    def __call__(self, values: Tensor, bias: Tensor | None, bias_peak: float, wide: bool) -> Tensor:
        """Accumulators that are exact below 2^24 and, if `wide`, beyond."""
        if self._bound + bias_peak >= FLOAT32_EXACT or not float32_is_trusted(values.device):
            x = centred(values, self._format, torch.float64)
            sums = self._linear(x, self._weight.double(), None if bias is None else bias.double())
            # Even a transform-based routine stays far within half a unit in float64.
            return straight_through(sums.detach().round(), sums)
        x = centred(values, self._format)
        sums = self._linear(x, self._parts[-1], None if bias is None else bias.float())
        if len(self._parts) == 1:
            return sums
        high = self._linear(x, self._parts[0], None)
        return (sums.double() if wide else sums).add_(high, alpha=2.0**self._bits)
