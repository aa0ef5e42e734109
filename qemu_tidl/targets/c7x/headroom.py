"""The compiler coarsens a scale that no Clip pins, to make room for the next layer's bias. An export undoes that."""

from collections.abc import Iterator
from dataclasses import replace

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.graph.window import Window
from qemu_tidl.targets.base import Formula, Network, Operand
from qemu_tidl.targets.c7x import compiler, shift_path, windows
from qemu_tidl.targets.c7x.record import C7xRecord, Declared, Job, Options, Peaks, Range, Role, f32

_MOST_HALVINGS = 24
_COPY = ops.Pool("average", Window((1, 1)))
_PIXEL_COPY = ops.Pool("max", Window((3, 3), padding=(1, 1)))
"""On a map of one pixel, the compiler would take the average for a global one, and drop it."""


def with_scales_kept(network: Network, options: Options) -> Network:
    """A range that no Clip states only sets a shift, so a narrower one makes up for it.

    Where none does, a layer that copies goes behind it, and hides the bias.
    """
    graph, new_id = network.graph, max(network.graph.shapes) + 1
    records = {layer.outputs: record for layer, record in zip(graph.layers, network.records, strict=True)}
    copies: dict[int, int] = {}
    steps: list[tuple[Layer, C7xRecord]] = []
    for layer, record in zip(graph.layers, network.records, strict=True):
        is_converter = not layer.inputs and record.declared.bounds is not None and not record.multiplies
        is_unclipped = isinstance(layer.op, ops.Pointwise | ops.MatrixProduct) and not record.multiplies
        if options.keep_scales or not (is_converter or is_unclipped or record.declared.slope is not None):
            steps.append((layer, record))
            continue
        readers = [records[reader.outputs] for reader in _direct_readers(graph, layer.outputs[0])]
        if narrowed := _narrowed(network, layer, record, readers, options):
            steps.append((layer, narrowed))
            continue
        op = _PIXEL_COPY if graph.shapes[layer.outputs[0]][1:] == (1, 1) else _COPY
        copy = Layer(f"{layer.name}.copy", op, layer.outputs, (new_id,))
        steps += [
            (layer, _narrowed(network, layer, record, [], options) or record),
            (copy, _copy(network, copy, options)),
        ]
        copies[layer.outputs[0]], new_id = new_id, new_id + 1
    added = set(copies.values())
    layers = (
        x if x.outputs[0] in added else replace(x, inputs=tuple(copies.get(i, i) for i in x.inputs)) for x, _ in steps
    )
    return replace(network, graph=Graph(tuple(layers), graph.outputs), records=tuple(record for _, record in steps))


def _direct_readers(graph: Graph, data_id: int, shape: ops.Shape | None = None) -> Iterator[Layer]:
    """Those that no reshape or Pad parts from the tensor, once the compiler has merged the reshapes."""
    shape = shape or graph.shapes[data_id]
    for reader in graph.consumers[data_id]:
        wanted = (reader.op.in_features, 1, 1) if isinstance(reader.op, ops.Dense) else graph.shapes[data_id]
        if isinstance(reader.op, ops.Flatten | ops.Reshape):
            yield from _direct_readers(graph, reader.outputs[0], shape)
        elif wanted == shape and not windows.gets_pad(reader.op, shape):
            yield reader


def _narrowed(
    network: Network, layer: Layer, record: C7xRecord, readers: list[C7xRecord], options: Options
) -> C7xRecord | None:
    output, (low, high, _) = record.formula.output, record.declared.range
    biased = [(Peaks.of(reader.declared), Role(reader.formula.output.bits)) for reader in readers]
    if any(peaks.weight.max(initial=0) < shift_path.NEGLIGIBLE <= peaks.bias for peaks, _ in biased):
        return None  # how much room the compiler leaves for a layer that is all bias is not known
    inputs, role, peaks = network.operands(layer, network.formats), Role(output.bits), Peaks.of(record.declared)
    finest = shift_path.finest_scale(role, biased, options.scale_type)
    for halvings in range(_MOST_HALVINGS):
        declared = replace(record.declared, bounds=Range(low / 2**halvings, high / 2**halvings, clips=False))
        if (
            compiler.derive(Job(layer.op, inputs, declared, peaks, role, options, False, finest)).formula.output
            == output
        ):
            return replace(record, declared=declared)
    return None


def _copy(network: Network, layer: Layer, options: Options) -> C7xRecord:
    """An average of one pixel is exact, and keeps its input's scale for any range in that scale's upper half."""
    source = Operand(network.formats[layer.inputs[0]], network.graph.shapes[layer.inputs[0]])
    if layer.op is _PIXEL_COPY:
        return C7xRecord(Declared(), Formula(source.format))
    reach = f32(0.75 * source.format.high / source.format.inverse_scale)
    declared = Declared(Range(-reach, reach, clips=False))
    return shift_path.derive(Job(layer.op, [source], declared, Peaks(), Role(source.format.bits), options))
