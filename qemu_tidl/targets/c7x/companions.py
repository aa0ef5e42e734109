"""The files that go to TI's compiler beside the ONNX file, and the names of the tensors in the traces."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.targets.base import Network
from qemu_tidl.targets.c7x.dumps import INTEGER_SIDE, prototxt_layers
from qemu_tidl.targets.c7x.record import C7xRecord, Range, f32, values_of

if TYPE_CHECKING:
    from qemu_tidl.targets.c7x.target import C7x

OPTIONS_FILE = "compile_options.json"
RANGES_FILE = "qparams.prototxt"
LAYER_INFO_FILE = "layer_info.txt"

_NAMED_TYPES_FROM = "11_02_00_00"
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


def needs_ranges_file(network: Network) -> bool:
    """Whether the ONNX file leaves any range to calibration."""
    return any(record.given.bounds is not None and not record.given.range.clips for record in network.records)


def compile_options(target: "C7x", network: Network) -> bytes:
    """For the TIDL provider of onnxruntime. The paths of the tools and of the artifacts are the user's to add."""
    options = target.options
    advanced: dict[str, Any] = {
        "quantization_scale_type": options.scale_type,
        "prequantized_model": int(options.prequantized),
        "bias_calibration": 0,
        "pre_batchnorm_fold": 0,
        "c7x_firmware_version": target.firmware,
    }
    if needs_ranges_file(network):
        advanced["quant_params_proto_path"] = RANGES_FILE
    wide = [layer for layer, kernel in network if kernel.output.bits > target.bits]
    if wide:
        advanced["output_feature_16bit_names_list"] = ",".join(
            network.graph.tensor_name(i) for layer in wide for i in layer.outputs
        )
        advanced["params_16bit_names_list"] = ",".join(
            layer.name for layer in wide if isinstance(layer.op, ops.Weighted)
        )
    content = {"tensor_bits": target.bits, "accuracy_level": 0}
    return (
        json.dumps(content | {f"advanced_options:{key}": value for key, value in advanced.items()}, indent=1) + "\n"
    ).encode()


def layer_info(network: Network) -> bytes:
    """The export's own data ids, in the form of TI's file. The compiler numbers the tensors anew."""
    graph = network.graph
    return "".join(
        f"{i} {i} {graph.tensor_name(i)}{INTEGER_SIDE * (i in graph.inputs)} \n" for i in graph.shapes
    ).encode()


def ranges(target: "C7x", network: Network) -> bytes:
    """The quantization-parameter prototxt, in the schema of the target's firmware."""
    is_new = target.firmware >= _NAMED_TYPES_FROM
    layers = [
        fields
        for pair in zip(network.graph.layers, network.records, strict=True)
        for fields in _entries(network, *pair, is_new)
    ]
    multiplies = target.options.scale_type == 4
    header = {
        "num_layers": len(layers),
        "quant_type": "ASYMMETRIC" if multiplies else "SYMMETRIC",
        "calib_type": "PERCHANNEL" if multiplies else "PERTENSOR",
        "layers": [{"layer_index": index} | fields if is_new else fields for index, fields in enumerate(layers)],
    }
    return "".join(_lines(header)).encode()


def stated_ranges(content: bytes) -> dict[str, Range]:
    """The inverse of `ranges`, as far as the compiler uses it."""
    layers = prototxt_layers(content.decode())
    return {
        json.loads(f'"{name}"'): Range(f32(layer["min"]), f32(layer["max"]), False) for name, layer in layers.items()
    }


def _entries(network: Network, layer: Layer, record: C7xRecord, is_new: bool) -> Iterator[dict[str, Any]]:
    format, stored = record.kernel.output, record.stored

    def tensor(low: Any, high: Any, kind: str, scale: Any, zero_point: int = 0, size: int = 1) -> dict[str, Any]:
        element_type = json.dumps(kind) if is_new else _TYPE_CODES.index(kind)
        return {"min": float(low), "max": float(high), "size": size, "element_type": element_type} | {
            "scale": float(scale),
            "zero_point": zero_point,
        }

    def entry(name: str, kind: str, output: dict[str, Any]) -> dict[str, Any]:
        names = {"layer_name": json.dumps(name, ensure_ascii=False), "layer_type": f'"TIDL_{kind}Layer"'}
        return names | {"bit_depth": format.bits if is_new else format.bits // 8, "outputs": output}

    low, high, _ = _range_of(format) if record.given.bounds is None else record.given.range
    output = tensor(low, high, format.dtype.name, format.inverse_scale, format.zero_point)
    if is_new:
        output["is_symmetric"] = "false" if record.multiplies else "true"
    if isinstance(layer.op, ops.Input):
        yield entry(layer.name, "Data", tensor(low, high, "float32", 1))
    parameters: dict[str, Any] = {}
    if record.given.weight is not None:
        # One entry per channel on the multiplier path. The values stated here replace the model's biases.
        scales, kind = np.atleast_1d(stored["weight_scale"]), f"int{format.bits}"
        weights = values_of(record.given.weight)
        biases = np.zeros(len(weights), f32) if record.given.bias is None else values_of(record.given.bias)
        weights, biases = weights.reshape(len(scales), -1), biases.reshape(len(scales), -1)
        bias_scales = np.atleast_1d(stored.get("bias_scale", record.kernel.accumulator_scale))
        parameters["weights"] = [
            tensor(*row, kind, scale) for *row, scale in zip(weights.min(1), weights.max(1), scales, strict=True)
        ]
        parameters["bias"] = [
            tensor(min(row), max(row), "int32" if record.multiplies else "int16", scale, size=len(row)) | {"value": row}
            for row, scale in zip(biases.tolist(), bias_scales, strict=True)
        ]
    for data_id in layer.outputs:
        name = network.graph.tensor_name(data_id) + INTEGER_SIDE * isinstance(layer.op, ops.Input)
        yield entry(name, _LAYER_TYPES.get(type(layer.op), type(layer.op).__name__), output) | parameters


def _range_of(format: Format) -> Range:
    return Range(*(f32(end) for end in format.span))  # type: ignore[arg-type]


def _lines(message: dict[str, Any], indent: str = "") -> Iterator[str]:
    """Protobuf's text format. A list is a repeated field."""
    for key, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                yield from [f"{indent}{key} {{\n", *_lines(value, indent + "  "), f"{indent}}}\n"]
            else:
                yield f"{indent}{key}: {value}\n"
