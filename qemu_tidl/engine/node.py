"""A model's layers as it stores them, and how modules add theirs to a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from torch import Tensor, nn

from qemu_tidl.engine.source import Norm, Source, is_thawed
from qemu_tidl.engine.state import STATELESS, LayerState
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.targets.base import Placement, Span, Target

NO_SOURCE = Source()


@dataclass(frozen=True, eq=False)
class Node:
    """A layer, with all that its integers follow from."""

    layer: Layer
    state: LayerState = STATELESS
    source: Source = NO_SOURCE
    owner: nn.Module = STATELESS
    """The module that added it."""
    gain: float = 1.0
    """If its state has no range, its output covers this many times what its inputs do."""
    span: Span | None = None
    """If given, what its output covers, whatever its state and inputs say."""
    placement: Placement = None
    """If None, its state's."""

    def is_live(self, target: Target) -> bool:
        """Whether its BatchNorm follows the batch.

        Where weights have few levels, calibration's rounding is worth more than fresh statistics, which would move
        every weight off its level. Such a layer is frozen unless the user says otherwise.
        """
        if self.state._buffers["own_shift"] is not None and target.has_coarse_weights:
            return any(isinstance(x, Norm) and x.is_live and is_thawed(x.module) for x in self.source.affines)
        return self.source.is_live

    def unit(self, own: Any, inputs: Sequence[Any]) -> Any:
        """Of its output, given its state's and those of its inputs."""
        if self.state.range is not None:
            return 1.0 if own is None else own
        return inputs[0] if inputs and not isinstance(self.layer.op, ops.Softmax | ops.ArgMax) else 1.0

    def entering(self, real: Tensor) -> Tensor:
        """For an input: real values in the device's own unit."""
        return real if self.state.unit is None else real / self.state.unit

    def rewired(self, numbers: dict[int, int]) -> "Node":
        """With other data ids, for those in `numbers`."""
        inputs, outputs = (tuple(numbers.get(i, i) for i in ids) for ids in (self.layer.inputs, self.layer.outputs))
        return self.with_layer(inputs=inputs, outputs=outputs)

    def with_layer(self, **changes: object) -> "Node":
        return replace(self, layer=replace(self.layer, **changes))  # type: ignore[arg-type]


class Symbol(NamedTuple):
    """Stands for a tensor while a graph is built."""

    builder: "Builder"
    data_id: int
    frame_shape: ops.Shape
    rank: int

    @property
    def target(self) -> Target:
        return self.builder.target

    @property
    def sizes(self) -> tuple[int, ...]:
        return user_sizes(self.frame_shape, self.rank)

    def __str__(self) -> str:
        return ops.shape_text(("N", *self.sizes))


def user_sizes(shape: ops.Shape, rank: int) -> tuple[int, ...]:
    """The axes that the user's model sees, without the batch."""
    return (prod(shape),) if rank == 2 else shape[4 - rank :]


class Builder:
    def __init__(self, target: Target) -> None:
        self.target, self._count = target, 0
        self.nodes: list[Node] = []

    def add(self, node: Node, inputs: Sequence[Symbol]) -> list[Symbol]:
        """The node's layer gets its data ids here."""
        layer = node.layer
        shapes = layer.output_shapes([x.frame_shape for x in inputs])
        rank = layer.op.output_rank(inputs[0].rank if inputs else 4)
        outputs = [Symbol(self, self._count + index, shape, rank) for index, shape in enumerate(shapes)]
        node.state.fit(layer, node.source.upgrade)
        reads, writes = (tuple(x.data_id for x in symbols) for symbols in (inputs, outputs))
        self.nodes.append(node.with_layer(inputs=reads, outputs=writes))
        self._count += len(outputs)
        return outputs

    def enter(self, shape: ops.Shape, rank: int, name: str = "input", state: LayerState = STATELESS) -> Symbol:
        """Without a state, the input is one that other layers have made, and brings its format along."""
        return self.add(Node(Layer(name, ops.Input(shape, flat=rank == 2)), state, owner=state), [])[0]
