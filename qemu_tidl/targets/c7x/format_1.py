"""Export folders of format 1, as their writer meant them. TI's compiler reads their files otherwise, or not at all."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qemu_tidl.fixed.arrays import swap_channel_axes
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.graph.window import Window
from qemu_tidl.targets.base import ONNX_FILE, Network
from qemu_tidl.targets.c7x import prototxt
from qemu_tidl.targets.c7x.compiler import compile_graph
from qemu_tidl.targets.c7x.dumps import prototxt_layers
from qemu_tidl.targets.c7x.naming import INTEGER_SIDE
from qemu_tidl.targets.c7x.record import Coded, Declared, Quantizer, Range, Role, f32
from qemu_tidl.targets.c7x.roles import Paths, kind_of
from qemu_tidl.targets.c7x.target import C7x

_WRAPPERS = {"Reshape", "QuantizeLinear", "DequantizeLinear", "Clip"}


def read(target: C7x, file: Callable[[str], bytes], manifest: dict[str, Any]) -> Network:
    stated = prototxt_layers(file(prototxt.FILE).decode())
    ranges = {json.loads(f'"{name}"'): Range(f32(x["min"]), f32(x["max"]), clips=False) for name, x in stated.items()}
    graph, declarations = _Reader(onnx.load_from_string(file(ONNX_FILE)).graph, ranges).read()
    widths = {tensor["id"]: tensor["bits"] for tensor in manifest["tensors"]}
    known = {x["id"]: Format(x["multiplier"], x["low"] < 0, widths[x["id"]]) for x in manifest["inputs"]}
    # The manifest says 8 bits for an ArgMax, whatever it reads.
    known |= {layer.outputs[0]: Format(1, False) for layer in graph.layers if isinstance(layer.op, ops.ArgMax)}
    records = compile_graph(graph, declarations, _roles(target.paths, graph, widths), target.options, known)
    return Network(target, graph, tuple(records))


def _roles(paths: Paths, graph: Graph, widths: Mapping[int, int]) -> list[Role]:
    takes_zero_points: dict[tuple[int, ...], bool] = {}
    roles = []
    for layer in reversed(graph.layers):
        kind, bits = kind_of(layer.op), max(widths[data_id] for data_id in layer.inputs + layer.outputs)
        can = paths.can_multiply(kind, bits)
        passes = can and (not isinstance(layer.op, ops.Dense) or paths.can_multiply("move", bits))
        readers = (reader for data_id in layer.outputs for reader in graph.consumers[data_id])
        is_free = not set(layer.outputs) & set(graph.outputs) and all(takes_zero_points[x.outputs] for x in readers)
        takes_zero_points[layer.outputs] = passes and (is_free or kind != "move")
        roles.append(Role(widths[layer.outputs[0]], can, passes and is_free))
    return roles[::-1]


class _Reader:
    def __init__(self, graph: onnx.GraphProto, ranges: Mapping[str, Range]) -> None:
        self.graph, self.ranges = graph, ranges
        self.constants: dict[str, Any] = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.dimensions = {
            value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim]
            for value in [*graph.input, *graph.value_info, *graph.output]
        }
        self.ids = {value.name: data_id for data_id, value in enumerate(graph.input)}
        self.count = len(self.ids)

    def read(self) -> tuple[Graph, list[Declared]]:
        nodes, pairs = list(self.graph.node), []
        for value in self.graph.input:
            run = []
            if nodes and nodes[0].op_type == "QuantizeLinear" and nodes[0].input[0] == value.name:
                run, nodes = nodes[:2], nodes[2:]
                self.ids[run[1].output[0]] = self.ids[value.name]
            op = ops.Input(self._shape(value.name), flat=self._is_flat(value.name))
            pairs.append(
                (
                    Layer(value.name, op, (), (self.ids[value.name],)),
                    Declared(self._bounds(run, value.name)),
                )
            )
        pairs += map(self._layer, self._runs(nodes))
        layers, declarations = zip(*pairs, strict=True)
        return Graph(layers, tuple(self.ids[value.name] for value in self.graph.output)), list(declarations)

    def _runs(self, nodes: list[onnx.NodeProto]) -> Iterator[list[onnx.NodeProto]]:
        """The nodes of each layer, which end on a tensor that the file declares."""
        run = []
        for node in nodes:
            if node.op_type == "DequantizeLinear" and node.input[0] in self.constants:
                codes, step = (self.constants[name] for name in node.input[:2])
                self.constants[node.output[0]] = Coded(codes.astype(f32), step)
                continue
            run.append(node)
            if node.output[0] in self.dimensions:
                yield run
                run = []

    def _layer(self, run: list[onnx.NodeProto]) -> tuple[Layer, Declared]:
        sources, results = [name for name in run[0].input if name in self.ids], list(run[-1].output)
        inputs, outputs = tuple(self.ids[name] for name in sources), tuple(range(self.count, self.count + len(results)))
        self.ids.update(zip(results, outputs, strict=True))
        self.count += len(outputs)
        main, *rest = (node for node in run if node.op_type not in _WRAPPERS)
        op, declared = self._op(main, results[0]), self._parameters(main, results[0])
        if isinstance(op, ops.Conv) and self._is_flat(results[0]):
            shape = op.weight_shape[:2]
            op = ops.Dense(shape[1], shape[0])
            weight = declared.weight
            declared = replace(
                declared,
                weight=Coded(weight.codes.reshape(shape), weight.step)
                if isinstance(weight, Coded)
                else weight.reshape(shape),
            )
        activation = Activation.NONE
        if (last := [main, *rest][-1]).op_type == "PRelu":
            declared, activation = replace(declared, slope=self.constants[last.input[1]].ravel()), Activation.PRELU
        if op.has_range:
            declared = replace(declared, bounds=self._bounds(run, last.output[0]))
            if isinstance(op, ops.Weighted | ops.Eltwise) and declared.range.clips and declared.range.low == 0:
                activation = Activation.RELU6 if abs(declared.range.high - 6) < 1e-5 else Activation.RELU
        name = results[0] if len(results) == 1 else results[0].removesuffix("[0]")
        return Layer(name, op, inputs, outputs, activation), declared

    def _bounds(self, run: list[onnx.NodeProto], name: str) -> Range:
        for node in run:
            if node.op_type in ("Clip", "QuantizeLinear"):
                first, second = (self.constants[operand][()] for operand in node.input[1:])
                return (
                    Range(first, second)
                    if node.op_type == "Clip"
                    else Quantizer(first, int(second), second.dtype == np.int8).range
                )
        return self.ranges.get(name + INTEGER_SIDE) or self.ranges[name]

    def _parameters(self, node: onnx.NodeProto, result: str) -> Declared:
        if node.op_type == "PRelu":
            return Declared(weight=np.ones(self._shape(result)[0], f32))
        if node.op_type not in ("Conv", "ConvTranspose", "BatchNormalization"):
            return Declared()
        weight, bias, *statistics = [self.constants[name] for name in node.input[1:]] + [None] * (3 - len(node.input))
        if node.op_type == "ConvTranspose":
            weight = swap_channel_axes(weight, _attributes(node)["group"])
        if statistics:
            weight = weight / np.sqrt(statistics[1] + f32(_attributes(node)["epsilon"]))
            bias = bias - statistics[0] * weight
        return Declared(None, weight, bias)

    def _op(self, node: onnx.NodeProto, result: str) -> ops.Op:
        attributes, shape = _attributes(node), self._shape(result)
        operands = [self.constants.get(name) for name in node.input[1:]]
        match node.op_type:
            case "Conv":
                channels = getattr(operands[0], "codes", operands[0]).shape  # type: ignore[union-attr]
                return ops.Conv(
                    channels[1] * attributes["group"], channels[0], _window(attributes), attributes["group"]
                )
            case "ConvTranspose":
                return ops.Deconv(
                    len(self.constants[node.input[1]]), shape[0], _window(attributes), attributes["group"]
                )
            case "BatchNormalization" | "PRelu":
                return ops.Scale(shape[0])
            case "MaxPool" | "AveragePool":
                return ops.Pool("max" if node.op_type == "MaxPool" else "average", _window(attributes))
            case "GlobalMaxPool" | "GlobalAveragePool":
                return ops.GlobalPool("max" if node.op_type == "GlobalMaxPool" else "average", self._is_flat(result))
            case "Concat":
                return ops.Concat(2 if self._is_flat(result) else attributes["axis"] - 1)
            case "Split":
                return ops.Slice(tuple(self.constants[node.input[1]].tolist()))
            case "Slice":
                return ops.Crop(tuple(self.constants[node.input[1]].tolist()), shape[1:])
            case "Resize":
                mode = "nearest" if attributes["mode"] == b"nearest" else "bilinear"
                return ops.Resize(mode, int(self.constants[node.input[2]][2]))  # type: ignore[arg-type]
        plain = {
            "Add": ops.Eltwise("sum"),
            "Mul": ops.Eltwise("product"),
            "Flatten": ops.Flatten(),
            "ArgMax": ops.ArgMax(),
        }
        return plain[node.op_type]

    def _is_flat(self, name: str) -> bool:
        return len(self.dimensions[name]) == 2

    def _shape(self, name: str) -> ops.Shape:
        channels, height, width = [1, 1, *self.dimensions[name][1:]][-3:]
        return channels, height, width


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _window(attributes: dict[str, Any]) -> Window:
    pairs = (tuple(attributes.get(name, (1, 1))[:2]) for name in ("kernel_shape", "strides", "pads", "dilations"))
    return Window(*pairs, rounding="ceil" if attributes.get("ceil_mode") else "floor")  # type: ignore[misc, arg-type]
