"""What to give the compiler for a layer, so that the integers it derives serve the model well."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from qemu_tidl.fixed.arrays import times_rows
from qemu_tidl.graph import ops
from qemu_tidl.targets.base import Span
from qemu_tidl.targets.c7x import multiplier_path, shift_path, tables
from qemu_tidl.targets.c7x.record import Coded, Declared, Job, Quantizer, Range, f32, values_of

_LEAST_REACH = 2.0**-16
_UNCOARSENED_SPAN = 2.0**-6
"""A PReLU takes no Clip, and the compiler coarsens a narrower one whoever reads it."""
_LEAST_GAIN = 2.0**-21
"""Below it, all of a channel's weights together move its output by a small fraction of a level."""
_MOST_SHIFT = 22
"""Keeps the product of an accumulator and its multiplier within 32 bits, which the emulator is fastest with."""
_MOST_STRETCH = 3
"""How many bits the weights may give up for a bias."""
_MOST_WIDENING = 1.25
_COST_OF_WIDENING = 0.01
"""As the error in a gain that would be worth a range twice as wide."""
_NUDGE = 1 + 2.0**-18
_UNPINNED = Range(f32(-1), f32(1), clips=False)


Changes = dict[str, Any]
"""Fields of the weights' `Grid`."""


def arranged(job: Job, span: Span, ceiling: float) -> tuple[Job, Changes]:
    """From a job with the model's own bias and peaks, to the one that the export describes.

    `ceiling` is where the layer's activation cuts off.
    """
    if job.op.has_range and job.inputs and not job.op.accumulates:
        return replace(job, declared=replace(job.declared, bounds=_function_bounds(job, *span))), {}
    low, high = _usable(job, span)
    bounds = _multiplier_bounds(job, low, high) if job.role.multiplies else _shift_bounds(job, low, high, ceiling)
    if isinstance(job.op, ops.Input):
        bounds = _input_bounds(job, bounds)
    job = replace(job, declared=replace(job.declared, bounds=bounds))
    if not isinstance(job.op, ops.Weighted):
        return job, {}
    if job.role.multiplies:
        return _snapped(job) if job.options.prequantized else (job, {})
    return _with_shift_parameters(job)


def _is_product(op: ops.Op) -> bool:
    return isinstance(op, ops.MatrixProduct) or ops.is_eltwise(op, "product")


def _function_bounds(job: Job, low: float, high: float) -> Range:
    """For a table, a softmax or a LayerNorm. A Clip behind one would be another layer."""
    low, high = min(low, 0.0), max(high, _LEAST_REACH)
    if isinstance(job.op, ops.Pointwise) and tables.method_of(job.op, job.options.soc, job.bits) == "formula":
        # Some formulas wrap around at the ends, and all but one fail on an unsigned output.
        margin = (high - low) / (1 << job.bits - 1)
        low, high = low - margin * (job.op.name != "sigmoid"), high + margin * 0.6
    if job.role.centred and low < 0:
        half = 1 << job.role.bits - 1
        low, high = -max(-low, high) * half / (half - 1), max(-low, high)
    return Range(f32(low), f32(high), clips=False)


def _with_shift_parameters(job: Job) -> tuple[Job, Changes]:
    if job.options.scale_type != 1:
        return _with_whole_bias_factor(job), {}
    # A weight of exactly 2^n, as in a layer that only copies, would saturate. A hair more takes the next grid.
    factor = _NUDGE if job.declared.slope is None and math.frexp(job.peaks.weight.max())[0] == 0.5 else 1.0
    job = replace(job, peaks=job.peaks._replace(weight=job.peaks.weight * f32(factor)))
    if peak := _peak_with_room_for_bias(job):
        job = replace(job, peaks=job.peaks._replace(weight=np.array([peak], f32)))
    return job, {"factor": factor, "peak": peak}


