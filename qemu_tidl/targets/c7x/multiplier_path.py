"""The path of the later devices: zero points, and a multiplier and a shift per channel. TI: high precision."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qemu_tidl.fixed.arrays import Array, rounded_away, rows
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.targets.base import Formula, Operand
from qemu_tidl.targets.c7x.record import C7xRecord, Job, f32, values_of
from qemu_tidl.targets.c7x.shift_path import converter_formula, grid_of

_MOST_SHIFT = 40
_GAINS_AT_8_BITS = (f32(2.14e-8), f32(255))


def fit(ratio: Any, most_shift: int = _MOST_SHIFT, upward: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The nearest `multiplier / 2^shift` with a multiplier of 1 to 255, in lowest terms; `upward`, the next one.

    The compiler searches all multipliers and keeps the smallest of equals, which is rounding halves to even.
    """
    ratio = np.asarray(ratio, np.float64)
    shift = np.minimum(np.maximum(8 - np.frexp(ratio)[1], 0), most_shift)
    exact = np.ldexp(ratio, shift)
    nearest = np.ceil(exact) if upward else np.where(shift > 0, np.rint(exact), np.ceil(exact - 0.5))
    multiplier = np.minimum(np.maximum(nearest, 1), 255 + (shift > 0)).astype(np.int64)
    spare = np.minimum(np.frexp(multiplier & -multiplier)[1] - 1, shift)
    return multiplier >> spare, (shift - spare).astype(np.int64)


def derive(job: Job) -> C7xRecord:
    output = output_format(job)
    match job.op:
        case ops.Input():
            arrives = job.declared.arrives
            passes = arrives is not None and arrives.bits == output.bits
            return C7xRecord(job.declared, converter_formula(arrives, arrives if arrives and passes else output, 0))
        case ops.Constant():
            levels = rounded_away(values_of(job.declared.weight) * f32(output.inverse_scale) + f32(output.zero_point))
            return C7xRecord(
                job.declared, Formula(output, table=levels.clip(output.low, output.high).astype(output.dtype))
            )
        case ops.Weighted():
            return _weighted(job, output)
        case ops.Concat():
            output, stored = _concat(job, output)
        case ops.Eltwise(kind="sum"):
            stored = _sum(job, output)
        case _:
            stored = _product(job, output)
    return C7xRecord(job.declared, formula_of(job.op, job.inputs, stored, output), stored)


def formula_of(op: ops.Op, inputs: Sequence[Operand], stored: dict[str, Any], output: Format) -> Formula:
    """From what a compiled network holds. Its biases allow for the inputs' zero points, and a formula's do not."""
    multiplier, shift, bias = stored["multiplier"], stored["shift"], stored["bias"]
    zeros = np.array([operand.format.zero_point for operand in inputs], np.float64)
    fields: dict[str, Any] = {"gains": (1, 1)}
    if isinstance(op, ops.Weighted):
        fields = {"weight": stored["weight"]}
        bias = bias + rows(stored["weight"]).sum(1, np.float64) * zeros[0]
    elif isinstance(op, ops.Concat):
        # Each input has a multiplier and a shift of its own. Over the largest shift, they become plain gains.
        gains, multiplier, shift = multiplier << shift.max() - shift, 1, int(shift.max())
        bias = np.repeat((bias + zeros) * gains, [operand.shape[op.axis] for operand in inputs])
        bias = bias.reshape([-1 if axis == op.axis else 1 for axis in range(3)]) if bias.any() else None
        fields["gains"] = tuple(gains.tolist())
    elif ops.is_eltwise(op, "sum"):
        fields["gains"] = stored["gains"]
        bias = np.array([bias + zeros @ stored["gains"]])
    else:
        bias = np.array([bias], np.float64)
    units = output.inverse_scale / (multiplier * 0.5**shift)
    return Formula(output, bias=bias, multiplier=multiplier, shift=shift, accumulator_scale=units, **fields)


def output_format(job: Job) -> Format:
    (low, high, _), bits, is_input = job.declared.range, job.role.bits, isinstance(job.op, ops.Input)
    inherits = isinstance(job.op, ops.Eltwise) and not any(operand.format.signed for operand in job.inputs)
    is_above_zero = (bits == 8 and job.role.asymmetric and low >= 0) or (is_input and low > 0)
    is_widened = job.declared.arrives is not None and bits == 16 and job.role.asymmetric
    unsigned = is_above_zero or inherits or (job.unsigned and not is_widened)
    kind = Format(1, isinstance(job.op, ops.MatMul | ops.Constant) or not unsigned, bits)
    reach = max(abs(low), abs(high))
    is_plain_product = isinstance(job.op, ops.MatMul) and not job.declared.range.clips
    if is_input or not job.role.asymmetric or (is_plain_product and low >= 0 and job.inputs[0].format.signed):
        return Format(float(f32(kind.high) / reach) if reach else math.inf, kind.signed, bits)
    scale = f32(kind.high - kind.low) / (high - low if low <= 0 <= high else reach)
    zero_point = min(max(int(rounded_away(f32(kind.high) - scale * high)), kind.low), kind.high)
    return Format(float(scale), kind.signed, bits, zero_point)


