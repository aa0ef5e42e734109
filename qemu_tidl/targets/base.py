"""The seam between a device's rules and the code that all devices share. Nothing here imports torch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.fixed.arrays import Array as Array
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.grid import Grid
from qemu_tidl.fixed.rounding import clamp, round_shift
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer

Record = Any
"""What a target stores for one layer: a frozen dataclass that only that target reads."""

Placement = Any
"""What a layer's place in its graph decides about its arithmetic: a tuple of numbers, which only its target reads."""

ONNX_FILE = "model.onnx"
HOST_FIX = "Leave it on the host, with qt.prepare(..., host=[...]) or cut_after=[...]"

Span = tuple[float, float]
"""The lowest and the highest real value of a tensor."""


class Evidence(IntEnum):
    """How well a rule is established, from weakest to strongest."""

    GUESS = 0
    CONSISTENT = 1
    EXACT = 2

    def __str__(self) -> str:
        return self.name.lower()


class Parameters(NamedTuple):
    """A layer's float parameters with BatchNorm folded in. The weight has the op's `weight_shape`."""

    weight: Array = None
    bias: Array = None
    slope: Array = None


class Statistics(NamedTuple):
    """All that a plan knows of a layer's parameters: NumPy arrays of one value per output channel."""

    lowest: Array = None
    highest: Array = None
    """The extremes of each channel's weights."""
    bias: Array = None
    slope: Array = None


class Operand(NamedTuple):
    format: Format
    shape: ops.Shape


def operands_of(graph: Graph, layer: Layer, formats: Sequence[Format]) -> list[Operand]:
    """From the formats of the layer's inputs."""
    return [Operand(format, graph.shapes[data_id]) for format, data_id in zip(formats, layer.inputs, strict=True)]


@dataclass(frozen=True)
class Formula:
    """All the integers that one layer computes with. With `x` the inputs less their zero points:

    acc = op(x, weight or gains) + bias
    acc = floor(acc * slope) where acc < 0, if there is a slope; then kept within floor..cap
    out = (acc * multiplier + half) >> shift, saturated to the output format
    """

    output: Format
    evidence: Evidence = Evidence.EXACT
    weight: Array = None
    bias: Array = None
    """One value per channel, or three axes that broadcast over a frame. It carries the output's zero point."""
    gains: tuple[Any, ...] = ()
    """One factor per input; for a windowed average, a map of one per output position.

    For an input that arrives as integers, it is what the converter multiplies them by.
    """
    slope: Array = None
    floor: int | None = None
    cap: int | None = None
    multiplier: Any = 1
    shift: Any = 0
    """The multiplier and the shift are integers, or NumPy arrays of one per channel."""
    half: float = 0.5
    """What is added before the shift, in output levels."""
    wraps: bool = False
    """Whether an accumulator can outgrow 32 bits, and then wraps around."""
    ties_away: bool = False
    """For an input: whether real values halfway between two levels go away from zero, not up."""
    accumulator_scale: Any = 1.0
    """Accumulator units per real unit."""
    input_steps: tuple[float, ...] = ()
    """For a layer that computes in float: what one level of each input is worth to it."""
    last_wins: bool = False
    """For an ArgMax: whether it picks the last of equal channels, not the first."""
    priors: np.ndarray | None = None
    table: Array = None
    """A constant's integers; or, for a layer that looks its outputs up, the one for each input from the lowest.

    A softmax has the exponential for each distance from the largest input.
    """
    epsilon: float = 0.0
    """For a LayerNorm: what it adds to the variance of the integers, times the square of their number."""

    def in_unit(self, unit: float) -> "Formula":
        return self if unit == self.output.unit else replace(self, output=replace(self.output, unit=unit))

    @cached_property
    def gain(self) -> Any:
        return self.multiplier * 0.5**self.shift

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The output's range. Rounding is monotonic, so an activation's bounds can join the saturation."""
        low, high = self.output.low, self.output.high
        return (
            low if self.floor is None else clamp(round_shift(self.floor * self.multiplier, self.shift), low, high),
            high if self.cap is None else clamp(round_shift(self.cap * self.multiplier, self.shift), low, high),
        )

    @cached_property
    def fits_float32(self) -> bool:
        """Whether `acc * multiplier` is below 2^24 wherever the output does not saturate."""
        return self.slope is None and self.product_bits <= 24

    @cached_property
    def product_bits(self) -> int:
        """The width of `acc * multiplier` wherever the output does not saturate."""
        return int(self.shift.max() if isinstance(self.shift, np.ndarray) else self.shift) + self.output.bits


class LayerPlan(NamedTuple):
    """A layer's scales. They fit the weights that they were chosen for, and serve similar ones."""

    formula: Formula
    """Without its weight."""
    grid: Grid | None = None
    """For its weight."""
    notes: Any = None
    """What `Target.encode` needs besides."""


