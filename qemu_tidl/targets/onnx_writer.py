"""A recorded model as a float ONNX file: opset 9, BatchNorm folded, every shape static.

That is what TI's importers read, and torch's own exporter no longer writes it.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qemu_tidl.fixed.arrays import Array, swap_channel_axes
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.graph.window import Pair, Window
from qemu_tidl.targets.base import Parameters


def to_onnx(graph: Graph, parameters: Sequence[Parameters], names: dict[int, str]) -> onnx.ModelProto:
    """`names` gives each tensor's name in the file."""
    return _Writer(graph, names).model(parameters)


class _Writer:
    """Each layer becomes a run of nodes, of which only the last writes a tensor that the file declares."""

    def __init__(self, graph: Graph, names: dict[int, str]) -> None:
        self.graph, self.ranks, self.names = graph, graph.ranks, names
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []

    def model(self, parameters: Sequence[Parameters]) -> onnx.ModelProto:
        for layer, values in zip(self.graph.layers, parameters, strict=True):
            self._layer(layer, values)
        model = helper.make_model(
            helper.make_graph(self.nodes, "model", [], [self._value(i) for i in self.graph.outputs]),
            opset_imports=[helper.make_opsetid("", 9)],
            ir_version=4,
            producer_name="qemu_tidl",
            doc_string="The float network. Its results are close to the device's, not equal to them.",
        )
        model.graph.input.extend(map(self._value, self.graph.inputs))
        inner = set(self.graph.shapes) - {*self.graph.inputs, *self.graph.outputs}
        model.graph.value_info.extend(map(self._value, sorted(inner)))
        model.graph.initializer.extend(self.initializers)
        return model

    def _dimensions(self, data_id: int) -> list[int]:
        shape = self.graph.shapes[data_id]
        return [1, *{2: (prod(shape),), 3: shape[1:], 4: shape}[self.ranks[data_id]]]

    def _value(self, data_id: int) -> onnx.ValueInfoProto:
        kind = TensorProto.INT64 if isinstance(self.graph.producers[data_id].op, ops.ArgMax) else TensorProto.FLOAT
        return helper.make_tensor_value_info(self.names[data_id], kind, self._dimensions(data_id))

    def _constant(self, layer: Layer, role: str, values: Array) -> str:
        self.initializers.append(numpy_helper.from_array(values, f"{layer.name}:{role}"))
        return self.initializers[-1].name

    def _node(self, layer: Layer, kind: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = f"{layer.name}:{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _layer(self, layer: Layer, parameters: Parameters) -> None:
        if not layer.inputs:
            return
        first = len(self.nodes)
        x = self._op(layer, [self.names[data_id] for data_id in layer.inputs], parameters)
        if layer.activation is Activation.RELU:
            x = self._node(layer, "Relu", [x])
        elif layer.activation is Activation.RELU6:
            x = self._node(layer, "Clip", [x], min=0.0, max=6.0)
        elif parameters.slope is not None:
            slope = parameters.slope.reshape(-1, *[1] * (self.ranks[layer.outputs[0]] - 2))
            x = self._node(layer, "PRelu", [x, self._constant(layer, "slope", slope)])
        if layer.pool:
            self._pool(layer, layer.pool, x, layer.op.output_shapes(self.graph.input_shapes(layer))[0][1:])
        self.nodes[first].name = layer.name
        self.nodes[-1].output[:] = [self.names[data_id] for data_id in layer.outputs]

    def _reshape(self, layer: Layer, x: str, dimensions: Sequence[int]) -> str:
        shape = self._constant(layer, f"shape{len(self.nodes)}", np.array(dimensions, np.int64))
        return self._node(layer, "Reshape", [x, shape])

    def _op(self, layer: Layer, inputs: list[str], parameters: Parameters) -> str:
        op, size = layer.op, self.graph.shapes[layer.inputs[0]][1:]
        match op:
            case ops.Weighted():
                return self._weighted(layer, op, inputs[0], parameters, self.ranks[layer.outputs[0]] == 2)
            case ops.Pool():
                return self._pool(layer, op, inputs[0], size)
            case ops.GlobalPool():
                pooled = self._node(layer, f"Global{op.kind.title()}Pool", inputs)
                return self._reshape(layer, pooled, self._dimensions(layer.outputs[0])) if op.flat else pooled
            case ops.Eltwise():
                return self._node(layer, {"sum": "Add", "max": "Max", "product": "Mul"}[op.kind], inputs)
            case ops.Concat():
                return self._node(layer, "Concat", inputs, axis=1 if self.ranks[layer.outputs[0]] == 2 else op.axis + 1)
            case ops.Slice():
                return self._node(layer, "Split", inputs, axis=1, split=op.channels)
            case ops.Crop():
                ends = [start + length for start, length in zip(op.offset, op.size, strict=True)]
                return self._node(layer, "Slice", inputs, axes=[2, 3], starts=op.offset, ends=ends)
            case ops.ArgMax():
                return self._node(layer, "ArgMax", inputs, axis=1, keepdims=self.ranks[layer.outputs[0]] - 3)
        assert isinstance(op, ops.Flatten | ops.Softmax)
        return self._node(layer, type(op).__name__, inputs, axis=1)

    def _weighted(self, layer: Layer, op: ops.Weighted, x: str, parameters: Parameters, flat: bool = False) -> str:
        weight: Array = parameters.weight
        bias: Array = parameters.bias
        if isinstance(op, ops.Deconv):
            weight = swap_channel_axes(weight, op.groups)
        if bias is None and not isinstance(op, ops.Filter):
            bias = np.zeros(len(weight), np.float32)
        if isinstance(op, ops.Scale) and flat:
            scaled = self._node(layer, "Mul", [x, self._constant(layer, "weight", weight)])
            return self._node(layer, "Add", [scaled, self._constant(layer, "bias", bias)])
        inputs = [
            x,
            self._constant(layer, "weight", weight),
            *([] if bias is None else [self._constant(layer, "bias", bias)]),
        ]
        if isinstance(op, ops.Filter):
            return self._filter(layer, op, inputs)
        if isinstance(op, ops.Dense):
            return self._node(layer, "Gemm", inputs, alpha=1.0, beta=1.0, transB=1)
        statistics = [
            self._constant(layer, role, np.full(len(weight), n, np.float32)) for role, n in (("mean", 0), ("var", 1))
        ]
        return self._node(layer, "BatchNormalization", inputs + statistics, epsilon=0.0)

    def _filter(self, layer: Layer, op: ops.Filter, inputs: list[str]) -> str:
        window, kind = op.window, "Conv" if isinstance(op, ops.Conv) else "ConvTranspose"
        geometry = {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilation}
        return self._node(layer, kind, inputs, pads=window.padding * 2, group=op.groups, **geometry)

    def _pool(self, layer: Layer, pool: ops.Pool, x: str, size: Pair) -> str:
        """Opset 9 has no `ceil_mode`; more padding at the far edge does the same."""
        window = pool.window
        left, right, top, bottom = window.borders(size)
        geometry = {"kernel_shape": window.kernel, "strides": window.stride, "pads": (top, left, bottom, right)}
        if pool.kind == "max":
            return self._node(layer, "MaxPool", [x], **geometry)
        x = self._node(layer, "AveragePool", [x], count_include_pad=1, **geometry)
        correction = _overhang_correction(window, size)
        return (
            x if (correction == 1).all() else self._node(layer, "Mul", [x, self._constant(layer, "edge", correction)])
        )


def _overhang_correction(window: Window, size: Pair) -> np.ndarray:
    return (prod(window.kernel) / window.areas(size)).astype(np.float32)
