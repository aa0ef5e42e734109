"""The network while the compiler rewrites it."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.targets.c7x import naming
from qemu_tidl.targets.c7x.record import Range, f32
from qemu_tidl.targets.c7x.settings import Settings
from qemu_tidl.targets.c7x.target import C7x

# The compiler's outer layers, which the emulator leaves out.


@dataclass(frozen=True)
class Data(ops.Op):
    """An input or an output of the file."""

    dtype: np.dtype


class ToFloat(ops.Op):
    """An output's converter."""


# What the rewrites merge or replace.


class Relu(ops.Activate):
    pass


class Clip(ops.Activate):
    pass


class Prelu(ops.Activate):
    pass


class Identity(ops.Op):
    pass


class Quantize(ops.Op):
    pass


class Dequantize(ops.Op):
    pass


class Subtract(ops.Op):
    pass


class Divide(ops.Op):
    pass


@dataclass(frozen=True)
class Mean(ops.Op):
    axis: int
    sums: bool = False


@dataclass(frozen=True)
class AffineNorm(ops.Op):
    """A LayerNorm with its weight and bias."""

    epsilon: float


@dataclass(frozen=True)
class Blocks(ops.Op):
    """A move between blocks of pixels and channels."""

    dimensions: tuple[int, ...]
    order: tuple[int, ...]


@dataclass(eq=False)
class Item:
    """One layer, named after its one output."""

    name: str
    op: ops.Op
    dimensions: tuple[int, ...]
    inputs: list["Item"]
    nodes: list[str]
    """The ONNX nodes that it came from."""
    weight: Any = None
    bias: Any = None
    slope: Any = None
    range: Range | None = None
    rectifies: bool = False
    """Whether the compiler has given it a ReLU or a Clip from zero."""
    should_rectify: bool = False
    """Whether the file has."""
    arrives: Format | None = None
    last_wins: bool = False
    is_split: bool = False
    is_wide: bool = False
    has_wide_weights: bool = False
    caveat: tuple[str, str, str] | None = None
    readers: list["Item"] = field(default_factory=list)

    @property
    def shape(self) -> ops.Shape:
        return ops.as_shape(self.dimensions)

    @property
    def source(self) -> "Item":
        return self.inputs[0]

    @property
    def sole_source(self) -> "Item | None":
        """Its first input, if nothing else reads that."""
        return self.source if len(self.source.readers) == 1 else None

    @property
    def has_activation(self) -> bool:
        return (
            isinstance(self.op, ops.Pointwise)
            or self.rectifies
            or self.slope is not None
            or (self.range is not None and self.range.clips)
        )

    @property
    def type(self) -> str:
        return f"TIDL_{'DataConvert' if isinstance(self.op, ToFloat) else naming.layer_type(self.op)}Layer"

    def refusal(self, problem: str, fix: str) -> TidlError:
        nodes = [f"'{node}'" for node in self.nodes]
        subject = f"node{'s' * (len(nodes) > 1)} {', '.join(nodes)}" if nodes else f"layer '{self.name}'"
        return TidlError(f"{subject}: {problem}. {fix}")

    def unpredictable(self, form: str, fix: str) -> TidlError:
        return self.refusal(f"what the compiler makes of {form} is not known", fix)


class Draft:
    def __init__(self, target: C7x, settings: Settings, ports: set[str]) -> None:
        """`ports` are the names of the file's inputs and outputs."""
        self.target, self.settings, self.ports = target, settings, ports
        self.counter = count()
        """One for the whole network, for the names that the compiler makes up."""
        self.outputs: list[Item] = []
        self._items: dict[Item, None] = {}

    def __iter__(self) -> Iterator[Item]:
        """Items may be added and removed meanwhile."""
        return (item for item in list(self._items) if item in self._items)

    def of(self, kind: Any) -> Iterator[Item]:
        return (item for item in self if isinstance(item.op, kind))

    def add(self, item: Item) -> Item:
        self._items[item] = None
        for source in item.inputs:
            source.readers.append(item)
        return item

    def constant(self, name: str, values: np.ndarray) -> Item:
        shape, bounds = ops.as_shape(values.shape), Range(f32(values.min()), f32(values.max()))
        return self.add(Item(name, ops.Constant(shape), values.shape, [], [], values.reshape(shape), range=bounds))

    def rewire(self, item: Item, inputs: Sequence[Item]) -> None:
        for source in item.inputs:
            source.readers.remove(item)
        item.inputs = list(inputs)
        for source in item.inputs:
            source.readers.append(item)

    def discard(self, item: Item) -> None:
        """For one that nothing reads."""
        self.rewire(item, [])
        del self._items[item]

    def bypass(self, item: Item) -> None:
        """Its readers read its input."""
        source, place = item.source, item.source.readers.index(item)
        for reader in item.readers:
            reader.inputs = [source if x is item else x for x in reader.inputs]
        source.readers[place:place] = item.readers
        self.discard(item)

    def merge(self, item: Item) -> None:
        """Into its input, which takes its name."""
        host = item.source
        if item.sole_source:
            host.name = item.name
            host.should_rectify |= item.should_rectify
        host.nodes += item.nodes
        host.is_wide |= item.is_wide
        host.has_wide_weights |= item.has_wide_weights
        self.bypass(item)

    def before(self, item: Item, name: str, op: ops.Op, dimensions: Sequence[int]) -> Item:
        """A new layer between an item and its first input."""
        new = Item(name, op, tuple(dimensions), [source := item.source], [], readers=[item])
        source.readers[source.readers.index(item)] = item.inputs[0] = new
        self._items[new] = None
        return new

    def behind(self, item: Item, name: str, op: ops.Op, dimensions: Sequence[int]) -> Item:
        """A new layer between an item and all its readers."""
        new = Item(name, op, tuple(dimensions), [item], list(item.nodes), readers=item.readers)
        for reader in new.readers:
            reader.inputs = [new if x is item else x for x in reader.inputs]
        item.readers = []
        return self.add(new)

    def in_running_order(self) -> list[Item]:
        """Breadth first, as the compiler numbers its layers."""
        waits = {item: len(item.inputs) for item in self}
        ready, order = deque(item for item in self if not item.inputs), []
        while ready:
            order.append(item := ready.popleft())
            for reader in item.readers:
                waits[reader] -= 1
                if not waits[reader]:
                    ready.append(reader)
        return order