@dataclass(frozen=True)
class Finding:
    """An `error` cannot run on the device; a `warning` runs, at a risk or a cost."""

    severity: Literal["error", "warning"]
    layer: str
    code: str
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"{self.layer}: {self.problem}. {self.fix}."


def unlisted(op: ops.Op, listed: Sequence[type[ops.Op]]) -> str | None:
    """Why a target that has the `listed` kinds of op cannot take this one."""
    return None if type(op) in (*listed, ops.Unsupported) else f"qemu_tidl has no {op} for this device"


def refuse_errors(findings: Sequence[Finding]) -> None:
    if errors := [finding for finding in findings if finding.severity == "error"]:
        raise TidlError("The device cannot run this model:\n" + "\n".join(f"- {error}" for error in errors))


@dataclass(frozen=True)
class History:
    """How a device blends each frame's ranges into its own, in percent. The default freezes them."""

    early: int = 0
    """TI's `quantHistoryParam1`: the new frame's weight during the first ten frames."""
    late: int = 0
    """TI's `quantHistoryParam2`: its weight after that."""
    margin: int = 0
    """TI's `quantMargin`: how much wider than the blend the next frame's range is."""

    def __post_init__(self) -> None:
        if not all(0 <= value <= 100 for value in (self.early, self.late, self.margin)):
            raise TidlError(f"range history is three percentages from 0 to 100, such as TI's 20 5 0; got {self}")


