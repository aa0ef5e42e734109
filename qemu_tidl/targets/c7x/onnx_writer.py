"""The ONNX file for TI's compiler: each layer's parameters, and its range as a Clip or as a QDQ pair."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.graph.window import Pair
from qemu_tidl.targets.base import Network, Parameters
from qemu_tidl.targets.c7x import naming
from qemu_tidl.targets.c7x.record import C7xRecord, Coded, Given, Quantizer, as_convolution, f32, values_of
from qemu_tidl.targets.onnx_writer import Writer


def encode(network: Network, as_qdq: bool) -> bytes:
    return _CompilerWriter(network.graph, as_qdq).model(network.records).SerializeToString()


class _CompilerWriter(Writer):
    opset, ir_version = 13, 7
    purpose = "For TI's compiler, with compile_options.json. Elsewhere its results are only close to the device's."

    def __init__(self, graph: Graph, as_qdq: bool) -> None:
        self.flat = naming.flat_tensors(graph)
        super().__init__(graph, {data_id: 2 if data_id in self.flat else 4 for data_id in graph.shapes})
        self.as_qdq = as_qdq
        self.quantizers: dict[int, Quantizer] = {}
        self.quantized_inputs: dict[int, str] = {}

    def _layer(self, layer: Layer, record: C7xRecord) -> None:
        first, given, quantizer = len(self.nodes), record.given, self._quantizer(layer, record)
        if isinstance(layer.op, ops.Input):
            if quantizer:
                self.quantized_inputs[layer.outputs[0]] = self._qdq(layer, layer.name, quantizer)
            return
        inputs = [self.quantized_inputs.get(i) or self.graph.tensor_name(i) for i in layer.inputs]
        on_a_map = naming.works_on_a_map(layer, self.flat)
        if given.weight is None:
            x = self._op(layer, inputs, Parameters())
        else:
            x = self._with_parameters(layer, self._as_map(layer, inputs[0]) if on_a_map else inputs[0], given)
        if quantizer:
            self._qdq(layer, x, quantizer)
        elif given.bounds is not None and given.range.clips:
            ends = {"min": given.range.low, "max": given.range.high}
            self._node(layer, "Clip", [x, *(self._constant(layer, role, np.array(end)) for role, end in ends.items())])
        if on_a_map:
            self._reshape(layer, self._call_last(layer.name + naming.MAP), self._dimensions(layer.outputs[0]))
        self._name_run(layer, first)

    def _as_map(self, layer: Layer, x: str) -> str:
        size = prod(self.graph.shapes[layer.inputs[0]])
        self._reshape(layer, x, (1, size, 1, 1) if isinstance(layer.op, ops.Dense) else (1, 1, 1, size))
        return self._call_last(layer.name + naming.RESHAPED_INPUT)

    def _call_last(self, name: str) -> str:
        self.nodes[-1].output[0] = name
        return name

    def _quantizer(self, layer: Layer, record: C7xRecord) -> Quantizer | None:
        """Calibration is skipped only if pools and resizes state a range too, although they keep their input's."""
        quantizer, format = record.given.bounds, record.kernel.output
        if quantizer is None and self.as_qdq and not isinstance(layer.op, ops.ArgMax):
            quantizer = self.quantizers.get(layer.inputs[0]) or Quantizer(
                f32(format.scale), format.zero_point, format.signed
            )
        if not isinstance(quantizer, Quantizer):
            return None
        self.quantizers.update(dict.fromkeys(layer.outputs, quantizer))
        return None if isinstance(layer.op, ops.Flatten | ops.Slice | ops.Crop) else quantizer

    def _qdq(self, layer: Layer, x: str, quantizer: Quantizer) -> str:
        grid = [
            self._constant(layer, "step", np.array(quantizer.step)),
            self._constant(
                layer, "zero_point", np.array(quantizer.zero_point, np.int8 if quantizer.signed else np.uint8)
            ),
        ]
        return self._node(layer, "DequantizeLinear", [self._node(layer, "QuantizeLinear", [x, *grid]), *grid])

    def _with_parameters(self, layer: Layer, x: str, given: Given) -> str:
        op = as_convolution(layer.op)
        assert isinstance(op, ops.Weighted)
        if isinstance(given.weight, Coded):
            assert isinstance(op, ops.Conv)
            inputs = [
                x,
                self._coded(
                    layer, "weight", given.weight.codes.reshape(op.weight_shape).astype(np.int8), given.weight.step
                ),
            ]
            if given.bias is not None:
                inputs.append(self._coded(layer, "bias", given.bias.codes.astype(np.int32), given.bias.step))
            return self._filter(layer, op, inputs)
        if given.slope is None or given.bias is not None or (given.weight != 1).any():
            x = self._weighted(layer, op, x, Parameters(given.weight.reshape(op.weight_shape), values_of(given.bias)))
        if given.slope is None:
            return x
        return self._node(layer, "PRelu", [x, self._constant(layer, "slope", given.slope.reshape(-1, 1, 1))])

    def _coded(self, layer: Layer, role: str, codes: np.ndarray, step: np.ndarray) -> str:
        parts = {role: codes, f"{role}_step": step, f"{role}_zero_point": np.zeros(len(step), codes.dtype)}
        return self._node(layer, "DequantizeLinear", [self._constant(layer, *part) for part in parts.items()], axis=0)

    def _op(self, layer: Layer, inputs: list[str], parameters: Parameters) -> str:
        def integers(**lists: Any) -> list[str]:
            return [self._constant(layer, role, np.array(values, np.int64)) for role, values in lists.items()]

        match layer.op:
            case ops.GlobalPool(kind=kind):
                return self._node(layer, f"Global{kind.title()}Pool", inputs)
            case ops.Slice(channels=channels):
                return self._node(layer, "Split", inputs + integers(split=channels), axis=1)
            case ops.Crop(offset=offset, size=size):
                return self._node(
                    layer, "Slice", inputs[:1] + integers(starts=offset, ends=np.add(offset, size), axes=(2, 3))
                )
            case ops.Resize(mode=mode, factor=factor):
                scales = self._constant(layer, "scales", np.array([1, 1, factor, factor], f32))
                sampling = {"mode": "linear", "coordinate_transformation_mode": "half_pixel"}
                if mode == "nearest":
                    sampling = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
                return self._node(layer, "Resize", [inputs[0], "", scales], **sampling)
        return super()._op(layer, inputs, parameters)

    def _pool(self, layer: Layer, pool: ops.Pool, x: str, size: Pair) -> str:
        window = pool.window
        overhangs = window.output_size(size) != replace(window, rounding="floor").output_size(size)
        geometry = {"kernel_shape": window.kernel, "strides": window.stride, "pads": window.padding * 2}
        counting = {"count_include_pad": 1} if pool.kind == "average" else {}
        return self._node(layer, f"{pool.kind.title()}Pool", [x], ceil_mode=int(overhangs), **geometry, **counting)
