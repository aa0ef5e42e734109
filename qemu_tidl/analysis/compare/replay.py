"""Run single layers again on a side's own inputs. This is the only part of `compare` that needs torch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from qemu_tidl.analysis.compare.results import Cause, Diagnosis
from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.runtime.program import Program
from qemu_tidl.targets.base import Network, Operand
from qemu_tidl.targets.dumps import Family


@dataclass(frozen=True)
class _Reinterpreted(Network):
    """A network whose layers read some tensors in other formats than those were written in."""

    overrides: Mapping[int, Format] = field(default_factory=dict)

    def operands(self, layer: Layer, formats: dict[int, Format]) -> list[Operand]:
        return super().operands(layer, {i: self.overrides.get(i, formats[i]) for i in layer.inputs})


class Replay:
    def __init__(self, network: Network, family: Family, dumped: Callable[[int, int], np.ndarray | None]) -> None:
        """`dumped(side, data_id)` gives a side's tensor, or None if that has to be computed."""
        self._network, self._family, self._dumped = network, family, dumped
        self._program = Program(network)
        self._computed: dict[tuple[int, int], np.ndarray | None] = {}

    def inputs(self, side: int, data_id: int) -> list[np.ndarray] | None:
        """What the layer that writes a tensor read on that side."""
        inputs = []
        for source in self._network.graph.producers[data_id].inputs:
            values, format = self._dumped(side, source), self._network.formats[source]
            if values is None:
                if (side, source) not in self._computed:
                    self._computed[side, source] = self.output(side, source)
                values = self._computed[side, source]
            if values is None or values.dtype != format.dtype or values.shape != self._network.graph.shapes[source]:
                return None
            inputs.append(values)
        return inputs or None

    def output(self, side: int, data_id: int) -> np.ndarray | None:
        inputs = self.inputs(side, data_id)
        is_emulated = not isinstance(self._network.graph.producers[data_id].op, ops.Unsupported)
        return None if inputs is None or not is_emulated else _run(self._program, data_id, inputs)

    def explain(self, side: int, data_id: int, actual: np.ndarray) -> Diagnosis | None:
        """A known mistake under which the layer gives exactly these values."""
        inputs = self.inputs(side, data_id)
        if inputs is None or (actual == actual.flat[0]).all():
            return None
        for program, values, diagnosis in self._mistakes(self._network.graph.producers[data_id], inputs):
            with suppress(TidlError):
                if np.array_equal(_run(program, data_id, values), actual):
                    return diagnosis
        return None

    def _mistakes(
        self, layer: Layer, inputs: list[np.ndarray]
    ) -> Iterator[tuple[Program, list[np.ndarray], Diagnosis]]:
        network, op = self._network, layer.op
        if isinstance(op, ops.Conv) and op.window.dilation != (1, 1):
            with suppress(TidlError):
                finding = "The values are exactly those of this convolution without its dilation."
                yield (
                    Program(without_dilation(network, layer)),
                    inputs,
                    Diagnosis(Cause.DENSE_KERNEL, finding, self._family.dilation_advice),
                )
        for index, source in enumerate(layer.inputs):
            values, format = inputs[index], network.formats[source]
            other = replace(format, signed=not format.signed)
            before, after = inputs[:index], inputs[index + 1 :]
            finding = f"The layer read tensor {source}, which is {format.dtype.name}, as {other.dtype.name}."
            advice = (
                "Check that tensor's element type in the network that the device loads (inElementType for an input)."
            )
            yield (
                self._reading({source: other}),
                [*before, values.view(other.dtype), *after],
                Diagnosis(Cause.SIGN, finding, advice),
            )
            if source in network.graph.inputs and len(values) == 3:
                finding = "The values are exactly those of the frame with its channels reversed: BGR for RGB."
                advice = "Feed the channels in the order that the model was trained on."
                yield self._program, [*before, values[::-1], *after], Diagnosis(Cause.CHANNEL_ORDER, finding, advice)

    def _reading(self, overrides: Mapping[int, Format]) -> Program:
        network = self._network
        return Program(_Reinterpreted(network.target, network.graph, network.records, overrides=overrides))


def without_dilation(network: Network, layer: Layer) -> Network:
    """The network with one convolution's taps moved next to its centre."""
    assert isinstance(layer.op, ops.Conv)
    window = layer.op.window
    top, left = (window.padding[axis] - (window.extent[axis] - window.kernel[axis]) // 2 for axis in (0, 1))
    plain = replace(layer, op=replace(layer.op, window=replace(window, dilation=(1, 1), padding=(top, left))))
    layers = tuple(plain if other is layer else other for other in network.graph.layers)
    return replace(network, graph=Graph(layers, network.graph.outputs))


def _run(program: Program, data_id: int, inputs: Sequence[np.ndarray]) -> np.ndarray:
    layer = program.graph.producers[data_id]
    return program.run_layer(layer, inputs)[layer.outputs.index(data_id)]
