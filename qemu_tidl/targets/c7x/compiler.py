"""What TI's compiler derives from ranges and float parameters. Training, export and loading all run it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.targets.base import Formula, Operand
from qemu_tidl.targets.c7x import multiplier_path, normalizing, shift_path, tables
from qemu_tidl.targets.c7x.record import C7xRecord, Declared, Job, Options, Peaks, Range, Role, as_convolution, f32


def derive(job: Job) -> C7xRecord:
    if job.declared.arrives and job.declared.bounds is None:
        return C7xRecord(job.declared, Formula(job.declared.arrives, ties_away=True))
    if isinstance(job.op, ops.Pointwise):
        return _table(job, job.op)
    if isinstance(job.op, ops.AxisSoftmax):
        return normalizing.softmax(job, job.op)
    if isinstance(job.op, ops.LayerNorm):
        return normalizing.layer_norm(job, job.op)
    if job.op.has_range:
        return replace(multiplier_path.derive(job), multiplies=True) if job.role.multiplies else shift_path.derive(job)
    if isinstance(job.op, ops.ArgMax):
        return C7xRecord(job.declared, Formula(Format(1, False, job.bits), last_wins=job.declared.last_wins))
    return C7xRecord(job.declared, Formula(job.inputs[0].format))


def _table(job: Job, op: ops.Pointwise) -> C7xRecord:
    source, (scale,), shift = job.inputs[0].format, job.scales, 0
    if job.role.multiplies:
        low, high = (
            f32(np.clip(end, *tables.BOUNDS.get(op.name, (-np.inf, np.inf)))) for end in job.declared.range[:2]
        )
        limited = replace(job.declared, bounds=Range(low, high, clips=False))
        output = multiplier_path.output_format(replace(job, declared=limited))
    else:
        shift, output = shift_path.output_stage(
            job, scale * f32(1 if op.name in tables.NEVER_FINER else 1 << job.bits - 1)
        )
    formula, wraps = tables.formula_of(op, job.options.soc, source, output, shift)
    caveat = None
    if problem := tables.fault(op, job.options.soc, job.bits, job.role.multiplies):
        caveat = "table-fault", problem, "Export the model with qt.export, which writes another form"
    elif wraps:
        problem = "the device's formula for it does not saturate, so some of its outputs wrap around"
        caveat = "table-wraps", problem, "Give it a range that covers the function over all of its input's range"
    return C7xRecord(job.declared, formula, {"shift": shift}, job.role.multiplies, caveat)


def _widening(declared: Declared, source: C7xRecord) -> C7xRecord:
    """It inherits its input's shift, and so shrinks the values where that is over 15."""
    shift = 0 if source.multiplies else source.stored.get("shift", source.formula.shift)
    output = replace(source.formula.output, bits=16)
    return C7xRecord(declared, Formula(output, multiplier=min(1 << shift, 32767), shift=shift))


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
        elif isinstance(layer.op, ops.Copy) and layer.op.widens:
            source = records[layers.index(graph.producers[layer.inputs[0]])]
            records.append(_widening(declared, source))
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
