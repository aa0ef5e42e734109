"""What TI's compiler derives from ranges and float parameters. Training, export and loading all run it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.fixed.arrays import rounded_away
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.targets.base import Formula, Operand
from qemu_tidl.targets.c7x import multiplier_path, shift_path
from qemu_tidl.targets.c7x.record import C7xRecord, Declared, Job, Options, Peaks, Role, as_convolution, f32


def derive(job: Job) -> C7xRecord:
    if job.declared.arrives and job.declared.bounds is None:
        return C7xRecord(job.declared, Formula(job.declared.arrives, ties_away=True))
    if isinstance(job.op, ops.Pointwise):
        return _table(job, job.op)
    if job.op.has_range:
        return replace(multiplier_path.derive(job), multiplies=True) if job.role.multiplies else shift_path.derive(job)
    if isinstance(job.op, ops.ArgMax):
        return C7xRecord(job.declared, Formula(Format(1, False, job.bits), last_wins=job.declared.last_wins))
    return C7xRecord(job.declared, Formula(job.inputs[0].format))


def _table(job: Job, op: ops.Pointwise) -> C7xRecord:
    source, (scale,) = job.inputs[0].format, job.scales
    if job.role.multiplies:
        output = multiplier_path.output_format(job)
    else:
        _, output = shift_path.output_stage(job, scale * f32(1 << job.bits - 1))
    real = ((np.arange(source.low, source.high + 1) - source.zero_point).astype(f32) / scale).astype(np.float64)
    levels = rounded_away(op.function(real, np) * output.inverse_scale + output.zero_point)
    table = levels.clip(output.low, output.high).astype(f32)
    return C7xRecord(job.declared, Formula(output, table=table), multiplies=job.role.multiplies)


def compile_graph(
    graph: Graph,
    declarations: Sequence[Declared],
    roles: Sequence[Role],
    options: Options,
    known: Mapping[int, Format] | None = None,
) -> list[C7xRecord]:
    """Every layer's integers, from parameters on the host. The tensors in `known` have those formats as they are."""
    layers = graph.layers
    peaks = {layer.outputs: Peaks.of(declared) for layer, declared in zip(layers, declarations, strict=True)}
    role_of = {layer.outputs: role for layer, role in zip(layers, roles, strict=True)}
    formats: dict[int, Format] = {}
    records = []
    for layer, declared, role in zip(layers, declarations, roles, strict=True):
        if known and (format := known.get(layer.outputs[0])):
            records.append(C7xRecord(declared, Formula(format, ties_away=True)))
        else:
            ids = layer.inputs[:1] if isinstance(layer.op, ops.MatMul) else layer.inputs
            operands, readers = [Operand(formats[i], graph.shapes[i]) for i in ids], _readers(graph, layer)
            biased = [(peaks[reader.outputs], role_of[reader.outputs]) for reader in readers]
            finest = shift_path.finest_scale(role, biased, options.scale_type)
            op, rectifies = as_convolution(layer.op), layer.activation.rectifies
            with blame(f"layer '{layer.name}'"):
                records.append(
                    _finite(Job(op, operands, declared, peaks[layer.outputs], role, options, rectifies, finest))
                )
        formats.update(dict.fromkeys(layer.outputs, records[-1].formula.output))
    return records


def _readers(graph: Graph, layer: Layer) -> list[Layer]:
    """Looking through copies."""
    readers = graph.consumers[layer.outputs[0]]
    return [each for x in readers for each in (_readers(graph, x) if isinstance(x.op, ops.Copy) else [x])]


def _finite(job: Job) -> C7xRecord:
    """A file may state any range and any weights."""
    try:
        with np.errstate(all="ignore"):
            record = derive(job)
        if 1e-30 < record.formula.output.inverse_scale < 1e30:
            return record
    except (ValueError, ArithmeticError):
        pass
    raise TidlError("its range or its parameters leave it no finite scale. Give it the range that its values cover")
