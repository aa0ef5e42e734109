"""The path of every device: symmetric, one scale per tensor, rescaled by a shift alone. TI: high throughput."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qemu_tidl.fixed.arrays import Array
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.grid import Grid
from qemu_tidl.graph import ops
from qemu_tidl.graph.window import Pair, Window
from qemu_tidl.targets.base import Evidence, Formula, Operand
from qemu_tidl.targets.c7x.record import C7xRecord, Job, Peaks, Role, f32, values_of

NEGLIGIBLE = 1e-15
"""A parameter tensor below this counts as zeros."""


def ceil_log2(value: Any) -> int:
    """By a quotient of logarithms, whose rounding the compiler's results depend on."""
    return math.ceil(math.log(value) / math.log(2))


def fullest_scale(peak: np.float32, bits: int, scale_type: int) -> np.float32:
    """The scale that puts a parameter's largest magnitude on 2^(bits-1)."""
    return f32(1 << bits - 1) / (f32(2.0 ** ceil_log2(peak)) if scale_type == 1 else peak)


def grid_of(scale: Any, bits: int) -> Grid:
    """The compiler's, on either path."""
    return Grid(scale, -(1 << bits - 1), (1 << bits - 1) - 1, round_add=0.5)


def codes(values: Array, scale: Any, bits: int) -> Array:
    return grid_of(float(scale), bits).codes(values)


def derive(job: Job) -> C7xRecord:
    grid: Grid | None
    match job.op:
        case ops.Input():
            return _converter(job)
        case ops.Constant():
            return _constant(job)
        case ops.Weighted():
            stored, grid = _quantized_parameters(job)
            units = stored["weight_scale"] * job.scales[0]
        case _:
            stored, grid, units = {}, None, units_of(job.op, job.inputs, job.bits)
    shift, output = output_stage(job, units)
    return C7xRecord(job.declared, formula_of(job.op, job.inputs, job.bits, stored, shift, output), stored, grid=grid)


