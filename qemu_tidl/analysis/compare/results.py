"""What `compare` returns."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

from qemu_tidl.graph.ops import Shape

MAP_SIDE = 64


class Status(StrEnum):
    EQUAL = "equal"
    ORIGIN = "origin"
    """An error starts here."""
    INHERITED = "inherited"
    """It differs because a tensor before it does."""
    MISSING = "missing"
    """It was not compared, since one side or both lack it."""


class Cause(StrEnum):
    OFFSET = "offset"
    SIGN = "sign"
    FRAME = "input frame"
    CHANNEL_ORDER = "channel order"
    LAYOUT = "layout"
    PADDING = "padding"
    SHIFT = "shifted image"
    BORDER = "border"
    CHANNEL = "channel"
    TILE = "tile"
    GAIN = "gain"
    SATURATION = "saturation"
    ROUNDING = "rounding"
    ZEROS = "all zeros"
    PARAMETERS = "parameters"
    DENSE_KERNEL = "dense kernel"
    SIZE = "size"
    COMPILED = "compiled differently"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    finding: str
    """What was seen, in whole sentences."""
    next_step: str


@dataclass(frozen=True)
class Difference:
    """How far B is from A, in integer levels; in real units if neither side has a scale."""

    count: int
    """How many values differ."""
    total: int
    largest: float
    mean: float
    """The mean absolute difference over all values."""
    map: np.ndarray = field(repr=False, compare=False)
    """The largest absolute difference over the channels: float32, H x W, pooled to at most `MAP_SIDE` a side."""

    @property
    def share(self) -> float:
        return self.count / self.total


@dataclass(frozen=True)
class TensorComparison:
    id: int
    name: str
    """Empty if nothing names the tensor. So is `op`."""
    op: str
    inputs: tuple[int, ...]
    """Ids of other records. Without a graph, this is the tensor before it."""
    shape: Shape
    status: Status
    difference: Difference | None = None
    """None if the tensor is equal or missing, or if the two sizes differ."""
    own_difference: Difference | None = None
    """For an origin found by replay: what is left when the layer runs on B's own inputs."""
    diagnosis: Diagnosis | None = None
    """Every origin has one."""
    origins: tuple[int, ...] = ()
    """The origins before it whose errors reach it."""
    constant: bool = False
    """It is equal, but holds a single value, which proves little."""
    note: str = ""
    """A few words, such as "+128 offset undone" or "only in A"."""


@dataclass(frozen=True)
class Comparison:
    a: str
    """Where the expected tensors came from."""
    b: str
    tensors: tuple[TensorComparison, ...]
    """In running order."""
    assumptions: tuple[str, ...] = ()
    """Sentences on what was taken for granted or left out."""
    has_graph: bool = False
    replayed: bool = False
    """Whether differing layers were run again on B's own inputs."""
    of_parameters: bool = False
    """Whether it is the layers' scales, weights and biases that were compared, and not dumps."""
    files: tuple[Path, ...] = field(default=(), repr=False)
    """What it was made from, which no report may overwrite."""

    def __getitem__(self, key: int | str) -> TensorComparison:
        """By data id or by name."""
        for tensor in self.tensors:
            if key in (tensor.id, tensor.name):
                return tensor
        raise KeyError(key)

    def having(self, status: Status) -> list[TensorComparison]:
        return [tensor for tensor in self.tensors if tensor.status is status]

    @property
    def origins(self) -> list[int]:
        """The data ids where errors start."""
        return [tensor.id for tensor in self.having(Status.ORIGIN)]

    @property
    def match(self) -> bool:
        """Whether at least one tensor was compared, and none differs."""
        return {tensor.status for tensor in self.tensors} - {Status.MISSING} == {Status.EQUAL}

    @property
    def counts(self) -> dict[str, int]:
        return {status.value: len(self.having(status)) for status in Status}

    def to_dict(self) -> dict[str, Any]:
        """Everything but the difference maps and the list of files, as JSON's types."""
        head = {"match": self.match, "origins": self.origins, "counts": self.counts}
        return head | asdict(self, dict_factory=_for_json)


def _for_json(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    kept = ((name, value) for name, value in fields if name not in ("map", "files"))
    return {name: list(value) if isinstance(value, tuple) else value for name, value in kept}
