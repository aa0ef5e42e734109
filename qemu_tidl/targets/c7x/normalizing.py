"""The scales of Softmax and LayerNorm. Their integers rest on the processor's estimate of a reciprocal."""

import math
from functools import lru_cache

import numpy as np

from qemu_tidl.fixed.arrays import rounded_away
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.routines import LN_2, exponential
from qemu_tidl.graph import ops
from qemu_tidl.targets.base import Evidence, Formula, Operand
from qemu_tidl.targets.c7x.record import C7xRecord, Job, f32
from qemu_tidl.targets.c7x.windows import SMALL_SOCS

FLOAT = Format(1, True, 32)


def softmax(job: Job, op: ops.AxisSoftmax) -> C7xRecord:
    if op.lanes:
        output = FLOAT
    elif job.role.multiplies:
        output = Format(float(f32((1 << job.bits) - 1) / min(job.declared.range.high, f32(1))), False, job.bits)
    else:
        output = Format(256.0 if job.bits == 8 else 254.0 * job.inputs[0].shape[op.axis], False, job.bits)
    formula = softmax_formula(op, job.options.soc, job.inputs[0].format, output)
    return C7xRecord(job.declared, formula, multiplies=job.role.multiplies)


def softmax_formula(op: ops.AxisSoftmax, soc: str, source: Format, output: Format) -> Formula:
    odds = _odds(source, soc in SMALL_SOCS, in_float=bool(op.lanes))
    return Formula(output, Evidence.EXACT if op.lanes else Evidence.CONSISTENT, table=odds)


@lru_cache(maxsize=64)
def _odds(source: Format, is_small: bool, in_float: bool) -> np.ndarray:
    distances, scale = -np.arange(1 << source.bits, dtype=f32), f32(source.inverse_scale)
    real = distances * (1 / scale)
    if in_float:
        whole = np.trunc(exponent := 1 / f32(LN_2) * real)
        rest, sixth = (exponent - whole) * LN_2, f32(1 / 6)
        square = rest * rest
        series = ((1 + rest).astype(np.float64) + square.astype(np.float64) * 0.5).astype(f32)
        series = series + square * rest * sixth + square * square * (sixth / 4)
        return np.where(whole < -16, 0, np.ldexp(series, whole.clip(-17).astype(np.int32)))
    if source.bits == 16:
        return np.rint(exponential(real) * 65535)
    if is_small:
        return rounded_away(exponential(real) * 255)
    return rounded_away(np.exp(distances.astype(np.float64) / float(scale)) * (1 / float(f32(1 / 255)))).astype(f32)


def layer_norm(job: Job, op: ops.LayerNorm) -> C7xRecord:
    reach, half = max(map(abs, job.declared.range[:2])), 1 << job.bits - 1
    scale = float(f32(half - 1) / reach)
    if job.options.scale_type == 1:
        scale = min(rounded_away(np.float64(half / 2.0 ** math.ceil(float(np.log(reach)) / math.log(2)))), 65536)
    formula = layer_norm_formula(op, job.inputs[0], Format(float(scale), True, job.bits))
    return C7xRecord(job.declared, formula, multiplies=job.role.multiplies)


def layer_norm_formula(op: ops.LayerNorm, source: Operand, output: Format) -> Formula:
    scale, count = f32(source.format.inverse_scale), f32(source.shape[2])
    return Formula(output, Evidence.CONSISTENT, epsilon=float(f32(op.epsilon) * (scale * scale * count * count)))
