"""What TI's compiler is given for one layer, and what it makes of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from qemu_tidl.fixed.arrays import Array, times_rows
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.grid import Grid
from qemu_tidl.graph import ops
from qemu_tidl.graph.window import Window
from qemu_tidl.targets.base import Formula, Operand

f32 = np.float32
"""The compiler's scales and ranges are float32, and so is each product and quotient of them."""

_NEVER_NEGATIVE = ("sigmoid", "hardsigmoid", "abs", "exp")


def as_convolution(op: ops.Op) -> ops.Op:
    """A Gemm never takes the multiplier path and a MatMul cannot be unsigned, so a Linear is a 1x1 convolution."""
    return ops.Conv(op.in_features, op.out_features, Window((1, 1))) if type(op) is ops.Dense else op


class Options(NamedTuple):
    """The compile options that change the arithmetic."""

    scale_type: int
    keep_scales: bool = False
    """Calibration flag 64: no scale gives way to a bias."""
    prequantized: bool = False
    soc: str = "tda4vm"


class Role(NamedTuple):
    """What a layer's place in the graph decides."""

    bits: int = 8
    """Of its output."""
    multiplies: bool = False
    """On the multiplier path (TI: high precision), not the shift path (TI: high throughput)."""
    asymmetric: bool = False
    """Whether all that read it can take a zero point. An input never has one."""
    centred: bool = False
    """Asymmetric to the compiler, but a reader further on needs its zero point to be 0."""
    stretches: bool = False
    """Whether its ReLU6 may move to 8, because its readers' weights can undo that."""
    wide_weights: bool = False
    """Whether it computes in 16 bits even if its tensors have 8."""
    shares_converters: bool = False
    """For an input: whether there are others. One option gives a converter to all of them or to none."""


class Range(NamedTuple):
    low: np.float32
    high: np.float32
    clips: bool = True
    """Whether a Clip states it. Otherwise it is calibration's, or the prototxt's."""


class Quantizer(NamedTuple):
    """An activation's grid, as a QuantizeLinear states it."""

    step: np.float32
    zero_point: int
    signed: bool

    @property
    def range(self) -> Range:
        """The Clip that the compiler turns it into."""
        lowest = (-128 if self.signed else 0) - self.zero_point
        return Range(f32(lowest) * self.step, f32(lowest + 255) * self.step)


class Coded(NamedTuple):
    """A parameter that lies on a grid, with one step per output channel."""

    codes: Array
    step: np.ndarray


def values_of(parameter: Array | Coded) -> Array:
    return times_rows(parameter.codes, parameter.step) if isinstance(parameter, Coded) else parameter


@dataclass(frozen=True)
class Declared:
    """All that the exported files say about one layer. In a plan, the weight is left out."""

    bounds: Range | None = None
    weight: Array | Coded = None
    bias: Array | Coded = None
    slope: Array = None
    arrives: Format | None = None
    """For an input that arrives as integers. Without `bounds`, no converter follows."""
    last_wins: bool = False
    """An ArgMax's `select_last_index`."""

    @property
    def range(self) -> Range:
        assert self.bounds is not None
        return self.bounds


class Peaks(NamedTuple):
    """Largest magnitudes: the weights' for each output channel, and the bias's and the slope's."""

    weight: np.ndarray = np.zeros(0, f32)
    bias: np.float32 = f32(0)
    slope: np.float32 = f32(0)

    @staticmethod
    def of(declared: Declared) -> "Peaks":
        if declared.weight is None:
            return Peaks()
        weight = np.abs(values_of(declared.weight))
        others = (
            f32(0 if values is None else np.abs(values_of(values)).max()) for values in (declared.bias, declared.slope)
        )
        return Peaks(weight.reshape(len(weight), -1).max(1), *others)


@dataclass(frozen=True)
class Job:
    """One layer as the compiler sees it."""

    op: ops.Op
    inputs: Sequence[Operand]
    declared: Declared
    peaks: Peaks
    role: Role
    options: Options
    rectifies: bool = False
    """Whether it ends in a ReLU, or in a Clip from zero."""
    finest_scale: float | None = None
    """The largest scale of an unsigned output that leaves room for its readers' biases. None leaves no room."""
    step: np.ndarray | None = None
    """Of weights that are coded already. Their codes are taken as they are; an export proves that they may be."""

    @property
    def bits(self) -> int:
        """What it computes in."""
        return max(
            [16 if self.role.wide_weights else self.role.bits, *(operand.format.bits for operand in self.inputs)]
        )

    @property
    def scales(self) -> list[np.float32]:
        return [f32(operand.format.inverse_scale) for operand in self.inputs]

    @property
    def unsigned(self) -> bool:
        """Whether its activation or its inputs rule negative outputs out, on either path."""
        bounds = self.declared.range
        if isinstance(self.op, ops.Pointwise):
            return self.op.name in (_NEVER_NEGATIVE if self.role.multiplies else _NEVER_NEGATIVE[:1])
        if bounds.clips or self.rectifies:
            return self.rectifies or bool(bounds.low >= 0)
        if self.declared.arrives:
            return not self.declared.arrives.signed
        inherits = not isinstance(self.op, ops.Weighted | ops.Input | ops.MatrixProduct)
        return inherits and not any(operand.format.signed for operand in self.inputs)


@dataclass(frozen=True)
class C7xRecord:
    declared: Declared
    formula: Formula
    stored: dict[str, Any] = field(default_factory=dict)
    """What the compiled network holds besides, where the formula has it in another form or not at all."""
    multiplies: bool = False
    caveat: tuple[str, str, str] | None = None
    """The code, problem and fix of a way in which it differs from the file that it was compiled from."""
    grid: Grid | None = None
    """What the compiler rounds the given weight on."""