class Target(ABC):
    name: ClassVar[str]
    folder_version: ClassVar[int] = 1
    """The format of its export folders."""

    @property
    def offers_mixed_precision(self) -> bool:
        """Whether `with_16_bits` raises single layers."""
        return False

    @property
    def drops_dead_channels(self) -> bool:
        """Whether a channel that its BatchNorm only ever saw constant is quantized as that constant."""
        return True

    @property
    def has_coarse_weights(self) -> bool:
        """Whether they have fewer than 8 bits."""
        return False

    @property
    def has_symmetric_weights(self) -> bool:
        """Whether a weight's levels reach as far below zero as above, whatever its values are."""
        return True

    @property
    def merges_slope(self) -> bool:
        """Whether one layer can hold a scale and a bias per channel, and a PReLU too."""
        return True

    @property
    def most_joined(self) -> float:
        """Beyond this many inputs, `qt.nn` joins tensors in stages."""
        return math.inf

    @property
    def most_groups(self) -> float:
        """Beyond this many, `qt.nn` joins a convolution's groups, with zeros between them."""
        return math.inf

    def usable_peaks(self, op: ops.Op) -> Span:
        """Outside these, a tensor's largest magnitude leaves the device no scale that uses most of its levels."""
        return 0.0, math.inf

    def widths(self, graph: Graph) -> dict[int, int]:
        """The bits of each tensor."""
        return dict.fromkeys(graph.shapes, 8)

    def with_16_bits(self, layers: Sequence[str]) -> "Target":
        """The same target with these layers at 16 bits too."""
        raise TidlError(f"{self.name} has one width for all layers.")

    @abstractmethod
    def rounds_like(self, other: "Target") -> bool:
        """Whether a model that was calibrated or trained for one serves the other as it is."""

    # What the device can run.

    @abstractmethod
    def has(self, op: ops.Op) -> bool:
        """Whether it has layers of this kind, within some limits."""

    @abstractmethod
    def lacks(self, operation: str, description: str) -> str:
        """Why a torch function or an ONNX operator cannot run: the device has none, or only qemu_tidl has none."""

    @abstractmethod
    def supports(self, op: ops.Op, shape: ops.Shape) -> bool:
        """Whether to use a filter, pool, resize, crop or table as it is. If not, `qt.nn` looks for an equal form."""

    @abstractmethod
    def merges_pool(self, layer: Layer, pool: ops.Pool, shape: ops.Shape) -> bool:
        """Whether `layer`, whose output has `shape`, can take in the pool that follows it."""

    @abstractmethod
    def needs_tail(self, op: ops.Op, has_extras: bool) -> bool:
        """Whether a scale layer must follow the op, and take over its bias, BatchNorm and activation."""

    def drifts(self, layer: Layer, shape: ops.Shape) -> bool:
        """Whether, on an input of `shape`, its output is right only to weights, which can take a factor out again.

        If anything else reads it, a scale layer must follow.
        """
        return False

    @abstractmethod
    def conversions(self, op: ops.Op, inputs: Sequence[Format]) -> Sequence[Span | None]:
        """For each input that `op` cannot take as it is, the range to requantize it to first."""

    @abstractmethod
    def violations(self, graph: Graph) -> list[Finding]:
        """Every limit that the graph breaks."""

    def hazards(self, network: "Network") -> list[Finding]:
        """Every place where the network's integers lose accuracy or leave the known ground."""
        return []

    # Its arithmetic, all in NumPy.

    def placements(self, graph: Graph) -> Sequence[Placement]:
        """One per layer. None means that the layer's neighbours change nothing."""
        return [None] * len(graph.layers)

    @abstractmethod
    def plan(
        self, layer: Layer, placement: Placement, inputs: Sequence[Operand], statistics: Statistics, span: Span | None
    ) -> LayerPlan:
        """The scales for a layer whose output covers `span`."""

    @abstractmethod
    def encode(self, plan: LayerPlan, weight: np.ndarray | None) -> Record:
        """What the device stores for a layer with this plan and this float weight."""

    @abstractmethod
    def formula(self, layer: Layer, inputs: Sequence[Operand], record: Record) -> Formula:
        """The integers that the device computes with, given what it stores."""

    def calibrated(
        self, layer: Layer, inputs: Sequence[Operand], record: Record, seen: tuple[int, int] | None
    ) -> Record:
        """The record with the range of accumulators `seen` on one frame; given None, with any usable range."""
        raise TidlError(f"{self.name} takes its ranges from the model: use qt.calibrate, then export again")

    def after_frame(self, layer: Layer, record: Record, seen: tuple[int, int], history: History, frame: int) -> Record:
        """The record for the next frame, given the accumulators seen on frame number `frame`."""
        return record

    # Its files.

    @abstractmethod
    def describe(self, layer: Layer, record: Record, formula: Formula | None) -> dict[str, Any]:
        """The few settings of a layer that people look up, under TI's names."""

    def legalize(self, network: "Network") -> "Network":
        """The network in a form that the files allow. Each tensor keeps its id and its leading channels."""
        return network

    def has_spare_plane(self, network: "Network", data_id: int) -> bool:
        """Whether an input's second channel only pads a one-channel image."""
        return False

    @abstractmethod
    def write(self, network: "Network") -> dict[str, bytes]:
        """The files, by name, that hold the network. Unless one is ONNX_FILE, an export adds the float model's."""

    @abstractmethod
    def read(self, file: Callable[[str], bytes]) -> "Network":
        """What the device makes of the files that `write` gave, given the contents of each by name."""

    def counterparts(self, network: "Network", stored: "Network") -> dict[int, int]:
        """For each tensor of `network`, the id of the one with its values in what `read` made of its files."""
        return {data_id: data_id for data_id in network.graph.shapes}

    def rewritten(self, files: dict[str, bytes]) -> Iterator[dict[str, bytes]]:
        """The files as other tools may change them on their way to the device."""
        return iter(())

    @abstractmethod
    def companions(self, network: "Network", onnx_operators: set[str]) -> dict[str, bytes]:
        """The settings for TI's tools that go with an export."""

    @abstractmethod
    def trace_file(self, data_id: int, values: np.ndarray) -> tuple[str, bytes]:
        """A tensor's name and bytes, as TI's tools dump it on a PC."""


