"""Build a probe's network straight from integers, and run it under the emulated rule or a rival one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.runtime.integer_layer import IntegerLayer
from qemu_tidl.runtime.program import Program
from qemu_tidl.targets import Eve
from qemu_tidl.targets.base import Formula, History, Network, Operand
from qemu_tidl.targets.eve.record import Codes, EveRecord

PROBED = "probed"
"""The name of the layer whose rule is in question."""
CHANNELS, SIDE = 4, 32

_INPUT_Q = 4096
_WEIGHT_Q, _ZERO_WEIGHT = 32768, 127
_BIAS_Q = 65536


class Bench:
    """A network under construction. Tensor 0 is its input, and the last one added is its output."""

    def __init__(self) -> None:
        self.random = np.random.RandomState(0)  # NumPy promises that this stream never changes
        self._layers = [Layer("input", ops.Input((CHANNELS, SIDE, SIDE)), outputs=(0,))]
        self._records = [EveRecord(False, input_q=_INPUT_Q, group=0)]

    def noise(self, peak: int = 255) -> np.ndarray:
        return self.random.randint(peak + 1, size=(CHANNELS, SIDE, SIDE)).astype(np.uint8)

    def add(
        self,
        name: str,
        op: ops.Op,
        *inputs: int,
        weights: tuple[int, int] = (-127, 127),
        bias: int = 0,
        relu: bool = False,
    ) -> int:
        """Returns its data id. Weights are drawn from the given range, in which 128 stands for 1.0."""
        activation, record = Activation.RELU if relu else Activation.NONE, EveRecord(False)
        if isinstance(op, ops.Weighted):
            values = self.random.randint(weights[0], weights[1] + 1, size=op.weight_shape).astype(np.float32)
            biases = Codes(np.full(op.weight_shape[0], float(bias)), _BIAS_Q) if isinstance(op, ops.Scale) else None
            record = EveRecord(not relu, weight=Codes(values, _WEIGHT_Q, _ZERO_WEIGHT), bias=biases)
        elif isinstance(op, ops.Pool) and op.kind == "max":
            record = EveRecord(False, (0, 255))
        self._layers.append(Layer(name, op, inputs, (len(self._layers),), activation))
        self._records.append(record)
        return len(self._layers) - 1

    def witness(self, data_id: int) -> None:
        """Dumps hold no scale. A bias is multiplied by its input's Q, so this layer's values show that Q."""
        self.add("witness", ops.Scale(CHANNELS), data_id, weights=(128, 128), bias=1500, relu=True)

    def calibrated(self, frame: np.ndarray) -> Network:
        graph = Graph(tuple(self._layers), self._layers[-1].outputs)
        return Program(Network(Eve(), graph, tuple(self._records))).calibrate(frame).network


@dataclass(frozen=True)
class Site:
    """One layer about to run. A rival rule is a function that returns a changed copy."""

    layer: Layer
    record: EveRecord
    formula: Formula
    operands: Sequence[Operand]
    inputs: Sequence[np.ndarray]
    values: np.ndarray | None = None
    """The output, if the rival computes it itself."""

    def with_formula(self, **changes: Any) -> "Site":
        return replace(self, formula=replace(self.formula, **changes))

    def with_q(self, q: int) -> "Site":
        return self.with_formula(output=replace(self.formula.output, inverse_scale=q / 256))

    def with_layer(self, **changes: Any) -> "Site":
        return replace(self, layer=replace(self.layer, **changes))

    def with_values(self, values: np.ndarray) -> "Site":
        return replace(self, values=values.clip(*self.formula.limits))

    def sums(self) -> np.ndarray:
        return self._step().accumulate(self._tensors(), wide=True)[0].numpy().astype(np.int64)

    def output(self) -> np.ndarray:
        values = self._step()(self._tensors())[0][0].numpy() if self.values is None else self.values
        return values.astype(self.formula.output.dtype)

    def _step(self) -> IntegerLayer:
        return IntegerLayer(self.layer, self.formula, self.operands)

    def _tensors(self) -> list[torch.Tensor]:
        return [torch.from_numpy(x.astype(np.float32))[None] for x in self.inputs]


Rival = Callable[[Site], Site] | History
"""Another rule for the probed layer, or another range history."""


@dataclass(frozen=True)
class Probe:
    rule: str
    """What the emulation does."""
    network: Network
    frames: Sequence[np.ndarray]
    rivals: dict[str, tuple[str, Rival]]
    """By folder name, what the device might do instead: in words, and as code."""
    history: History = field(default_factory=History)

    def traces(self, rival: Rival | None = None) -> list[dict[int, np.ndarray]]:
        """Each frame's tensors."""
        if callable(rival):
            return [self._run_changed(frame, rival) for frame in self.frames]
        stream = Program(self.network).stream(rival or self.history)
        return [{data_id: tensor.values for data_id, tensor in stream.run(frame).items()} for frame in self.frames]

    def _run_changed(self, frame: np.ndarray, change: Callable[[Site], Site]) -> dict[int, np.ndarray]:
        network = self.network
        values, formats = {0: frame}, {0: network.formats[0]}
        for layer, record in zip(network.graph.layers[1:], network.records[1:], strict=True):
            operands, inputs = network.operands(layer, formats), [values[data_id] for data_id in layer.inputs]
            site = Site(layer, record, network.target.formula(layer, operands, record), operands, inputs)
            site = change(site) if layer.name == PROBED else site
            values[layer.outputs[0]], formats[layer.outputs[0]] = site.output(), site.formula.output
        return values
