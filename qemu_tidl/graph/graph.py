"""Layers and the graph that joins them by data id."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from math import prod
from typing import TypeVar

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.graph import ops
from qemu_tidl.graph.liveness import last_uses
from qemu_tidl.graph.ops import Shape

MAX_TENSOR_VALUES = 1 << 29

_PASSES_FACTORS = (ops.Pooling, ops.Resize, ops.Flatten, ops.Slice, ops.Crop, ops.TrainingOnly)

Item = TypeVar("Item")
Value = TypeVar("Value")


class Activation(Enum):
    NONE = ""
    RELU = "ReLU"
    RELU6 = "ReLU6"
    PRELU = "PReLU"

    @property
    def rectifies(self) -> bool:
        return self in (Activation.RELU, Activation.RELU6)

    @property
    def bounds(self) -> tuple[float, float]:
        """The real values that can leave the activation."""
        return 0.0 if self.rectifies else -float("inf"), 6.0 if self is Activation.RELU6 else float("inf")


@dataclass(frozen=True)
class Layer:
    """One layer on the device: an op, then an activation, then a merged pool."""

    name: str
    op: ops.Op
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    activation: Activation = Activation.NONE
    pool: ops.Pool | None = None
    sources: tuple[str, ...] = ()
    """The user's modules or ONNX nodes that it came from."""

    def __str__(self) -> str:
        return f"layer '{self.name}' ({self.op})"

    def output_shapes(self, inputs: Sequence[Shape]) -> tuple[Shape, ...]:
        with blame(self):
            shapes = self.op.output_shapes(inputs)
            if self.pool:
                shapes = self.pool.output_shapes(shapes)
            for shape in shapes:
                if min(shape) < 1 or prod(shape) > MAX_TENSOR_VALUES:
                    raise TidlError(
                        f"its output would be {ops.shape_text(shape)}, and a tensor must hold "
                        f"1 to {MAX_TENSOR_VALUES:,} values"
                    )
        return shapes

    @property
    def description(self) -> str:
        return " + ".join(filter(None, [str(self.op), self.activation.value, str(self.pool or "")]))


@dataclass(frozen=True)
class Graph:
    """Layers in running order. Building one checks the order and every shape."""

    layers: tuple[Layer, ...]
    outputs: tuple[int, ...]
    shapes: dict[int, Shape] = field(init=False, compare=False, repr=False)
    ranks: dict[int, int] = field(init=False, compare=False, repr=False)
    """How many axes each tensor has in the user's model."""
    producers: dict[int, Layer] = field(init=False, compare=False, repr=False)
    consumers: dict[int, list[Layer]] = field(init=False, compare=False, repr=False)
    last_reads: list[set[int]] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        last_reads = last_uses([layer.inputs for layer in self.layers], self.outputs)
        tables = {"shapes": {}, "ranks": {}, "producers": {}, "consumers": defaultdict(list), "last_reads": last_reads}
        for name, table in tables.items():
            object.__setattr__(self, name, table)
        for layer in self.layers:
            self._add(layer)
        if unknown := set(self.outputs) - set(self.shapes):
            raise TidlError(f"no layer writes the output tensor {min(unknown)}")

    def _add(self, layer: Layer) -> None:
        for data_id in layer.inputs:
            if data_id not in self.shapes:
                raise TidlError(
                    f"layer '{layer.name}' reads tensor {data_id}, which no earlier layer writes: "
                    "the graph has a cycle or is out of order"
                )
            self.consumers[data_id].append(layer)
        shapes = layer.output_shapes(self.input_shapes(layer))
        if len(shapes) != len(set(layer.outputs) - set(self.shapes)) or len(shapes) != len(layer.outputs):
            raise TidlError(f"layer '{layer.name}' needs {len(shapes)} new data ids, and has {layer.outputs}")
        self.shapes.update(zip(layer.outputs, shapes, strict=True))
        rank = layer.op.output_rank(self.ranks[layer.inputs[0]] if layer.inputs else 4)
        self.ranks.update(dict.fromkeys(layer.outputs, rank))
        self.producers.update(dict.fromkeys(layer.outputs, layer))

    def walk(
        self, items: Iterable[Item], visit: Callable[[Item, list[Value]], Sequence[Value]], keep_all: bool = True
    ) -> dict[int, Value]:
        """Every tensor's value by data id, be it integers, a format or anything else that passes from layer to layer.

        `items` has one entry per layer. `visit` turns an entry and the values of that layer's inputs into those of
        its outputs. Without `keep_all`, a value that is no output of the graph is dropped after its last use.
        """
        values: dict[int, Value] = {}
        for layer, item, done in zip(self.layers, items, self.last_reads, strict=True):
            values.update(zip(layer.outputs, visit(item, [values[data_id] for data_id in layer.inputs]), strict=True))
            if not keep_all:
                for data_id in done:
                    del values[data_id]
        return values

    @property
    def inputs(self) -> tuple[int, ...]:
        return tuple(layer.outputs[0] for layer in self.layers if isinstance(layer.op, ops.Input))

    def input_shapes(self, layer: Layer) -> tuple[Shape, ...]:
        return tuple(self.shapes[data_id] for data_id in layer.inputs)

    def tensor_name(self, data_id: int) -> str:
        layer = self.producers[data_id]
        return layer.name if len(layer.outputs) == 1 else f"{layer.name}[{layer.outputs.index(data_id)}]"

    def sole_reader(self, data_id: int) -> Layer | None:
        """The layer that reads a tensor, if nothing else does."""
        readers = self.consumers[data_id]
        return readers[0] if len(readers) == 1 and data_id not in self.outputs else None

    def telling_span(self, layer: Layer) -> tuple[float, float]:
        """The outputs that its activation lets through, and that its readers can tell apart."""
        (low, high), readers = layer.activation.bounds, self.consumers[layer.outputs[0]]
        spans = [reader.op.telling_span for reader in readers if isinstance(reader.op, ops.Pointwise)]
        if not spans or len(spans) < len(readers) or layer.outputs[0] in self.outputs or not layer.inputs:
            return low, high
        return max(low, min(span[0] for span in spans)), min(high, max(span[1] for span in spans))

    def ends_in_weights(self, data_id: int) -> bool:
        """Whether every way on from this tensor does, so that a factor on it can be taken out again."""
        pending = [data_id]
        while pending:
            if (data_id := pending.pop()) in self.outputs:
                return False
            for reader in self.consumers[data_id]:
                if isinstance(reader.op, _PASSES_FACTORS):
                    pending += reader.outputs
                elif not isinstance(reader.op, ops.Weighted) or reader.activation is Activation.PRELU:
                    return False
        return True

    @cached_property
    def all_macs(self) -> int:
        return sum(map(self.macs, self.layers))

    def macs(self, layer: Layer) -> int:
        """Multiply-accumulates per frame, without the merged activation and pool."""
        if isinstance(layer.op, ops.MatrixProduct):
            return prod(self.shapes[layer.outputs[0]]) * self.shapes[layer.inputs[0]][2]
        if not isinstance(layer.op, ops.Weighted):
            return 0
        inputs = self.input_shapes(layer)
        per_value = prod(layer.op.weight_shape[1:])
        if isinstance(layer.op, ops.Deconv):
            return prod(inputs[0][1:]) * layer.op.out_channels * per_value
        return prod(layer.op.output_shapes(inputs)[0]) * per_value