def _usable(job: Job, span: Span) -> Span:
    """The span with zero inside, and never so narrow that one unit of the accumulator crosses most of it."""
    steps = [1 / float(scale) for scale in job.scales]
    if isinstance(job.op, ops.Weighted):
        unit = steps[0] * float(job.peaks.weight.max()) / (1 << job.bits - 1)
    else:
        unit = math.prod(steps) if _is_product(job.op) else max(steps, default=0) / 64
    least = max(_LEAST_REACH, unit * 2.0 ** (job.role.bits - (4 if job.role.multiplies else 8)))
    if job.declared.slope is not None and not job.options.keep_scales:
        # To undo that, `headroom` needs a bit of the shift for each bit of the excess.
        least = max(least, min(_UNCOARSENED_SPAN, math.sqrt(steps[0])))
    if job.bits > job.role.bits and not job.role.multiplies:  # what a shift below 8 does there is not known
        if isinstance(job.op, ops.Weighted):  # whose grid may be coarser than its peak says: for its bias, or if zero
            unpinned, _ = _with_shift_parameters(replace(job, declared=replace(job.declared, bounds=_UNPINNED)))
            unit = steps[0] / float(shift_path.parameter_scales(unpinned)[0])
        is_product = isinstance(job.op, ops.Weighted) or _is_product(job.op)
        least = max(least, unit * 2.0 ** (16 if is_product else 8))
    if isinstance(job.op, ops.Concat) and job.role.multiplies and len({x.format for x in job.inputs}) == 1:
        span = job.inputs[0].format.span  # it takes that format over, so a narrower Clip would not hold
    low, high = min(span[0], 0.0), max(span[1], 0.0)
    if not isinstance(job.op, ops.Weighted | ops.Input | ops.MatrixProduct) and not any(
        x.format.signed for x in job.inputs
    ):
        low = 0.0
    return (low, high) if high - low >= least else (low, low + least)


def _multiplier_bounds(job: Job, low: float, high: float) -> Range:
    reach, is_lopsided = max(-low, high), job.role.asymmetric and not job.role.centred
    if not job.options.prequantized:
        if low == 0 or is_lopsided:
            return Range(f32(low), f32(max(high, reach / 256)))
        half = 1 << job.role.bits - 1
        return Range(f32(-reach * (half / (half - 1) if job.role.centred else 1)), f32(reach))
    if low < 0 and not is_lopsided:
        # The compiler spreads a symmetric tensor's 127 levels over the 128 steps below zero.
        return Quantizer(f32(reach / (127 if job.role.centred else 128)), 0, signed=True).range
    step = (high - low) / 255
    return Quantizer(f32(step), min(round(-low / step), 254), signed=False).range


def _input_bounds(job: Job, bounds: Range) -> Range:
    """An input takes no Clip, and only its larger end sets its scale. The other end is ours to choose."""
    if job.role.multiplies and job.bits == 8 and bounds.low == 0:
        return Range(bounds.high / f32(1 << 20), bounds.high, clips=False)  # above zero is unsigned, whoever reads it
    # Where only slices read it, the compiler takes its range for a Clip, and a symmetric one might pin its scale.
    reach = max(-bounds.low, bounds.high)
    return Range(-reach, np.nextafter(reach, f32(0)), clips=False)


def _shift_bounds(job: Job, low: float, high: float, ceiling: float) -> Range:
    """A Clip from zero or a symmetric one pins the output's scale. What takes no Clip only gets a range."""
    reach, signed = max(-low, high), low < 0
    if isinstance(job.op, ops.Pooling):
        return _pool_bounds(job, reach)
    if isinstance(job.op, ops.MatrixProduct):  # the compiler widens its upper end by a quarter
        return Range(f32(-reach), f32(reach * 0.79), clips=False)
    if isinstance(job.op, ops.Input) or job.declared.slope is not None:
        return Range(f32(-reach), f32(reach), clips=False)
    if job.options.scale_type == 1:
        reach = 2.0 ** math.ceil(math.log2(reach))
    elif ops.is_eltwise(job.op, "product") and not job.options.keep_scales:
        # Nothing makes up for the shift's coarseness here: the scale is right only just below a power of two.
        full = (1 << job.bits - signed) / float(math.prod(job.scales))
        reach = full * 2.0 ** max(0, math.ceil(math.log2(reach / full))) * _NUDGE
    elif isinstance(job.op, ops.Eltwise | ops.Concat):
        reach = _reach_with_whole_gains(job, reach, min(reach * _MOST_WIDENING, max(reach, ceiling)), signed)
    return Range(f32(-reach if signed else 0), f32(reach))


def _reach_with_whole_gains(job: Job, least: float, most: float, signed: bool) -> float:
    """The device drops the fraction of each input's gain, up to a tenth of it. Some ranges leave less to drop."""
    reaches = np.linspace(least, most, 128)
    wanted = (1 << job.role.bits - signed) / reaches
    units = np.ldexp(wanted, np.frexp(float(shift_path.units_of(job.op, job.inputs, job.bits)) / wanted)[1] - 1)
    gains = units / np.array(job.scales, np.float64)[:, None]
    lost = 1 - np.floor(gains / _NUDGE) / gains
    return float(reaches[np.argmin(lost.max(0) + _COST_OF_WIDENING * reaches / least)])


