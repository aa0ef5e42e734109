"""From a graph and its records to TI's net file."""

from dataclasses import astuple
from typing import Any

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Layer
from qemu_tidl.graph.window import Pair, Window
from qemu_tidl.targets.base import Network
from qemu_tidl.targets.eve import layout
from qemu_tidl.targets.eve.layout import Kind, Layout
from qemu_tidl.targets.eve.net_reader import is_output_marker
from qemu_tidl.targets.eve.record import UNCALIBRATED, EveRecord

KINDS: dict[type[ops.Op], Kind] = {
    ops.Input: Kind.Data,
    ops.Conv: Kind.Convolution,
    ops.Deconv: Kind.Deconv2D,
    ops.Dense: Kind.InnerProduct,
    ops.Scale: Kind.BatchNorm,
    ops.Pool: Kind.Pooling,
    ops.GlobalPool: Kind.Pooling,
    ops.Eltwise: Kind.EltWise,
    ops.Concat: Kind.Concat,
    ops.Slice: Kind.Slice,
    ops.Crop: Kind.Crop,
    ops.Flatten: Kind.Flatten,
    ops.Softmax: Kind.SoftMax,
    ops.ArgMax: Kind.ArgMax,
    ops.Detection: Kind.DetectionOutput,
}
_OUTPUT_CORE = 255


def encode(network: Network, weight_bits: int, file_layout: Layout) -> bytes:
    net = layout.parse(network.image) if network.image else _skeleton(network, weight_bits)
    entries = [entry for entry in net["layers"][: net["numLayers"]] if not is_output_marker(entry)]
    for entry, layer, record in zip(entries, network.graph.layers, network.records, strict=True):
        entry["layersGroupId"] = entry["coreID"] = record.group
        _fill(entry["outData"][0], minValue=record.range[0], maxValue=record.range[1], dataQ=record.input_q)
        _fill_block(entry, layer, record, network.graph.input_shapes(layer))
    return layout.serialize(net, file_layout)


def _skeleton(network: Network, weight_bits: int) -> Any:
    """The header, the layer types and the wiring."""
    graph, net = network.graph, np.zeros(1, layout.NET["B"])[0]
    count, size = len(graph.layers) + len(graph.outputs), 1 if weight_bits <= 8 else 2
    if count > layout.MAX_LAYERS:
        raise TidlError(f"the network has {count} layers, and a net file holds {layout.MAX_LAYERS}. Cut the model")
    _fill(net, numLayers=count, weightsElementSize=size, slopeElementSize=size, biasElementSize=2)
    _fill(net, dataElementSize=1, interElementSize=4, quantizationStyle=1)
    net["layers"][:count]["weightsElementSizeInBits"] = weight_bits
    pairs = zip(graph.layers, network.records, strict=True)
    records = {data_id: record for layer, record in pairs for data_id in layer.outputs}

    def connect(entry: Any, side: str, data_ids: tuple[int, ...]) -> None:
        entry[f"num{side.title()}Bufs"] = len(data_ids) or -1
        for tensor, data_id in zip(entry[f"{side}Data"], data_ids, strict=False):
            _fill(tensor, dataId=data_id, numDim=4, batch=1, shape=graph.shapes[data_id])
            _fill(tensor, elementType=records[data_id].signed, dataQ=records[data_id].input_q)

    for entry, layer in zip(net["layers"], graph.layers, strict=False):
        entry["layerType"] = KINDS[type(layer.op)]
        connect(entry, "in", layer.inputs)
        connect(entry, "out", layer.outputs)
    for entry, data_id in zip(net["layers"][len(graph.layers) :], graph.outputs, strict=False):
        connect(entry, "in", (data_id,))
        connect(entry, "out", ())
        _fill(entry["inData"][0], minValue=UNCALIBRATED[0], maxValue=UNCALIBRATED[1])
        entry["coreID"] = _OUTPUT_CORE
    return net


def _fill(structure: Any, **fields: Any) -> None:
    for name, value in fields.items():
        structure[name] = value


def _fill_pair(block: Any, field: str, pair: Pair) -> None:
    block[f"{field}H"], block[f"{field}W"] = pair


def _fill_window(block: Any, window: Window) -> None:
    for field, pair in (("kernel", window.kernel), ("stride", window.stride), ("pad", window.padding)):
        _fill_pair(block, field, pair)


def _fill_block(entry: Any, layer: Layer, record: EveRecord, inputs: tuple[ops.Shape, ...]) -> None:
    block, op = layout.block_of(entry), layer.op
    if isinstance(op, ops.Scale | ops.Pool | ops.GlobalPool | ops.Eltwise | ops.Crop | ops.ArgMax):
        block["numChannels"] = inputs[0][0]
    if isinstance(op, ops.Filter | ops.Pool):
        _fill_window(block, op.window)
        entry["strideOffsetMethod"] = op.window.centred
    match op:
        case ops.Filter():
            _fill(block, numInChannels=op.in_channels, numOutChannels=op.out_channels, numGroups=op.groups)
            _fill(block, enableBias=bool(record.bias), enablePooling=bool(layer.pool), kernelType=record.dense_kernel)
            _fill_pair(block, "dilation", op.window.dilation)
        case ops.Dense():
            _fill(block, numInNodes=op.in_features, numOutNodes=op.out_features)
        case ops.Pool() | ops.GlobalPool():
            block["poolingType"] = layout.POOL_KINDS.index(op.kind)
        case ops.Eltwise():
            _fill(block, eltWiseType=layout.ELTWISE_KINDS.index(op.kind), numInData=len(inputs))
        case ops.Concat():
            block["axis"] = layout.CONCAT_AXES.index(op.axis)
        case ops.Crop():
            _fill_pair(block, "offset", op.offset)
        case ops.Detection():
            _fill(block, **dict(zip(block.dtype.names[1:], (record.prior_count, *astuple(op)), strict=True)))
    if layer.pool:
        block["pool"]["poolingType"] = layout.POOL_KINDS.index(layer.pool.kind)
        _fill_window(block["pool"], layer.pool.window)
    if layer.activation.rectifies:
        block["enableRelU"] = 1
        block["relu"]["reluType"] = layout.RELU6 if layer.activation is Activation.RELU6 else layout.RELU
    if record.weight:
        _fill(block, weightsQ=record.weight.q, zeroWeightValue=record.weight.zero)
        block["biasQ"] = record.bias.q if record.bias else 1
    if record.slope:
        _fill(block["relu"], reluType=layout.PRELU, slopeQ=record.slope.q, zeroSlopeValue=record.slope.zero)
