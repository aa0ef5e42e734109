"""The quantization-parameter prototxt: the only way to state the range of a layer that takes no Clip."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.targets.base import Network
from qemu_tidl.targets.c7x import naming
from qemu_tidl.targets.c7x.dumps import INTEGER_SIDE, prototxt_layers
from qemu_tidl.targets.c7x.record import C7xRecord, Range, f32, values_of

FILE = "qparams.prototxt"

_NEW_SCHEMA_FROM = "11_02_00_00"
_TYPE_CODES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32")
_LAYER_TYPES = {
    ops.Input: "DataConvert",
    ops.Conv: "Convolution",
    ops.Dense: "Convolution",
    ops.Deconv: "Deconv2D",
    ops.Scale: "BatchNorm",
    ops.Pool: "Pooling",
    ops.GlobalPool: "Pooling",
    ops.Eltwise: "EltWise",
    ops.Flatten: "Reshape",
}

Message = dict[str, Any]


def encode(network: Network, firmware: str, scale_type: int) -> bytes:
    """In the schema of that firmware."""
    entries = _Entries(network, firmware >= _NEW_SCHEMA_FROM)
    layers = [entry for pair in zip(network.graph.layers, network.records, strict=True) for entry in entries.of(*pair)]
    content = {
        "num_layers": len(layers),
        "quant_type": "ASYMMETRIC" if scale_type == 4 else "SYMMETRIC",
        "calib_type": "PERCHANNEL" if scale_type == 4 else "PERTENSOR",
        "layers": [{"layer_index": index} | entry for index, entry in enumerate(layers)] if entries.is_new else layers,
    }
    return "".join(_lines(content)).encode()


def decode(content: bytes) -> dict[str, Range]:
    """Each tensor's range by name."""
    layers = prototxt_layers(content.decode())
    return {json.loads(f'"{name}"'): Range(f32(x["min"]), f32(x["max"]), clips=False) for name, x in layers.items()}


class _Entries:
    def __init__(self, network: Network, is_new: bool) -> None:
        self.network, self.is_new, self.flat = network, is_new, naming.flat_tensors(network.graph)

    def of(self, layer: Layer, record: C7xRecord) -> Iterator[Message]:
        """The layer's own entry, and those of the layers that come with it in the compiler."""
        graph, format, kind = self.network.graph, record.kernel.output, type(layer.op)
        span = format.span if record.given.bounds is None else record.given.range[:2]
        kind_name, parameters = _LAYER_TYPES.get(kind, kind.__name__), self._parameters(record)
        if kind is ops.Input:
            yield self._entry(layer.name, "Data", span, None)
        elif naming.works_on_a_map(layer, self.flat):
            if kind is not ops.GlobalPool:
                source = self.network.formats[layer.inputs[0]]
                yield self._entry(layer.name + naming.RESHAPED_INPUT, "Reshape", source.span, source, record.multiplies)
            yield self._entry(layer.name + naming.MAP, kind_name, span, format, record.multiplies) | parameters
            kind_name, parameters = "Reshape", {}
        for data_id in layer.outputs:
            name, is_output = graph.tensor_name(data_id), data_id in graph.outputs
            own_name = name + INTEGER_SIDE * (is_output or kind is ops.Input)
            yield self._entry(own_name, kind_name, span, format, record.multiplies) | parameters
            if is_output:
                yield from (self._entry(name, outer, span, None) for outer in ("DataConvert", "Data"))

    def _entry(self, name: str, kind: str, span: Any, format: Format | None, multiplies: bool = False) -> Message:
        """Without a format, the output is in float."""
        output = self._tensor(span, "float32", 1)
        if format:
            output = self._tensor(span, format.dtype.name, format.inverse_scale) | {"zero_point": format.zero_point}
        if self.is_new:
            output["is_symmetric"] = json.dumps(not multiplies and not output["zero_point"])
        bits = format.bits if format else 32
        return {
            "layer_name": json.dumps(name),
            "layer_type": f'"TIDL_{kind}Layer"',
            "bit_depth": bits if self.is_new else bits // 8,
            "outputs": output,
        }

    def _parameters(self, record: C7xRecord) -> Message:
        """One entry per channel on the multiplier path. The biases stated here replace the model's."""
        if record.given.weight is None:
            return {}
        scales, weights = np.atleast_1d(record.stored["weight_scale"]), values_of(record.given.weight)
        biases = np.zeros(len(weights), f32) if record.given.bias is None else values_of(record.given.bias)
        weights, biases = weights.reshape(len(scales), -1), biases.reshape(len(scales), -1).tolist()
        spans = zip(weights.min(1).tolist(), weights.max(1).tolist(), strict=True)
        bias_scales = np.atleast_1d(record.stored.get("bias_scale", record.kernel.accumulator_scale))
        kind, bias_kind = f"int{record.kernel.output.bits}", "int32" if record.multiplies else "int16"
        return {
            "weights": [self._tensor(span, kind, scale) for span, scale in zip(spans, scales, strict=True)],
            "bias": [
                self._tensor((min(row), max(row)), bias_kind, scale) | {"size": len(row), "value": row}
                for row, scale in zip(biases, bias_scales, strict=True)
            ],
        }

    def _tensor(self, span: Any, kind: str, scale: Any) -> Message:
        return {
            "min": float(span[0]),
            "max": float(span[1]),
            "size": 1,
            "element_type": f'"{kind}"' if self.is_new else _TYPE_CODES.index(kind),
            "scale": float(scale),
            "zero_point": 0,
        }


def _lines(message: Message, indent: str = "") -> Iterator[str]:
    """Protobuf's text format. A list is a repeated field."""
    for key, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                yield from [f"{indent}{key} {{\n", *_lines(value, indent + "  "), f"{indent}}}\n"]
            else:
                yield f"{indent}{key}: {value}\n"
