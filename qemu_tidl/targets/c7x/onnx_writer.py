"""The ONNX file for TI's compiler: float parameters, a Clip for each range that takes one, and every shape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qemu_tidl.fixed.arrays import swap_channel_axes
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.targets.base import Network
from qemu_tidl.targets.c7x import windows
from qemu_tidl.targets.c7x.naming import layer_type
from qemu_tidl.targets.c7x.record import C7xRecord, Declared, Range, as_convolution, f32, values_of
from qemu_tidl.targets.c7x.roles import vanishes
from qemu_tidl.targets.c7x.twins import Twins

_PURPOSE = "For TI's compiler, with compile_options.json. Elsewhere its results are only close to the device's."
_NEAREST = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_BILINEAR = {"mode": "linear", "coordinate_transformation_mode": "half_pixel"}
_OPSETS = {"HardSwish": 14, "Mish": 18}
_TABLES = {"hardsigmoid": "HardSigmoid", "hardswish": "HardSwish"}
_WITHOUT_RANGE = ("Reshape", "Transpose", "Slice", "MaxPool", "Resize", "ArgMax")


@dataclass(frozen=True)
class Written:
    """A tensor of the file that one of the compiler's layers may be named after."""

    name: str
    dimensions: tuple[int, ...]
    types: tuple[str, ...]
    """Those that this layer may have, since a reshape may vanish and hand its name to the layer before."""
    range: Range
    format: Format


def _operator(op: ops.Pointwise) -> str:
    return _TABLES.get(op.name, op.name.title())


