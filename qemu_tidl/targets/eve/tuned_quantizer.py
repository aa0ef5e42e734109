"""A quantizer that picks scales under which the device's own roundings are harmless.

TI's tool fixes the weight scale first and accepts whatever multiplier and bias factor follow. This one picks
the output's Q and a whole multiplier first, then the finest weight scale that makes them agree.

Its ranges are whole multiples of the top level. TI's files leave a few ways of rounding the output's Q open,
and on such ranges they coincide.
"""

from math import ceil, floor, inf

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.grid import Grid
from qemu_tidl.fixed.rounding import clamp
from qemu_tidl.graph import ops
from qemu_tidl.targets.base import Span
from qemu_tidl.targets.eve.arithmetic import SHIFT, accumulation, bias_factor, multiplier_for, q_of, top_of
from qemu_tidl.targets.eve.quantizer import Request, q_for, smallest_divisor
from qemu_tidl.targets.eve.record import INT32_MAX, MAX_BIAS_FACTOR, MAX_Q, Codes, EveRecord

# Range history moves the multiplier off its exact value, by up to 1 / (2 * multiplier).
_MIN_MULTIPLIER = 16
# Flooring biasQ can nearly double the factor that was aimed at; it cannot when biasQ is large.
_USUAL_BIAS_FACTOR = MAX_BIAS_FACTOR // 2
_LARGE_BIAS_FACTOR = MAX_BIAS_FACTOR * 49 // 50
_BIAS_STEPS_PER_LEVEL = 32
_ROOMY_Q = MAX_Q * 49 // 50  # each Concat behind a layer raises Q by 0.4%
# Below this, rounding the divisor down would cost few-bit weights too many of their levels.
_COARSE_DIVISOR = 32


def quantize(request: Request) -> tuple[EveRecord, Grid | None]:
    """The record without its weights' values, and their grid."""
    if not isinstance(request.layer.op, ops.Weighted):
        return _unweighted(request), None
    *_, bias, slope = request.statistics
    top, input_format = top_of(request.signed), request.inputs[0].format
    input_q, finest = q_of(input_format), _finest_weight_q(request)
    output_q = min(q_for(top, request.reach), _ROOMY_Q)
    divisor = _whole_divisor(input_q * finest / (256 * output_q))
    # Where the divisor was rounded up, the output gives up levels so that the weights still fit.
    output_q = clamp(floor(input_q * finest / (256 * divisor) + 1e-6), 1, output_q)
    weight_q = clamp(output_q * 256 * divisor // input_q, 1, INT32_MAX)

    reach = top * divisor
    weight_scale = weight_q / 256 * input_format.drift
    grid = _grid(min(request.weight_extremes[0], 0.0), weight_scale, request.weight_bits)
    record = EveRecord(
        request.signed,
        request.accumulator_range(reach),
        weight=Codes(None, weight_q, -grid.low),
        bias=None if bias is None else _bias(request, bias, input_q * weight_q, multiplier_for(top, reach)),
        slope=None if slope is None else _slope(slope, request.slope_extremes, request.weight_bits),
    )
    return record, grid


def _whole_divisor(ideal: float) -> int:
    """Accumulator units per output level, near `ideal`, such that `65536 / divisor` is nearly whole too."""
    if ideal < _COARSE_DIVISOR:
        return max(ceil(ideal - 1e-6), smallest_divisor())
    if ideal < 256:
        return floor(ideal + 1e-6)
    return (1 << SHIFT) // max(ceil((1 << SHIFT) / ideal), _MIN_MULTIPLIER)


def _finest_weight_q(request: Request) -> float:
    """The largest weightsQ under which the weights fit their bits and the bias fits its sixteen."""
    input_format = request.inputs[0].format
    low, high = request.weight_extremes
    width = (max(high, 0.0) - min(low, 0.0)) * input_format.drift  # zero stays exact, for sparsity
    if width > (2**request.weight_bits - 1) * 256:
        raise TidlError(f"its weights span {low:.3g} to {high:.3g}, too wide for a weightsQ of 1. Scale them down")
    if isinstance(request.layer.op, ops.Conv) and request.weight_bits == 8:
        # Weights that fit int8 emulate up to twice as fast, which is worth a tenth of a bit.
        symmetric = max(high / 127, -low / 128) * 255 * input_format.drift
        width = symmetric if width <= symmetric < 1.07 * width else width
    bias_peak = request.bias_peak
    return min(
        (2**request.weight_bits - 1) * 256 / width if width else inf,
        32767 * _LARGE_BIAS_FACTOR * 256 / (bias_peak * q_of(input_format)) if bias_peak else inf,
        INT32_MAX * min(1.0, _USUAL_BIAS_FACTOR / q_of(input_format)),
    )


def _grid(low: float, scale: float, bits: int) -> Grid:
    return Grid(scale, round(low * scale), round(low * scale) + 2**bits - 1)


def _bias(request: Request, bias: np.ndarray, accumulator_q: int, multiplier: int) -> Codes:
    """A large factor survives range history, and a small one resolves the bias finely."""
    needed = ceil(request.bias_peak * accumulator_q / (256 * 32767))
    fine_enough = clamp((1 << 24) // (multiplier * _BIAS_STEPS_PER_LEVEL), 256, _USUAL_BIAS_FACTOR)
    bias_q = clamp(accumulator_q // max(needed, fine_enough), 1, INT32_MAX)
    scale = accumulator_q / (256 * bias_factor(accumulator_q, bias_q))
    return Codes(Grid(scale, -32768, 32767).codes(bias.astype(np.float64)), bias_q)


def _slope(slope: np.ndarray, extremes: Span, bits: int) -> Codes:
    """The device applies slopes in 256ths, so no finer scale helps."""
    low, high = extremes
    if high - low > 2**bits - 1 or abs(low) * 256 > INT32_MAX:
        raise TidlError(f"its PReLU slopes span {low:.3g} to {high:.3g}, which no slopeQ can hold. Scale them down")
    q = clamp(floor((2**bits - 2) / max(high - low, 1 / 256)), 1, 256)
    grid = _grid(low, q, bits)
    return Codes(grid.codes(slope.astype(np.float64)), q, -grid.low)


def _unweighted(request: Request) -> EveRecord:
    """Widen the range to the next whole multiplier, so that Q tells the truth."""
    # Sums, maxima and products of unsigned tensors need no sign bit.
    signed = request.signed and any(operand.format.signed for operand in request.inputs)
    top, sums = top_of(signed), accumulation(request.layer.op, request.inputs)
    divisor = max(ceil(request.reach * sums.true_scale / top), smallest_divisor(sums.q * MAX_Q // _ROOMY_Q))
    if 256 < divisor <= 1 << SHIFT:
        divisor = (1 << SHIFT) // ((1 << SHIFT) // divisor)
    return EveRecord(signed, request.accumulator_range(top * divisor))