def _pool_bounds(job: Job, reach: float) -> Range:
    """The compiler widens a global pool's range by a quarter unless it takes it for a Clip. Ours suits both."""
    source = job.inputs[0].format
    full = (1 << source.bits - source.signed) / source.inverse_scale
    reach = min(reach, full)
    if isinstance(job.op, ops.GlobalPool):
        fraction, exponent = math.frexp(reach / full / _NUDGE)
        if fraction > 0.79:
            reach = full * 2.0**exponent * (1.02 if exponent < 0 else 0.79)
    return Range(f32(-reach if source.signed else 0), f32(reach), clips=False)


def _snapped(job: Job) -> tuple[Job, Changes]:
    """Weights on a grid whose gain is exactly a multiplier over a power of two, with ±127 in every channel.

    The compiler then finds the same grid, and its multiplier has no error.
    """
    declared, output, (input_scale,) = job.declared, multiplier_path.output_format(job), job.scales
    per_gain = float(input_scale) / output.inverse_scale
    wanted = job.peaks.weight.astype(np.float64) / (127 * per_gain)
    least = max(_LEAST_GAIN, float(job.peaks.bias) * output.inverse_scale / 2**29)
    least = 2.0 ** math.ceil(math.log2(least))
    # Where the shift runs out, rounding down keeps the largest weight on 127. It loses under 0.01 output levels.
    wanted = np.where(
        wanted < 2.0 ** (7 - _MOST_SHIFT), np.ldexp(np.floor(np.ldexp(wanted, _MOST_SHIFT)), -_MOST_SHIFT), wanted
    )
    multiplier, shift = multiplier_path.fit(np.maximum(wanted, least))
    step = (np.ldexp(multiplier, -shift) * per_gain).astype(f32)
    is_faint = job.peaks.weight / step < 126.501
    changes = {"scale": 1 / step, "low": -127, "round_add": None, "faint": is_faint if is_faint.any() else None}
    bias = declared.bias
    if bias is not None:
        bias_step = step / input_scale
        bias = Coded(times_rows(values_of(bias), 1 / bias_step).round(), bias_step)
    peaks = job.peaks._replace(weight=f32(127) * step)
    return replace(job, declared=Declared(declared.bounds, None, bias), peaks=peaks, step=step), changes


def _peak_with_room_for_bias(job: Job) -> float | None:
    """The device adds at most what the largest weight makes of the largest input, and cuts a larger bias off.

    Only a coarser grid makes room, and the compiler takes that from the largest weight. So this stretches that one
    weight, which costs one input's share of one channel, where the lost bias would shift whole channels.
    """
    peak = job.peaks.weight.max()
    if not isinstance(job.op, ops.Filter) or min(peak, job.peaks.bias) < shift_path.NEGLIGIBLE:
        return None
    top, weight_scale = 1 << job.bits - 1, shift_path.parameter_scales(job)[0]
    most = shift_path.bias_unit(job.bits, job.inputs[0].format.signed) * top
    excess = float(job.peaks.bias * weight_scale * job.scales[0]) / most
    if excess <= 1.05:
        return None
    halvings = min(math.ceil(math.log2(excess / 1.05)), _MOST_STRETCH)
    return float(f32(top / shift_path.fullest_scale(peak, job.bits, 1) * 2.0 ** (halvings - 1) * _NUDGE))


def _with_whole_bias_factor(job: Job) -> Job:
    """The device drops the fraction of the factor on its bias, up to half of the bias. Leave it none to drop."""
    if job.peaks.bias < shift_path.NEGLIGIBLE:
        return job
    weight_scale, bias_scale = shift_path.parameter_scales(job)
    factor = float(weight_scale * job.scales[0] / bias_scale)
    if not 1 < factor < shift_path.bias_unit(job.bits, job.inputs[0].format.signed) - 1:
        return job
    change = float(f32(round(factor) * _NUDGE / factor))
    peaks = job.peaks._replace(bias=job.peaks.bias * f32(change))
    return replace(job, declared=replace(job.declared, bias=values_of(job.declared.bias) * change), peaks=peaks)
