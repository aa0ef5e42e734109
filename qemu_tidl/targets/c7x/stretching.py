"""An exact ReLU6 where a Clip must end on a power of two.

The layer's parameters grow by a third, so that a Clip at 8 cuts off what was 6. Its readers' weights shrink to match.
"""

from dataclasses import replace

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph
from qemu_tidl.targets.base import Span
from qemu_tidl.targets.c7x.record import C7xRecord, Job, f32, values_of

_DRIFT = 6 / 8
_PASSES_ON = (ops.Pooling, ops.Resize, ops.Flatten, ops.Slice, ops.Crop)


def is_undone(graph: Graph, data_id: int) -> bool:
    """Whether every way on from this tensor ends in weights, which can take a factor out again."""
    return data_id not in graph.outputs and all(
        (isinstance(reader.op, ops.Weighted) and reader.activation is not Activation.PRELU)
        or (isinstance(reader.op, _PASSES_ON) and all(is_undone(graph, output) for output in reader.outputs))
        for reader in graph.consumers[data_id]
    )


def drift_of(job: Job, span: Span) -> float:
    """The true value of one declared unit of the output."""
    if isinstance(job.op, ops.Weighted):
        return _DRIFT if job.role.stretches and span[1] > 4 else 1.0
    return job.inputs[0].format.drift if job.inputs else 1.0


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
