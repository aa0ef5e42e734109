"""From a rewritten draft to the emulator's network. It refuses the layers whose integers would be wrong."""

from collections.abc import Mapping
from dataclasses import replace

from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.targets.base import Network
from qemu_tidl.targets.c7x import windows
from qemu_tidl.targets.c7x.compiler import compile_graph
from qemu_tidl.targets.c7x.record import C7xRecord, Declared
from qemu_tidl.targets.c7x.roles import keeps_width, wide_tensors
from qemu_tidl.targets.c7x.stand_in.draft import Data, Draft, Item, ToFloat

_WORST_GAIN_ERROR = 0.1


def network_of(draft: Draft) -> Network:
    """With the compiler's data ids. It leaves out the float tensors outside the converters."""
    order = [item for item in draft.in_running_order() if item not in draft.outputs]
    ids = {item: data_id for data_id, item in enumerate(order)}
    items = [item for item in order if item.arrives or not isinstance(item.op, Data | ToFloat)]
    outputs = (item.source.source if isinstance(item.source.op, ToFloat) else item.source for item in draft.outputs)
    graph = Graph(tuple(_layer(item, ids) for item in items), tuple(ids[item] for item in outputs))
    wide = _wide_tensors(draft, graph, items)
    wide_weights = {ids[item] for item in items if item.has_wide_weights}
    roles = draft.target.paths.roles(graph, wide, wide_weights)
    records = compile_graph(graph, list(map(_given, items)), roles, draft.settings.options)
    by_item = {
        item: replace(record, caveat=item.caveat or record.caveat) for item, record in zip(items, records, strict=True)
    }
    for item in items:
        _refuse_miscomputed(item, by_item)
        if isinstance(item.op, ops.MatMul):  # its constant holds the weights as it has quantized them
            constant, weight = by_item[item.inputs[1]], by_item[item].formula.weight.T[None]
            output = constant.formula.output
            output = replace(output, signed=output.signed or by_item[item].multiplies, zero_point=0)
            formula = replace(constant.formula, output=output, table=weight.astype(output.dtype))
            by_item[item.inputs[1]] = replace(constant, formula=formula, multiplies=False)
    return Network(draft.target, graph, tuple(by_item.values()), is_compiled=True)


def _layer(item: Item, ids: Mapping[Item, int]) -> Layer:
    op = ops.Input(item.shape, flat=len(item.dimensions) == 2) if isinstance(item.op, Data) else item.op
    inputs = () if isinstance(op, ops.Input) else tuple(ids[source] for source in item.inputs)
    activation = Activation.NONE if item.slope is None else Activation.PRELU
    if item.rectifies and isinstance(op, ops.Weighted | ops.Eltwise | ops.Concat):
        activation = Activation.RELU6 if item.range and abs(item.range.high - 6) < 1e-5 else Activation.RELU
    return Layer(item.name, op, inputs, (ids[item],), activation, sources=tuple(item.nodes))


def _given(item: Item) -> Declared:
    bounds = item.range if item.op.has_range else None
    if item.arrives and not (bounds and bounds.high):
        bounds = None
    return Declared(bounds, item.weight, item.bias, item.slope, item.arrives, item.last_wins)


def _wide_tensors(draft: Draft, graph: Graph, items: list[Item]) -> set[int]:
    if draft.target.bits == 16:
        return set(graph.shapes)
    pairs = list(zip(items, graph.layers, strict=True))
    named: set[int] = set()
    for item, layer in pairs:
        follows = keeps_width(layer) and (item.has_wide_weights or bool(named.intersection(layer.inputs)))
        if item.is_wide or follows:
            named.add(layer.outputs[0])
    wide = wide_tensors(graph, named)
    for item, layer in pairs:
        bits = 16 if layer.outputs[0] in wide else 8
        is_demanded = bits == 16 and layer.outputs[0] not in named and not isinstance(layer.op, ops.Constant | ops.Copy)
        is_converted = is_demanded and (len(item.readers) > 1 or keeps_width(layer))
        is_unnamed = isinstance(op := layer.op, ops.Pointwise) and (op.name == "leakyrelu" or not item.is_wide)
        if is_converted or (bits == 16 and (is_unnamed or isinstance(op, ops.Input))):
            fix = "Name every 16-bit tensor in advanced_options:output_feature_16bit_names_list, and no input"
            raise item.unpredictable("this tensor, which a 16-bit layer needs at 16 bits,", fix)
        if isinstance(layer.op, ops.Deconv) and (
            refusal := windows.refusal(layer.op, item.source.shape, draft.target.soc, bits)
        ):
            raise item.refusal(*refusal[1:])
    return wide


def _refuse_miscomputed(item: Item, records: Mapping[Item, C7xRecord]) -> None:
    record, op = records[item], item.op
    formula, output = record.formula, record.formula.output
    inputs: list[Format] = [records[source].formula.output for source in item.inputs if source in records]
    if item.should_rectify and output.zero_point > output.low:
        problem = "the compiler loses its ReLU, since saturation is the only clamp and its integers reach below zero"
        raise item.refusal(problem, "Put a Clip from 0 right behind a layer that takes one, and no symmetric Q/DQ pair")
    if any(x.zero_point for x in inputs) and not record.multiplies and (op.has_range or isinstance(op, ops.Pad)):
        problem = "its input has a zero point, which a Concat took over from its own inputs and this layer cannot read"
        raise item.refusal(problem, "Give the Concat's inputs different ranges")
    if isinstance(op, ops.Pool) and inputs[0].signed and inputs[0].bits > output.bits:
        raise item.refusal(
            "TI's inference fails on a signed average from 16 bits to 8", "Name it as a 16-bit layer too"
        )
    if isinstance(op, ops.ArgMax) and item.source.shape[0] > output.high + 1:
        raise item.refusal(f"its indices do not fit {output.bits} bits", "Leave it on the host")
    if ops.is_eltwise(op, "product") and not record.multiplies:
        error = abs(formula.accumulator_scale * formula.gain / output.inverse_scale - 1)
        if error > _WORST_GAIN_ERROR:
            problem = f"its Clip pins a scale that its shift cannot reach, so its values would be {error:.0%} off"
            raise item.refusal(problem, "Remove the Clip, and state its range in the prototxt")
