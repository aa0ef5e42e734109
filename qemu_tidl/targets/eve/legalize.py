"""Reshape a quantized network into forms that TI's files show, without changing any value."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.targets.base import Network
from qemu_tidl.targets.eve.record import Codes, EveRecord

_CHANNELWISE = (ops.Scale, ops.Deconv, ops.Pooling, ops.Eltwise)


def legalize(network: Network) -> Network:
    graph = network.graph
    narrow = {data_id for _, group in narrow_groups(graph) for data_id in group}
    pairs = [
        _widened(layer, _with_bias(layer, record), narrow)
        for layer, record in zip(graph.layers, network.records, strict=True)
    ]
    layers, records = zip(*pairs, strict=True)
    return Network(network.target, Graph(layers, graph.outputs), records)


def narrow_groups(graph: Graph) -> Iterator[tuple[Layer, set[int]]]:
    """Each convolution with one input channel, and the tensors that must grow to two channels with it."""
    for layer in graph.layers:
        if isinstance(layer.op, ops.Conv) and layer.op.in_channels == 1:
            group, pending = set(), [layer.inputs[0]]
            while pending:
                group.add(data_id := pending.pop())
                for neighbour in [graph.producers[data_id], *graph.consumers[data_id]]:
                    if isinstance(neighbour.op, _CHANNELWISE):
                        pending += set(neighbour.inputs + neighbour.outputs) - group
            yield layer, group


def can_widen(graph: Graph, group: set[int]) -> bool:
    """Whether a second channel in these tensors would go unnoticed."""
    return all(
        data_id not in graph.outputs
        and isinstance(graph.producers[data_id].op, (ops.Input, ops.Conv, *_CHANNELWISE))
        and all(isinstance(reader.op, (ops.Conv, *_CHANNELWISE)) for reader in graph.consumers[data_id])
        for data_id in group
    )


def has_spare_plane(network: Network, data_id: int) -> bool:
    """Whether no weight ever reads the tensor's second channel."""
    graph = network.graph
    if graph.shapes[data_id][0] != 2 or data_id in graph.outputs:
        return False
    for reader in graph.consumers[data_id]:
        if isinstance(reader.op, ops.Conv) and reader.op.groups == 1:
            weight = network.formulas[graph.layers.index(reader)].weight
            if weight is None or weight[:, 1].any():
                return False
        elif isinstance(reader.op, ops.Slice | ops.ArgMax) or not has_spare_plane(network, reader.outputs[0]):
            return False
    return bool(graph.consumers[data_id])


def _with_bias(layer: Layer, record: EveRecord) -> EveRecord:
    """Every inner product and scale layer has one in the file."""
    if record.bias or not isinstance(layer.op, ops.Dense | ops.Scale):
        return record
    return replace(record, bias=Codes(np.zeros(layer.op.weight_shape[0]), 2**31 - 256))  # TI's biasQ for zeros


def _widened(layer: Layer, record: EveRecord, narrow: set[int]) -> tuple[Layer, EveRecord]:
    """The second channel is zeros at the input and a twin elsewhere; convolutions give it zero weights."""
    op = layer.op
    if isinstance(op, ops.Conv) and layer.inputs[0] in narrow:
        assert record.weight
        spare = np.zeros_like(record.weight.values)
        weight = replace(record.weight, values=np.concatenate([record.weight.values, spare], axis=1))
        op, record = replace(op, in_channels=2), replace(record, weight=weight)
    if layer.outputs[0] in narrow:
        match op:
            case ops.Input():
                op = replace(op, shape=(2, *op.shape[1:]))
            case ops.Conv():
                op = replace(op, out_channels=2)
            case ops.Deconv():
                op = replace(op, in_channels=2, out_channels=2, groups=2)
            case ops.Scale():
                op = ops.Scale(2)
        fields = {name: getattr(record, name) for name in ("weight", "bias", "slope")}
        twins = {name: replace(codes, values=codes.values.repeat(2, axis=0)) for name, codes in fields.items() if codes}
        record = replace(record, **twins)
    return replace(layer, op=op), record
