"""The quantizer of TI's import tool, to the byte. The float32 steps matter: in double, some values differ."""

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.arrays import Array, clipped_, double, single, truncated
from qemu_tidl.fixed.rounding import clamp
from qemu_tidl.graph import ops
from qemu_tidl.targets.base import Span
from qemu_tidl.targets.eve.arithmetic import accumulation, top_of
from qemu_tidl.targets.eve.quantizer import Request, smallest_divisor
from qemu_tidl.targets.eve.record import INT32_MAX, Codes, EveRecord

_TINY = 2.0**-126
_MAX_SCALE = 8388607.0


def quantize(request: Request, round_add: int) -> EveRecord:
    op, (weight, bias, slope) = request.layer.op, request.parameters
    rounding, bits = round_add / 100, request.weight_bits
    weight_codes = bias_codes = slope_codes = None
    if weight is not None:
        low, high = request.extremes("weight")
        if isinstance(op, ops.Conv) and op.in_channels == 1:
            # A second channel of zeros is added, so zero needs a code. With only negative weights TI's has none.
            low, high = min(low, 0.0), max(high, -low / (2**bits - 1))
        weight_codes = quantize_weight(weight, (low, high), bits, rounding)
    if bias is not None:
        bias_codes = quantize_bias(bias, max(map(abs, request.extremes("bias"))), rounding)
    if slope is not None:
        codes = quantize_weight(slope, request.extremes("slope"), bits, rounding)
        slope_codes = Codes(codes.values, max(1, codes.q // 256), codes.zero)
    sums = accumulation(op, request.inputs, weight_codes.q if weight_codes else 0)
    reach = round(request.reach * sums.true_scale) or top_of(request.signed) * smallest_divisor(sums.q)
    return EveRecord(
        request.signed, request.accumulator_range(reach), weight=weight_codes, bias=bias_codes, slope=slope_codes
    )


def quantize_weight(weight: Array, extremes: Span, bits: int, rounding: float) -> Codes:
    low, high = extremes[0], max(extremes[1], _TINY)
    if low == high:
        low /= 2
    scale = _scale(bits, float(np.float32(high - low)))
    if scale * 256 < 1:
        raise TidlError(f"its weights span {low:.3g} to {high:.3g}, too wide for TI's scale. Scale them down")
    zero = -int(float(np.float32(low) * np.float32(scale)) + (rounding if low > 0 else -rounding))
    values = clipped_(_rounded(weight, scale, rounding), -zero, 2**bits - 1 - zero)
    return Codes(single(values), int(256 * scale), zero)


def quantize_bias(bias: Array, peak: float, rounding: float) -> Codes:
    scale = _scale(15, max(peak, _TINY))
    return Codes(clipped_(_rounded(bias, scale, rounding), -32768, 32767), clamp(int(256 * scale), 1, INT32_MAX))


def _scale(bits: int, distance: float) -> float:
    # TI's cap lets exactly 2^31 through, which overflows its int32; this one does not.
    scale = float(np.float32(min(2**bits / distance, 2.0**23)))
    return min(scale, _MAX_SCALE) if scale == 2.0**23 else scale


def _rounded(values: Array, scale: float, rounding: float) -> Array:
    return truncated(abs(double(values * scale)) + rounding) * ((values > 0) * 2 - 1)
