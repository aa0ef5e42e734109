"""The quantizer of TI's import tool, to the byte. The float32 steps matter: in double, some values differ."""

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.grid import Grid
from qemu_tidl.fixed.rounding import clamp
from qemu_tidl.graph import ops
from qemu_tidl.targets.base import Span
from qemu_tidl.targets.eve.arithmetic import accumulation, top_of
from qemu_tidl.targets.eve.quantizer import Request, smallest_divisor
from qemu_tidl.targets.eve.record import INT32_MAX, Codes, EveRecord

_TINY = 2.0**-126
_MAX_SCALE = 8388607.0


def quantize(request: Request, round_add: int) -> tuple[EveRecord, Grid | None]:
    """The record without its weights' values, and their grid."""
    op, (*_, bias, slope) = request.layer.op, request.statistics
    rounding, bits = round_add / 100, request.weight_bits
    grid = weight_codes = bias_codes = slope_codes = None
    if isinstance(op, ops.Weighted):
        low, high = request.weight_extremes
        if isinstance(op, ops.Conv) and op.in_channels == 1:
            # A second channel of zeros is added, so zero needs a code. With only negative weights TI's has none.
            low, high = min(low, 0.0), max(high, -low / (2**bits - 1))
        grid = weight_grid((low, high), bits, rounding)
        weight_codes = Codes(None, int(256 * grid.scale), -grid.low)
    if bias is not None:
        bias_codes = quantize_bias(bias, request.bias_peak, rounding)
    if slope is not None:
        slopes = weight_grid(request.slope_extremes, bits, rounding)
        slope_codes = Codes(slopes.codes(slope), max(1, int(slopes.scale)), -slopes.low)
    sums = accumulation(op, request.inputs, weight_codes.q if weight_codes else 0)
    reach = round(request.reach * sums.true_scale) or top_of(request.signed) * smallest_divisor(sums.q)
    span = request.accumulator_range(reach)
    return EveRecord(request.signed, span, weight=weight_codes, bias=bias_codes, slope=slope_codes), grid


def weight_grid(extremes: Span, bits: int, rounding: float) -> Grid:
    low, high = extremes[0], max(extremes[1], _TINY)
    if low == high:
        low /= 2
    scale = _scale(bits, float(np.float32(high - low)))
    if scale * 256 < 1:
        raise TidlError(f"its weights span {low:.3g} to {high:.3g}, too wide for TI's scale. Scale them down")
    zero = -int(float(np.float32(low) * np.float32(scale)) + (rounding if low > 0 else -rounding))
    return Grid(scale, -zero, 2**bits - 1 - zero, rounding)


def quantize_bias(bias: np.ndarray, peak: float, rounding: float) -> Codes:
    scale = _scale(15, max(peak, _TINY))
    return Codes(
        Grid(scale, -32768, 32767, rounding).codes(bias).astype(np.float64), clamp(int(256 * scale), 1, INT32_MAX)
    )


def _scale(bits: int, distance: float) -> float:
    # TI's cap lets exactly 2^31 through, which overflows its int32; this one does not.
    scale = float(np.float32(min(2**bits / distance, 2.0**23)))
    return min(scale, _MAX_SCALE) if scale == 2.0**23 else scale