def _weighted(job: Job, output: Format) -> C7xRecord:
    (input_scale,), output_scale, bits = job.scales, f32(output.inverse_scale), job.bits
    is_matmul, room = isinstance(job.op, ops.MatMul), 30 if bits == 8 else 53

    def fitted(scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return fit(output_scale / (scale * input_scale), _MOST_SHIFT if bits == 8 else 64, upward=is_matmul)

    scale = _first_scale(job, output_scale, room)
    multiplier, shift = fitted(scale)
    first_scale, refits = scale, np.True_
    if not job.options.prequantized:
        ratio, gain = output_scale / (scale * input_scale), np.ldexp(multiplier, -shift).astype(f32)
        is_off, moved = abs(ratio - gain) / ratio > 0.001, output_scale / (gain * input_scale)
        scale = np.where(is_off & ((abs(moved - scale) / scale < 0.02) | (is_matmul and bits == 16)), moved, scale)
        refits = np.cumsum(is_off) == 0 if is_matmul else refits
    scale, weight, bias, offset = _within_room(job, output, scale, room)
    if scale is not first_scale:
        multiplier, shift = np.where(refits, fitted(scale), (multiplier, shift))
    formula = Formula(
        output,
        weight=weight,
        bias=bias + offset,
        multiplier=multiplier,
        shift=shift,
        accumulator_scale=scale.astype(np.float64) * input_scale,
    )
    return C7xRecord(job.declared, formula, {"weight_scale": scale, "bias": bias}, grid=grid_of(scale, bits))


def _first_scale(job: Job, output_scale: np.float32, room: int) -> np.ndarray:
    """Each channel's weights fill their bits, unless the output's range would then overflow the accumulator."""
    (input_scale,), peaks = job.scales, job.peaks.weight
    with np.errstate(divide="ignore", over="ignore"):
        scale = np.where(peaks > 0, f32((1 << job.bits - 1) - 1) / peaks, f32(127000))
    scale = np.minimum(scale, f32(1e30))  # of a denormal weight; infinity could not be halved
    ends = [end for end in job.declared.range[:2] if end]
    if float(scale.max()) * float(input_scale) * float(max(map(abs, ends))) > 2.0 ** (room - 2):
        needed = np.max(
            [np.ceil(np.log2(abs(scale * input_scale * end), dtype=np.float64)) + (end < 0) for end in ends], 0
        )
        scale = np.ldexp(scale, -np.maximum(needed - room, 0).astype(np.int32))
    if job.bits > 8:
        return scale
    ratio = output_scale / (scale * input_scale)
    held = ratio.clip(*_GAINS_AT_8_BITS)
    return np.where(held == ratio, scale, output_scale / (held * input_scale))


def _within_room(job: Job, output: Format, scale: np.ndarray, room: int) -> tuple[np.ndarray, Array, Array, Array]:
    """Halve each channel's scale until its bias fits. Returns the scale, the weights, the bias, and the part of
    the sums that the input's zero point makes, which the bias cancels. Without the weights, that part counts as 0."""
    declared, source = job.declared, job.inputs[0].format
    real_bias = np.zeros(len(scale)) if declared.bias is None else values_of(declared.bias).astype(np.float64)
    for halvings in range(1, job.bits + 2):
        if declared.weight is None or job.step is not None:
            weight = declared.weight and declared.weight.codes
        else:
            weight = grid_of(scale, job.bits).codes(values_of(declared.weight))
        has_offset = weight is not None and source.zero_point
        offset = rows(weight).sum(1, np.float64) * source.zero_point if has_offset else 0
        zero = output.zero_point * (scale.astype(np.float64) * source.inverse_scale / output.inverse_scale)
        bias = real_bias * source.inverse_scale * scale + (zero - offset)
        overflows = np.abs(bias) >= 2.0**room - 1
        if job.step is not None or not overflows.any() or halvings > job.bits:
            break
        scale = np.where(overflows, scale / f32(2) if halvings < job.bits else f32(1), scale)
    return scale, weight, rounded_away(bias), offset


def _sum(job: Job, output: Format) -> dict[str, Any]:
    ratios = [f32(output.inverse_scale) / scale for scale in job.scales]
    unit = max(ratios) / f32(1 << job.bits - 2)
    shift = max(0, min(_MOST_SHIFT, 8 - math.frexp(unit)[1]))
    shift -= bool(shift > 0 and unit * f32(2.0**shift) > 255)
    multiplier = min(max(int(rounded_away(unit * f32(2.0**shift))), 1), 255)
    gain, zeros = f32(multiplier / 2.0**shift), [operand.format.zero_point for operand in job.inputs]
    gains = tuple(int(rounded_away(min(ratio / gain, f32((1 << job.bits - 1) - 1)))) for ratio in ratios)
    level = f32(output.zero_point) - f32(zeros[0]) * ratios[0] - f32(zeros[1]) * ratios[1]
    bias = int(rounded_away(level * (f32(1) / gain)))
    return {"multiplier": multiplier, "shift": shift, "bias": bias, "gains": gains}


def _product(job: Job, output: Format) -> dict[str, Any]:
    (first, second), scale = job.scales, f32(output.inverse_scale)
    multiplier, shift = map(int, fit(scale * (f32(1) / first) * (f32(1) / second)))
    bias = int(rounded_away(f32(output.zero_point) / scale * first * second))
    return {"multiplier": multiplier, "shift": shift, "bias": bias}


def _concat(job: Job, output: Format) -> tuple[Format, dict[str, Any]]:
    """It takes over a format that all its inputs share."""
    formats = [operand.format for operand in job.inputs]
    output = formats[0] if len(set(formats)) == 1 else output
    scale, scales = f32(output.inverse_scale), np.array(job.scales)
    multipliers, shifts = fit(scale / scales)
    zeros = np.array([format.zero_point for format in formats], f32)
    biases = np.trunc(f32(output.zero_point) * (scales / scale) - zeros)
    return output, {"multiplier": multipliers, "shift": shifts, "bias": biases}