def formula_of(
    op: ops.Op, inputs: Sequence[Operand], bits: int, stored: dict[str, Any], shift: int, output: Format
) -> Formula:
    """From what a compiled network holds for a layer that computes in `bits`."""
    source, fields = inputs[0], {}  # type: Operand, dict[str, Any]
    scales = [f32(operand.format.inverse_scale) for operand in inputs]
    if isinstance(op, ops.Weighted):
        units, fields["weight"] = stored["weight_scale"] * scales[0], stored["weight"]
        if "exact_bias" in stored:
            fields["bias"] = stored["exact_bias"]
        elif "bias" in stored:
            fields["bias"] = effective_bias(stored["bias"], units / stored["bias_scale"], bits, source.format.signed)
        if isinstance(op, ops.Scale) and bits == 16 and fields["weight"] is not None:
            ends = np.outer([source.format.low, source.format.high], fields["weight"]) + fields.get("bias", 0)
            fields["wraps"] = bool(ends.max() >= 2**31 or ends.min() < -(2**31))
        if "slope" in stored:
            slope = (stored["slope"].astype(np.float64) * 256 / float(stored["slope_scale"])).astype(f32)
            fields["slope"] = np.trunc(slope * 2.0 ** (bits - 8)) * 2.0**-bits
    elif isinstance(op, ops.Concat) or (isinstance(op, ops.Eltwise) and op.kind != "product"):
        units = f32(output.inverse_scale) * f32(2.0**shift)
        fields["gains"] = tuple(int(units / scale) for scale in scales)
    else:
        units, one = units_of(op, inputs, bits), _pool_unit(op, bits)
        if isinstance(op, ops.Pool):
            fields["gains"] = (one // counted_areas(op.window, source.shape[1:]),)
        else:
            fields["gains"] = (_average_gain(op, source.shape, bits),) if isinstance(op, ops.GlobalPool) else (1, 1)
    changes_width = source.format.bits != output.bits
    if (changes_width and not isinstance(op, ops.Conv)) or (isinstance(op, ops.Deconv) and bits == 16):
        fields["evidence"] = Evidence.CONSISTENT  # no recorded case has one
    if bits > output.bits:  # it rounds to 16 bits and then drops the low byte
        fields |= {"half": 2.0**-9} if shift > 8 else {"evidence": Evidence.GUESS} if shift < 8 else {}
    return Formula(output, shift=shift, accumulator_scale=float(units), **fields)


def units_of(op: ops.Op, inputs: Sequence[Operand], bits: int) -> np.float32:
    """The accumulator's scale in a layer without weights."""
    scales = [f32(operand.format.inverse_scale) for operand in inputs]
    match op:
        case ops.Eltwise(kind="product") | ops.MatrixProduct():
            return scales[0] * scales[1]
        case ops.Eltwise():
            return min(scales) * f32(1 << bits - 2)
        case ops.Concat():
            return min(scales) * f32(1 << bits - 1)
    return scales[0] * f32(_pool_unit(op, bits))


def _pool_unit(op: ops.Op, bits: int) -> int:
    """What an average's reciprocal is a fraction of."""
    is_halving = isinstance(op, ops.Pool) and op.window.kernel in ((2, 2), (3, 3)) and op.window.stride == (2, 2)
    return 1 << (8 if is_halving and bits == 8 else 12)


def _average_gain(op: ops.Op, shape: ops.Shape, bits: int) -> int:
    one, count = _pool_unit(op, bits), ops.averaged_count(op, shape)
    return math.floor(one / count + 0.5) if isinstance(op, ops.GlobalPool) else one // count


def average_drift(op: ops.Op, shape: ops.Shape, bits: int) -> float:
    """What an average must be multiplied by, since its gain is a whole number. An error of under 1% is let be."""
    if not (isinstance(op, ops.Pooling) and op.accumulates and (gain := _average_gain(op, shape, bits))):
        return 1.0
    drift = _pool_unit(op, bits) / (gain * ops.averaged_count(op, shape))
    return drift if abs(drift - 1) > 0.01 else 1.0


def _converter(job: Job) -> C7xRecord:
    units = f32(128)
    if job.bits == 16 and not job.declared.arrives:
        units = f32(2.0 ** round(math.log2(f32(32767) / max(map(abs, job.declared.range[:2])))))
    shift, output = output_stage(job, units)
    return C7xRecord(job.declared, converter_formula(job.declared.arrives, output, shift), {"shift": shift})


def converter_formula(arrives: Format | None, output: Format, shift: int) -> Formula:
    """An input's converter, on either path. Between bytes, its factor of 128 saturates to 127."""
    if arrives is None:
        return Formula(output, ties_away=True)
    most = 127 if arrives.bits == output.bits == 8 else 32767
    return Formula(output, gains=(min(max(1, int(output.inverse_scale * 2**shift)), most) / 2**shift,))


def _constant(job: Job) -> C7xRecord:
    (low, high, _), bits, peak = job.declared.range, job.bits, job.peaks.weight.max()
    scale = fullest_scale(peak, bits, job.options.scale_type) if peak >= NEGLIGIBLE else f32(1)
    if high > 0 and (wanted := _pinned_scale(job)) is not None:
        scale = wanted * f32(2.0 ** (math.frexp(scale / wanted)[1] - 1))
    output = Format(float(scale), bool(low < 0), bits)
    return C7xRecord(job.declared, Formula(output, table=codes(job.declared.weight, scale, bits).astype(output.dtype)))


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


def _quantized_parameters(job: Job) -> tuple[dict[str, Any], Grid]:
    declared, bits, peaks = job.declared, job.bits, job.peaks
    scale, bias_scale = parameter_scales(job)
    grid = grid_of(float(scale * (peaks.weight.max() >= NEGLIGIBLE)), bits)
    weight = None if declared.weight is None else grid.codes(values_of(declared.weight))
    stored: dict[str, Any] = {"weight": weight, "weight_scale": scale, "bias_scale": bias_scale}
    if declared.bias is not None:  # even zeros, so that a bias which starts at zero still gets its gradient
        stored["bias"] = codes(values_of(declared.bias), bias_scale if peaks.bias >= NEGLIGIBLE else 0, bits)
    if declared.slope is not None:
        slope_scale = fullest_scale(peaks.slope, bits, job.options.scale_type) if peaks.slope >= NEGLIGIBLE else f32(1)
        stored |= {"slope_scale": slope_scale, "slope": codes(declared.slope, slope_scale, bits)}
    is_plain = isinstance(job.op, ops.Scale) and declared.slope is None and not (declared.range.clips or job.rectifies)
    return _with_uniform_parameters(job, stored) if is_plain and bits == 8 else stored, grid


def _with_uniform_parameters(job: Job, stored: dict[str, Any]) -> dict[str, Any]:
    """Off TDA4VM, a BatchNorm without an activation puts a parameter that is alike in all channels on 127."""
    if job.options.soc == "tda4vm" or "bias" not in stored:
        return stored
    uniform = [part for part in ("weight", "bias") if np.ptp(stored[part]) == 0]
    for part in uniform:
        values = getattr(job.declared, part)
        scale = f32(127) / abs(values[0]) if values[0] else f32(1)
        stored |= {f"{part}_scale": scale, part: codes(values, scale, 8 if part == "weight" else 16)}
    if len(uniform) == 2:
        exact = codes(stored["bias"] / stored["bias_scale"] * job.scales[0], stored["weight_scale"], 16)
        stored |= {"exact_bias": exact, "bias": exact * 0}
    return stored


def bias_unit(bits: int, signed_input: bool) -> int:
    """The bias is a weight on a constant input, and this is the largest input."""
    return (1 << bits - signed_input) - 1


def effective_bias(bias: Array, factor: np.float32, bits: int, signed_input: bool) -> Array:
    """The stored bias in accumulator units, of which one stored unit is worth `factor`."""
    unit, top = bias_unit(bits, signed_input), 1 << bits - 1
    if factor <= 1:
        return np.trunc(bias * float(factor))
    if factor <= unit:
        return (bias if bits == 8 else bias.astype(np.float64)) * float(int(factor))
    wide = np.trunc(bias * float(factor)).astype(np.float64).clip(-2 * top * top, 2 * top * top - 1)
    return np.trunc(wide / unit).clip(-top, top - 1) * unit


def _pinned_scale(job: Job) -> np.float32 | None:
    """The output scale that a Clip from zero, or a symmetric one, asks for."""
    low, high, clips = job.declared.range
    if not clips or low not in (0, -high) or isinstance(job.op, ops.MatMul):
        return None
    return f32(1 << job.role.bits - (low != 0)) / high


def finest_scale(role: Role, readers: Sequence[tuple[Peaks, Role]], scale_type: int) -> float:
    """The largest scale of an unsigned tensor at which its readers can still add their biases."""
    ratios = [1 / 256]
    for peaks, _ in readers:
        if peaks.bias >= NEGLIGIBLE and peaks.weight.max() >= NEGLIGIBLE:
            ratios.append(
                float(fullest_scale(peaks.weight.max(), 8, scale_type) / fullest_scale(peaks.bias, 8, scale_type))
            )
    are_wide = bool(readers) and all(reader.bits == 16 or reader.wide_weights for _, reader in readers)
    return (32768 if are_wide or role.bits == 16 else 256) / max(ratios)


def output_stage(job: Job, units: np.float32) -> tuple[int, Format]:
    """From the accumulator's scale and the output's range to the shift and the output's format."""
    signed = not job.unsigned
    shift, scale = _shift(job, units, signed)
    return shift, Format(float(scale), signed, job.role.bits)


def _shift(job: Job, units: np.float32, signed: bool) -> tuple[int, np.float32]:
    low, high, clips = job.declared.range
    if isinstance(job.op, ops.Dense | ops.MatrixProduct | ops.GlobalPool) and not clips:
        high = high * f32(1.25)
    reach = max(abs(low * units), abs(high * units))
    if signed and reach > 0 and reach == 2.0 ** ceil_log2(reach):
        reach -= f32(1)
    excess = reach / f32(1 << job.role.bits - signed)
    shift = ceil_log2(excess) if excess >= 1 else 0
    if shift > 0 and 2.0**shift >= 2 * excess:
        shift -= 1
    scale = units / f32(2.0**shift)
    if shift == 0 or isinstance(job.op, ops.Pooling) or job.options.keep_scales:
        return shift, scale
    if (wanted := _pinned_scale(job)) is not None:
        if not isinstance(job.op, ops.Eltwise | ops.Concat):
            return shift, scale
        while shift > 0 and f32(2.0**shift) * wanted >= units:
            shift -= 1
        return shift, wanted
    if job.finest_scale is None:
        return shift, scale
    halvings = 0
    while scale / f32(2.0**halvings) > job.finest_scale / (1 + signed):
        halvings += 1
    extra = (halvings + 1) // 2
    return shift + extra, scale / f32(2.0**extra)
