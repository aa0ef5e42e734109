"""Settings in a net file that TI's importers accept and the device gets wrong. None of these needs the scales."""

from collections.abc import Iterator

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Layer
from qemu_tidl.targets.base import Finding, Network
from qemu_tidl.targets.eve import layout
from qemu_tidl.targets.eve.limits import Breach, located
from qemu_tidl.targets.eve.record import EveRecord


def findings(network: Network) -> list[Finding]:
    pairs = list(zip(network.graph.layers, network.records, strict=True))
    records = {data_id: record for layer, record in pairs for data_id in layer.outputs}
    found = located("network", _whole(network, records))
    for layer, record in pairs:
        found += located(layer.name, _layer(layer, record, {records[data_id].signed for data_id in layer.inputs}))
    return found


def _whole(network: Network, records: dict[int, EveRecord]) -> Iterator[Breach]:
    if network.image and (style := layout.parse(network.image)["quantizationStyle"]) != 1:
        problem = f"its quantizationStyle is {style}, and the device only has 1"
        yield "error", "quantization-style", problem, "Import it again with quantizationStyle = 1"
    graph = network.graph
    crossings = {
        (data_id, records[data_id].group, records[reader.outputs[0]].group)
        for data_id in graph.shapes
        for reader in graph.consumers[data_id]
        if records[data_id].group != records[reader.outputs[0]].group
    }
    for group in sorted({record.group for record in records.values()} - {0}):
        entering = {data_id for data_id, _, reader in crossings if reader == group}
        leaving = {data_id for data_id, writer, _ in crossings if writer == group}
        if (count := max(len(entering), len(leaving))) > layout.MAX_TENSORS_PER_LAYER:
            problem = f"{count} tensors enter or leave group {group}, and the limit is {layout.MAX_TENSORS_PER_LAYER}"
            yield "error", "group-size", problem, "Move the border between the groups, with layersGroupId"


def _layer(layer: Layer, record: EveRecord, input_signs: set[bool]) -> Iterator[Breach]:
    match layer.op:
        case ops.Conv(window=window) if record.dense_kernel:
            fits = window.stride == (1, 1) and (window.kernel == (3, 3) or 1 in window.kernel)
            if not fits or window.extent != window.kernel:
                problem = f"it asks for the dense kernel, which has no stride or dilation and cannot do {window}"
                yield "error", "dense-kernel", problem, "Import it again with conv2dKernelType = 0 for this layer"
        case ops.Deconv() if record.bias or layer.activation is not Activation.NONE:
            problem = "it has a bias or a ReLU, which no Deconv2D in TI's files has; the device may ignore it"
            yield "warning", "deconv-extras", problem, "Put them in a scale layer behind it, as qt.prepare does"
        case ops.Crop():
            problem = "TI's library was seen to lose the scale Q in a Crop, which ruins the layers behind it"
            yield "warning", "crop", problem, "Crop on the host, or use qt.prepare, which crops with convolutions"
        case ops.Eltwise() | ops.Concat() if len(input_signs) > 1:
            problem = "it joins int8 and uint8 tensors, and the device may read them all as one type"
            yield "warning", "mixed-types", problem, "Give all inputs a ReLU or none, or use qt.prepare"
