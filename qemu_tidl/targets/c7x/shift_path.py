"""The path of every device: symmetric, one scale per tensor, rescaled by a shift alone. TI: high throughput."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qemu_tidl.fixed.arrays import Array, clipped_, double, rounded_away, single, truncated
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.window import Pair, Window
from qemu_tidl.targets.base import Evidence, Kernel
from qemu_tidl.targets.c7x.record import C7xRecord, Job, Peaks, f32, values_of

NEGLIGIBLE = 1e-15
"""A parameter tensor below this counts as zeros."""

_GLOBAL_POOL_BITS = 12


def ceil_log2(value: Any) -> int:
    """By a quotient of logarithms, whose rounding the compiler's results depend on."""
    return math.ceil(math.log(value) / math.log(2))


def fullest_scale(peak: np.float32, bits: int, scale_type: int) -> np.float32:
    """The scale that puts a parameter's largest magnitude on 2^(bits-1)."""
    return f32(1 << bits - 1) / (f32(2.0 ** ceil_log2(peak)) if scale_type == 1 else peak)


def codes(values: Array, scale: Any, bits: int) -> Array:
    return clipped_(rounded_away(values * float(scale)), -(1 << bits - 1), (1 << bits - 1) - 1)


def derive(job: Job) -> C7xRecord:
    if isinstance(job.op, ops.Weighted):
        return _weighted(job)
    scales, gains = job.scales, (1, 1)  # type: list[np.float32], tuple[Any, ...]
    match job.op:
        case ops.Input():
            units = f32(1 << job.bits - 1)
        case ops.Eltwise(kind="product"):
            units = scales[0] * scales[1]
        case ops.Eltwise():
            units = min(scales) * f32(1 << job.bits - 2)
        case ops.Concat():
            units = min(scales) * f32(1 << job.bits - 1)
        case ops.Pool(window=window):
            is_halving = job.bits == 8 and window.kernel in ((2, 2), (3, 3)) and window.stride == (2, 2)
            one = 1 << (8 if is_halving else 12)
            units, gains = scales[0] * f32(one), (one // counted_areas(window, job.inputs[0].shape[1:]),)
        case _:
            one = 1 << _GLOBAL_POOL_BITS
            units, gains = scales[0] * f32(one), (math.floor(one / math.prod(job.inputs[0].shape[1:]) + 0.5),)
    kernel = _output_stage(job, units)
    if isinstance(job.op, ops.Concat) or job.op == ops.Eltwise("sum"):
        units = f32(kernel.output.inverse_scale) * f32(2.0**kernel.shift)
        gains = tuple(int(units / scale) for scale in scales)
    if isinstance(job.op, ops.Input):
        evidence = Evidence.EXACT if job.bits == 8 else Evidence.CONSISTENT
        return C7xRecord(job.given, Kernel(kernel.output, evidence, ties_away=True), {"shift": kernel.shift})
    return C7xRecord(job.given, replace(kernel, gains=gains, accumulator_scale=float(units)))


def counted_areas(window: Window, size: Pair) -> np.ndarray:
    """What an average divides by: it counts the padding above and to the left, but none below or to the right."""
    counts = zip(window.output_size(size), window.stride, window.padding, window.kernel, size, strict=True)
    rows, columns = (np.clip(length + pad - np.arange(n) * step, 1, most) for n, step, pad, most, length in counts)
    return np.outer(rows, columns)


def parameter_scales(job: Job) -> tuple[np.float32, np.float32]:
    """Of the weights, and of the bias."""
    (input_scale,), bits, scale_type, weight_peak = job.scales, job.bits, job.options.scale_type, job.peaks.weight.max()
    scale = fullest_scale(weight_peak, bits, scale_type) if weight_peak >= NEGLIGIBLE else f32(1)
    bias_scale = np.finfo(f32).max
    if job.peaks.bias >= NEGLIGIBLE:
        bias_scale = fullest_scale(job.peaks.bias, bits, scale_type)
        if isinstance(job.op, ops.Filter) and not job.options.keep_scales:
            scale = min(scale, bias_scale * f32(1 << bits - job.inputs[0].format.signed) / input_scale)
    if (wanted := _pinned_scale(job)) is not None:
        power = 2.0 ** (math.frexp(input_scale * scale / wanted)[1] - 1)
        scale = wanted * f32(power) / input_scale
    return scale, bias_scale


def _weighted(job: Job) -> C7xRecord:
    given, bits, scale_type, weight_peak = job.given, job.bits, job.options.scale_type, job.peaks.weight.max()
    scale, bias_scale = parameter_scales(job)
    units = scale * job.scales[0]
    stored: dict[str, Any] = {"weight_scale": scale, "bias_scale": bias_scale}
    fields = {"weight": codes(values_of(given.weight), scale * (weight_peak >= NEGLIGIBLE), bits)}
    if job.peaks.bias >= NEGLIGIBLE:
        stored["bias"] = codes(values_of(given.bias), bias_scale, bits)
        fields["bias"] = effective_bias(stored["bias"], units / bias_scale, bits, job.inputs[0].format.signed)
    elif given.bias is not None:  # zeros, so that a bias which starts at zero still gets its gradient
        stored["bias"] = fields["bias"] = values_of(given.bias) * 0
    if given.slope is not None:
        slope_scale = fullest_scale(job.peaks.slope, bits, scale_type) if job.peaks.slope >= NEGLIGIBLE else f32(1)
        stored |= {"slope_scale": slope_scale, "slope": codes(given.slope, slope_scale, bits)}
        # In double, then rounded: a GPU divides float32 by a number through its reciprocal.
        slope = single(double(stored["slope"] * 256) / float(slope_scale))
        fields["slope"] = truncated(slope * 2.0 ** (bits - 8)) * 2.0**-bits
    kernel = _output_stage(job, units)
    is_only_read = isinstance(job.op, ops.Deconv) or (given.slope is not None and (job.peaks.weight != 1).any())
    evidence = min(kernel.evidence, Evidence.CONSISTENT if is_only_read else Evidence.EXACT)
    return C7xRecord(given, replace(kernel, evidence=evidence, accumulator_scale=float(units), **fields), stored)


def bias_unit(bits: int, signed_input: bool) -> int:
    """The bias is a weight on a constant input, and this is the largest input."""
    return (1 << bits - signed_input) - 1


def effective_bias(bias: Array, factor: np.float32, bits: int, signed_input: bool) -> Array:
    """The stored bias in accumulator units, of which one stored unit is worth `factor`."""
    unit, top = bias_unit(bits, signed_input), 1 << bits - 1
    if factor <= 1:
        return truncated(bias * float(factor))
    if factor <= unit:
        return (bias if bits == 8 else double(bias)) * float(int(factor))
    wide = double(truncated(bias * float(factor))).clip(-2 * top * top, 2 * top * top - 1)
    # The half keeps a whole quotient whole where division is a multiplication by the reciprocal.
    return truncated((wide + 0.5 - (wide < 0) * 1.0) / unit).clip(-top, top - 1) * unit


def _pinned_scale(job: Job) -> np.float32 | None:
    """The output scale that a Clip from zero, or a symmetric one, asks for."""
    low, high, clips = job.given.range
    if not clips or low not in (0, -high) or isinstance(job.op, ops.Dense):
        return None
    return f32(1 << job.bits - (low != 0)) / high


def next_bias(readers: Sequence[Peaks], scale_type: int) -> float:
    """The largest ratio of a reader's bias to its weights."""
    ratios = [1 / 256]
    for peaks in readers:
        if peaks.bias >= NEGLIGIBLE and peaks.weight.max() >= NEGLIGIBLE:
            ratios.append(
                float(fullest_scale(peaks.weight.max(), 8, scale_type) / fullest_scale(peaks.bias, 8, scale_type))
            )
    return max(ratios)


def _output_stage(job: Job, units: np.float32) -> Kernel:
    """From the accumulator's scale and the output's range to the shift and the output's format."""
    shift, scale = _shift(job, units)
    bits, signed = job.role.bits, not job.unsigned
    if bits == job.bits:
        is_mixed = any(operand.format.bits != bits for operand in job.inputs)
        return Kernel(Format(float(scale), signed, bits), Evidence(Evidence.EXACT - is_mixed), shift=shift)
    # It rounds to 16 bits and then drops the low byte.
    half = 2.0**-9 if shift else 0.0
    return Kernel(Format(float(scale) / 256, signed, bits), Evidence.CONSISTENT, shift=shift + 8, half=half)


def _shift(job: Job, units: np.float32) -> tuple[int, np.float32]:
    (low, high, clips), signed = job.given.range, not job.unsigned
    if isinstance(job.op, ops.Dense | ops.GlobalPool) and not clips:
        high = high * f32(1.25)
    reach = max(abs(low * units), abs(high * units))
    if signed and reach > 0 and reach == 2.0 ** ceil_log2(reach):
        reach -= f32(1)
    excess = reach / f32(1 << job.bits - signed)
    shift = ceil_log2(excess) if excess >= 1 else 0
    if shift > 0 and 2.0**shift >= 2 * excess:
        shift -= 1
    scale = units / f32(2.0**shift)
    if shift == 0 or isinstance(job.op, ops.Pool | ops.GlobalPool) or job.options.keep_scales:
        return shift, scale
    if (wanted := _pinned_scale(job)) is not None:
        if isinstance(job.op, ops.Weighted):
            return shift, scale
        while shift > 0 and f32(2.0**shift) * wanted >= units:
            shift -= 1
        return shift, wanted
    if job.next_bias is None:
        return shift, scale
    room, halvings = (256 if job.bits == 8 else 32768) >> signed, 0
    while scale / f32(2.0**halvings) * f32(job.next_bias) > room:
        halvings += 1
    extra = (halvings + 1) // 2
    return shift + extra, scale / f32(2.0**extra)
