"""What TI's compiler derives from ranges and float parameters. Training, export and loading all run it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph
from qemu_tidl.targets.base import Evidence, Kernel, Operand
from qemu_tidl.targets.c7x import multiplier_path, shift_path
from qemu_tidl.targets.c7x.record import C7xRecord, Given, Job, Options, Peaks, Role, as_convolution


def derive(job: Job) -> C7xRecord:
    if has_range(job.op):
        return replace(multiplier_path.derive(job), multiplies=True) if job.role.multiplies else shift_path.derive(job)
    if isinstance(job.op, ops.ArgMax):
        return C7xRecord(job.given, Kernel(Format(1, signed=False), Evidence.GUESS))
    is_verified = isinstance(job.op, ops.Pool) or (isinstance(job.op, ops.Resize) and job.op.factor <= 4)
    copies = isinstance(job.op, ops.Flatten)
    return C7xRecord(job.given, Kernel(job.inputs[0].format, Evidence(Evidence.CONSISTENT + (is_verified or copies))))


def has_range(op: ops.Op) -> bool:
    return ops.accumulates(op) or isinstance(op, ops.Input)


def compile_graph(
    graph: Graph,
    givens: Sequence[Given],
    roles: Sequence[Role],
    options: Options,
    *,
    matmuls: bool = False,
    inputs: Mapping[int, Format] | None = None,
) -> list[C7xRecord]:
    """Every layer's integers, from parameters on the host.

    Args:
        matmuls: whether each Dense is a MatMul, and not the 1x1 convolution that an export makes of it.
        inputs: the formats of the inputs that are integers already, and so pass through no converter.
    """
    peaks = {layer.outputs: Peaks.of(given) for layer, given in zip(graph.layers, givens, strict=True)}
    formats: dict[int, Format] = {}
    records = []
    for layer, given, role in zip(graph.layers, givens, roles, strict=True):
        if inputs and (format := inputs.get(layer.outputs[0])):
            formats[layer.outputs[0]] = format
            records.append(C7xRecord(given, Kernel(format)))
            continue
        op, rectifies = layer.op if matmuls else as_convolution(layer.op), layer.activation is Activation.RELU
        operands = [Operand(formats[data_id], graph.shapes[data_id]) for data_id in layer.inputs]
        readers = [peaks[reader.outputs] for reader in graph.consumers[layer.outputs[0]]]
        room = shift_path.next_bias(readers, options.scale_type)
        records.append(derive(Job(op, operands, given, peaks[layer.outputs], role, options, rectifies, room)))
        formats.update(dict.fromkeys(layer.outputs, records[-1].kernel.output))
    return records