class Writer:
    """The node that writes a tensor has that tensor's name."""

    def __init__(self, network: Network, names: dict[int, str]) -> None:
        self.network, self.graph, self.names = network, network.graph, names
        self.written: list[Written] = []
        self.filter_inputs: list[tuple[ops.Op, Written]] = []
        self._tensors: dict[int, Written] = {}
        self._maps: dict[int, Written] = {}
        """For a flat tensor, its values as C x 1 x 1, if a layer wrote them so."""
        tables = (_operator(layer.op) for layer in self.graph.layers if isinstance(layer.op, ops.Pointwise))
        self._opset = max([13, *(_OPSETS.get(kind, 0) for kind in tables)])
        self._file, self._twins = onnx.GraphProto(name="model"), Twins()
        for layer, record in zip(self.graph.layers, network.records, strict=True):
            self._layer(layer, record)
        self._outputs = [self._tensor(data_id).name for data_id in self.graph.outputs]

    @property
    def node_count(self) -> int:
        return len(self._file.node)

    def serialized(self) -> bytes:
        declared = {value.name: value for value in self._file.value_info}
        graph = onnx.GraphProto(name="model", node=self._file.node, input=self._file.input)
        graph.output.extend(declared.pop(name) for name in self._outputs)
        graph.value_info.extend(declared.values())
        opsets = [helper.make_opsetid("", self._opset)]
        model = helper.make_model(
            graph,
            opset_imports=opsets,
            ir_version=7 + (self._opset > 14),
            producer_name="qemu_tidl",
            doc_string=_PURPOSE,
        )
        model.graph.initializer.extend(self._file.initializer)
        return model.SerializeToString()

    def _layer(self, layer: Layer, record: C7xRecord) -> None:
        op, data_id, declared = layer.op, layer.outputs[0], record.declared
        name, dimensions = self.names[data_id], (1, *self.graph.shapes[data_id])
        result = Written(
            name, dimensions, (layer_type(op),), declared.bounds or Range(f32(0), f32(255)), record.formula.output
        )
        if isinstance(op, ops.Input):
            self._tensors[data_id] = self._input(
                op, replace(result, dimensions=(1, dimensions[3]) if op.flat else dimensions), declared
            )
        elif isinstance(op, ops.Dense):
            conv = as_convolution(op)
            assert isinstance(conv, ops.Conv)
            x = self._maps.get(layer.inputs[0]) or self._reshape(
                self._tensor(layer.inputs[0]), f"{name}:input", (1, op.in_features, 1, 1)
            )
            result = replace(result, name=f"{name}:map", dimensions=(1, op.out_features, 1, 1))
            self._maps[data_id] = self._weighted(conv, x, declared, result)
        elif vanishes(self.graph, layer) and not self._is_single_average(layer.inputs[0]):
            self._maps[data_id] = self._tensor(layer.inputs[0])
        elif isinstance(op, ops.Slice):
            self._parts(layer, op)
        else:
            inputs = [self._tensor(source) for source in layer.inputs]
            if not isinstance(op, ops.ArgMax):
                result = replace(result, dimensions=(1, *dimensions[5 - self.graph.ranks[data_id] :]))
            self._tensors[data_id] = self._op(layer, inputs, declared, result)

    def _tensor(self, data_id: int) -> Written:
        """In the shape that the model gives it. A Linear's output is flattened only if something needs that."""
        if data_id not in self._tensors:
            source = self._maps[data_id]
            self._tensors[data_id] = self._reshape(source, self.names[data_id], (1, prod(source.dimensions)))
        return self._tensors[data_id]

    def _input(self, op: ops.Input, result: Written, declared: Declared) -> Written:
        kind = TensorProto.UINT8 if declared.arrives else TensorProto.FLOAT
        self._file.input.append(helper.make_tensor_value_info(result.name, kind, result.dimensions))
        if declared.arrives:
            return self._node("Cast", [result.name], replace(result, name=f"{result.name}:float"), to=TensorProto.FLOAT)
        self.written.append(result)
        return result

    def _op(self, layer: Layer, inputs: list[Written], declared: Declared, result: Written) -> Written:
        op, x, names = layer.op, inputs[0], [x.name for x in inputs]
        result = result if declared.bounds or isinstance(op, ops.ArgMax) else replace(result, range=x.range)
        match op:
            case ops.Weighted() | ops.Pool() if len(x.dimensions) == 2:
                row = self._reshape(x, f"{result.name}:input", (1, 1, *x.dimensions))
                as_map = replace(result, name=f"{result.name}:map", dimensions=row.dimensions)
                row = self._op(layer, [row], declared, as_map)
                return self._reshape(row, result.name, result.dimensions)
            case ops.Weighted():
                if isinstance(op, ops.Conv) and self._is_single_average(layer.inputs[0]):
                    # Without these, the compiler would turn a 1x1 convolution into an inner product.
                    flat = self._reshape(x, f"{result.name}:flat", x.dimensions[:2])
                    x = self._reshape(flat, f"{result.name}:input", x.dimensions)
                return self._weighted(op, x, declared, result)
            case ops.Eltwise():
                for index, data_id in enumerate(layer.inputs):
                    gate = self.graph.producers[data_id]
                    if gate.op == ops.Pointwise("sigmoid") and gate.inputs[0] in layer.inputs:  # it would become a SiLU
                        names[index] = self._apart(inputs[index], f"{result.name}:gate").name
                return self._clipped({"sum": "Add", "product": "Mul"}.get(op.kind, op.kind.title()), names, result)
            case ops.MatrixProduct():
                return self._node("MatMul", names, result)
            case ops.AxisSoftmax():
                return self._node("Softmax", names, result, axis=op.axis + 1)
            case ops.LayerNorm():
                return self._layer_norm(op, x, result)
            case ops.Reshape():
                return self._reshape(x, result.name, result.dimensions)
            case ops.Transpose():
                return self._transposed(op, x, result)
            case ops.Part():
                return self._slice(x, result.name, op.axis + 1, op.start, op.stop - op.start)
            case ops.Pad(borders=(left, right, top, bottom)):
                pads = self._constant(result.name, "pads", np.array([0, 0, top, left, 0, 0, bottom, right], np.int64))
                padded = self._node("Pad", [x.name, pads], replace(result, name=f"{result.name}:padded"))
                # Merged into a reader, an uneven Pad would end up on the wrong side.
                return self._reshape(padded, result.name, result.dimensions)
            case ops.Concat():
                return self._clipped("Concat", names, result, axis=1 if len(x.dimensions) == 2 else op.axis + 1)
            case ops.Pool(window=window):
                geometry = {"kernel_shape": window.kernel, "strides": window.stride, "pads": window.padding * 2}
                geometry |= {"count_include_pad": 1} if op.kind == "average" else {}  # type: ignore[dict-item]
                overhangs = windows.overhangs(window, (x.dimensions[2], x.dimensions[3]))
                return self._node(f"{op.kind.title()}Pool", names, result, ceil_mode=int(overhangs), **geometry)
            case ops.GlobalPool(flat=flat):
                pooled = replace(result, name=result.name + ":map" * flat, dimensions=(*x.dimensions[:2], 1, 1))
                pooled = self._node("GlobalAveragePool", names, pooled)
                return self._reshape(pooled, result.name, result.dimensions) if flat else pooled
            case ops.Crop(offset=(top, left), size=(height, width)):
                if width == x.dimensions[3]:
                    return self._slice(x, result.name, 2, top, height)
                x = self._slice(x, f"{result.name}:rows", 2, top, height) if height < x.dimensions[2] else x
                return self._slice(x, result.name, 3, left, width)
            case ops.Resize(mode=mode, factor=factor):
                scales = self._constant(result.name, "scales", np.array([1, 1, factor, factor], f32))
                return self._node(
                    "Resize", [x.name, "", scales], result, **(_NEAREST if mode == "nearest" else _BILINEAR)
                )
            case ops.Pointwise():
                return self._table(op, x, result)
            case ops.ArgMax():
                return self._node("ArgMax", names, result, axis=1, keepdims=1)
        assert isinstance(op, ops.Flatten)
        return self._reshape(x, result.name, result.dimensions)

    def _table(self, op: ops.Pointwise, x: Written, result: Written) -> Written:
        name, step = result.name, partial(self._step, result)
        if op.name not in ("silu", "gelu"):
            attributes = {key: value for key, value in (("alpha", op.alpha), ("beta", op.beta)) if value}
            return self._node(_operator(op), [x.name], result, **attributes)
        # The compiler makes one layer of exactly these nodes.
        if op.name == "silu":
            x = self._apart(x, f"{name}:apart") if self._twins.has("Sigmoid", [x.name], {}) else x
            return self._node("Mul", [x.name, step("Sigmoid", x.name)], result)
        root, one, half = (
            self._constant(name, role, np.array(n, f32)) for role, n in (("root", 2**0.5), ("one", 1), ("half", 0.5))
        )
        x = self._apart(x, f"{name}:apart") if self._twins.has("Div", [x.name, root], {}) else x
        return self._node(
            "Mul", [step("Mul", x.name, step("Add", step("Erf", step("Div", x.name, root)), one)), half], result
        )

    def _layer_norm(self, op: ops.LayerNorm, x: Written, result: Written) -> Written:
        """Spelled out, since the compiler gives ONNX's operator a further layer for its weight."""
        name, step = result.name, partial(self._step, result)
        two, epsilon = (
            self._constant(name, role, np.array(n, f32)) for role, n in (("two", 2), ("epsilon", op.epsilon))
        )
        axes = [self._constant(name, "axes", np.array([-1]))] if self._opset >= 18 else []
        column = replace(result, dimensions=(*result.dimensions[:-1], 1))
        attributes: dict[str, Any] = {"keepdims": 1} if axes else {"keepdims": 1, "axes": [-1]}
        x = self._apart(x, f"{name}:apart") if self._twins.has("ReduceMean", [x.name, *axes], attributes) else x
        centred = step("Sub", x.name, self._step(column, "ReduceMean", x.name, *axes, **attributes))
        variance = self._step(
            replace(column, name=f"{name}:square"), "ReduceMean", step("Pow", centred, two), *axes, **attributes
        )
        return self._node(
            "Div", [centred, self._step(column, "Sqrt", self._step(column, "Add", variance, epsilon))], result
        )

    def _step(self, result: Written, kind: str, *inputs: str, **attributes: Any) -> str:
        """A node that becomes no layer of its own."""
        self._append(kind, inputs, name := f"{result.name}:{kind}", result.dimensions, attributes)
        return name

    def _transposed(self, op: ops.Transpose, x: Written, result: Written) -> Written:
        """With more axes than its neighbours have, so that onnxruntime does not push it through them."""
        ones = max(1, 5 - len(op.order))
        x = self._reshape(x, f"{result.name}:input", (1,) * ones + op.dimensions)
        order = [*range(ones), *(axis + ones for axis in op.order)]
        moved = replace(result, name=f"{result.name}:moved", dimensions=tuple(x.dimensions[axis] for axis in order))
        return self._reshape(self._node("Transpose", [x.name], moved, perm=order), result.name, result.dimensions)

    def _apart(self, x: Written, name: str) -> Written:
        """The same tensor under another name. The compiler drops this Reshape again, once it has merged nodes."""
        return self._reshape(x, name, x.dimensions, self._twins.new_spelling(x.name, x.dimensions))

    def _is_single_average(self, data_id: int) -> bool:
        op = self.graph.producers[data_id].op
        return isinstance(op, ops.Pooling) and op.kind == "average" and self.graph.shapes[data_id][1:] == (1, 1)

    def _parts(self, layer: Layer, op: ops.Slice) -> None:
        """One Slice for each part that is read, since a Split cannot be given its ranges."""
        for data_id, count, stop in zip(layer.outputs, op.channels, np.cumsum(op.channels).tolist(), strict=True):
            if self.graph.consumers[data_id] or data_id in self.graph.outputs:
                self._tensors[data_id] = self._slice(
                    self._tensor(layer.inputs[0]), self.names[data_id], 1, stop - count, count
                )

    def _weighted(self, op: ops.Weighted, x: Written, declared: Declared, result: Written) -> Written:
        if declared.slope is not None:
            return self._node(
                "PRelu", [x.name, self._constant(result.name, "slope", declared.slope.reshape(-1, 1, 1))], result
            )
        weight = values_of(declared.weight).reshape(op.weight_shape)
        parameters = {"weight": swap_channel_axes(weight, op.groups) if isinstance(op, ops.Deconv) else weight}
        if declared.bias is not None or isinstance(op, ops.Scale):
            parameters["bias"] = np.zeros(len(weight)) if declared.bias is None else values_of(declared.bias)
        if isinstance(op, ops.Scale):
            parameters |= {"mean": np.zeros(len(weight)), "var": np.ones(len(weight))}
        inputs = [
            x.name,
            *(self._constant(result.name, role, values.astype(f32)) for role, values in parameters.items()),
        ]
        if not isinstance(op, ops.Filter):
            return self._clipped("BatchNormalization", inputs, result, epsilon=0.0)
        self.filter_inputs.append((op, x))
        window, kind = op.window, "Conv" if isinstance(op, ops.Conv) else "ConvTranspose"
        geometry = {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilation}
        return self._clipped(
            kind, inputs, result, pads=window.padding + window.far_padding, group=op.groups, **geometry
        )

    def _slice(self, x: Written, name: str, axis: int, start: int, count: int) -> Written:
        bounds = {"starts": start, "ends": start + count, "axes": axis, "steps": 1}
        inputs = [x.name, *(self._constant(name, role, np.array([value], np.int64)) for role, value in bounds.items())]
        dimensions = (*x.dimensions[:axis], count, *x.dimensions[axis + 1 :])
        return self._node("Slice", inputs, replace(x, name=name, dimensions=dimensions, types=("Slice", "Crop")))

    def _reshape(self, x: Written, name: str, dimensions: tuple[int, ...], spelling: Sequence[int] = ()) -> Written:
        result = replace(x, name=name, dimensions=dimensions, types=tuple(dict.fromkeys([*x.types, "Reshape"])))
        shape = self._constant(name, "shape", np.array(spelling or dimensions, np.int64))
        return self._node("Reshape", [x.name, shape], result)

    def _clipped(self, kind: str, inputs: Sequence[str], result: Written, **attributes: Any) -> Written:
        raw = f"{result.name}:{kind}"
        self._append(kind, inputs, raw, result.dimensions, attributes)
        ends = {"min": result.range.low, "max": result.range.high}
        return self._node(
            "Clip", [raw, *(self._constant(result.name, role, np.array(end)) for role, end in ends.items())], result
        )

    def _node(self, kind: str, inputs: Sequence[str], result: Written, **attributes: Any) -> Written:
        self._append(kind, inputs, result.name, result.dimensions, attributes)
        self.written.append(result)
        return result

    def _append(self, kind: str, inputs: Sequence[str], name: str, dimensions: Sequence[int], attributes: dict) -> None:
        if kind not in _WITHOUT_RANGE and self._twins.has(kind, inputs, attributes):
            # Merged, the two would not keep their own ranges.
            x = next(x for x in self.written if x.name == inputs[0])
            inputs = [self._apart(x, f"{name}:apart").name, *inputs[1:]]
        self._twins.add_node(name, kind, inputs, attributes)
        self._file.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        element = TensorProto.INT64 if kind == "ArgMax" else TensorProto.FLOAT
        self._file.value_info.append(helper.make_tensor_value_info(name, element, dimensions))

    def _constant(self, owner: str, role: str, values: np.ndarray) -> str:
        self._file.initializer.append(numpy_helper.from_array(values, name := f"{owner}:{role}"))
        self._twins.add_constant(name, values)
        return name