@dataclass(frozen=True)
class Network:
    """A graph and what the device stores for each of its layers."""

    target: Target
    graph: Graph
    records: tuple[Record, ...] = field(repr=False)
    image: bytes | None = field(default=None, repr=False)
    """The file that it was read from, whose unused fields survive a rewrite."""
    file_names: Mapping[int, str] = field(default_factory=dict, repr=False)
    """What the target's files call a tensor, where that is not its name in the graph."""
    is_compiled: bool = False
    """Whether it is what a compiler made of a model, and so is past that compiler's limits."""
    units: Mapping[int, float] = field(default_factory=dict, repr=False)
    """The `Format.unit` of each tensor that has another than 1. Only a manifest stores them."""

    def file_name(self, data_id: int) -> str:
        return self.file_names.get(data_id) or self.graph.tensor_name(data_id)

    def operands(self, layer: Layer, formats: dict[int, Format]) -> list[Operand]:
        return operands_of(self.graph, layer, [formats[data_id] for data_id in layer.inputs])

    def input_formula(self, data_id: int) -> Formula:
        """Known even before the network is calibrated."""
        layer = self.graph.producers[data_id]
        formula = self.target.formula(layer, [], self.records[self.graph.layers.index(layer)])
        return formula.in_unit(self.units.get(data_id, 1.0))

    def input_format(self, data_id: int) -> Format:
        return self.input_formula(data_id).output

    def fit_frame(self, data_id: int, frame: Any) -> np.ndarray:
        """A caller's array as the network's input: checked, in the input's type, with any spare plane added."""
        values, shape, format = np.asarray(frame), self.graph.shapes[data_id], self.input_format(data_id)
        with blame(f"input '{self.graph.tensor_name(data_id)}'"):
            if values.dtype.kind not in "iu" and not (values.dtype.kind == "f" and (values % 1 == 0).all()):
                raise TidlError(f"got {values.dtype} values, needs integers. Pass real values through program.quantize")
            given = values.shape
            values = values[0] if values.ndim == 4 and len(values) == 1 else values
            values = values.reshape((1,) * (3 - values.ndim) + values.shape)
            if values.shape == (1, *shape[1:]) and self.has_spare_plane(data_id):
                values = np.concatenate([values, np.zeros_like(values)])
            if values.shape != shape:
                raise TidlError(
                    f"got a frame of {ops.shape_text(given)}, needs {ops.shape_text(shape)} (channels, height, width)"
                )
            if values.dtype != format.dtype and (values.min() < format.low or values.max() > format.high):
                raise TidlError(
                    f"got values from {values.min()} to {values.max()}, needs {format.low} to {format.high} "
                    f"({format.dtype.name}). Check the frame's sign and preprocessing"
                )
        return values.astype(format.dtype, copy=False)

    def has_spare_plane(self, data_id: int) -> bool:
        return self.target.has_spare_plane(self, data_id)

    @cached_property
    def formulas(self) -> tuple[Formula, ...]:
        """Each layer's formula on the first frame."""
        formulas = []

        def visit(item: tuple[Layer, Record], formats: list[Format]) -> list[Format]:
            layer, record = item
            with blame(f"layer '{layer.name}'"):
                formula = self.target.formula(layer, operands_of(self.graph, layer, formats), record)
            formulas.append(formula.in_unit(self.units.get(layer.outputs[0], 1.0)))
            return [formulas[-1].output] * len(layer.outputs)

        self.graph.walk(zip(self.graph.layers, self.records, strict=True), visit)
        return tuple(formulas)

    def __iter__(self) -> Iterator[tuple[Layer, Formula]]:
        return zip(self.graph.layers, self.formulas, strict=True)

    @cached_property
    def formats(self) -> dict[int, Format]:
        return {data_id: formula.output for layer, formula in self for data_id in layer.outputs}

    @cached_property
    def evidence(self) -> dict[int, Evidence]:
        """For each tensor, the weakest rule that it has passed through."""
        return self.graph.walk(self, lambda item, inputs: [min([item[1].evidence, *inputs])] * len(item[0].outputs))
