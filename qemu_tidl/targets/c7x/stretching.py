"""Tensors that are off their declared scale by a factor, which their readers' weights take out again.

An average is, by its rounded gain. So is a ReLU6 where a Clip must end on a power of two: its layer's parameters grow
by a third, so that a Clip at 8 cuts off what was 6.
"""

from dataclasses import replace

from qemu_tidl.graph import ops
from qemu_tidl.targets.base import Span
from qemu_tidl.targets.c7x.record import C7xRecord, Job, f32, values_of
from qemu_tidl.targets.c7x.shift_path import average_drift

_DRIFT = 6 / 8


def drift_of(job: Job, span: Span) -> float:
    """The true value of one declared unit of the output."""
    if isinstance(job.op, ops.Weighted):
        return _DRIFT if job.role.stretches and span[1] > 4 else 1.0
    if not job.inputs:
        return 1.0
    return job.inputs[0].format.drift * average_drift(job.op, job.inputs[0].shape, job.bits)


def in_declared_units(job: Job, drift: float) -> tuple[Job, float]:
    """With the factor that the weights then need."""
    declared, factor = job.declared, job.inputs[0].format.drift / drift if job.inputs else 1.0
    if not isinstance(job.op, ops.Weighted) or factor == drift == 1:
        return job, 1.0
    bias = None if declared.bias is None else values_of(declared.bias) * (1 / drift)
    peaks = job.peaks._replace(weight=job.peaks.weight * f32(factor), bias=job.peaks.bias * f32(1 / drift))
    return replace(job, declared=replace(declared, bias=bias), peaks=peaks), factor


def in_true_units(record: C7xRecord, drift: float) -> C7xRecord:
    if drift == 1:
        return record
    output, scale = replace(record.formula.output, drift=drift), record.formula.accumulator_scale / drift
    return replace(record, formula=replace(record.formula, output=output, accumulator_scale=scale))
