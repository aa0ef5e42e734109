"""From float parameters and a real range to what the files store: the parts that both quantizers share."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import floor

from qemu_tidl.fixed.rounding import clamp
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.targets.base import Operand, Span, Statistics
from qemu_tidl.targets.eve.arithmetic import SHIFT, concat_range, top_of
from qemu_tidl.targets.eve.record import INT32_MAX, MAX_MULTIPLIER, MAX_Q, UNCALIBRATED, EveRecord

_SLACK = 1 + 1e-6  # ranges are stored as float32, whose rounding must not cost a whole step of Q


@dataclass(frozen=True)
class Request:
    """One accumulating layer to quantize."""

    layer: Layer
    inputs: Sequence[Operand]
    statistics: Statistics
    span: Span
    weight_bits: int

    @property
    def weight_extremes(self) -> Span:
        return float(self.statistics.lowest.min()), float(self.statistics.highest.max())

    @property
    def bias_peak(self) -> float:
        return 0.0 if self.statistics.bias is None else float(abs(self.statistics.bias).max())

    @property
    def slope_extremes(self) -> Span:
        return float(self.statistics.slope.min()), float(self.statistics.slope.max())

    @property
    def signed(self) -> bool:
        if isinstance(self.layer.op, ops.Pooling):
            return self.inputs[0].format.signed
        return not self.layer.activation.rectifies

    @property
    def reach(self) -> float:
        return max(map(abs, self.span))

    def accumulator_range(self, reach: int) -> tuple[int, int]:
        """The span, stretched so that its longer end is `reach`. History blends each end separately."""
        reach = min(reach, INT32_MAX)
        if not self.reach:
            return 0, reach
        low, high = (round(end / self.reach * reach) for end in self.span)
        return low, high


def q_for(top: int, reach: float) -> int:
    """The largest Q, among those TI's files show, under which `reach` does not saturate."""
    return MAX_Q if reach * MAX_Q <= top * 256 else max(1, floor(top * 256 / reach * _SLACK))


def smallest_divisor(accumulator_q: int = 0) -> int:
    """The fewest accumulator units per output level that keep the multiplier and Q within TI's files' values."""
    return max(-(-(1 << SHIFT) // MAX_MULTIPLIER), -(-accumulator_q // (256 * MAX_Q)))


def input_record(span: Span, limit_q: bool) -> EveRecord:
    low, high = span
    signed = low < 0
    reach = max(high / top_of(signed), -low / 128)  # of one level
    q = clamp(floor(256 / reach * _SLACK), 1, MAX_Q if limit_q else INT32_MAX) if reach else MAX_Q
    return EveRecord(signed, input_q=q, group=0)


def record_without_range(op: ops.Op, inputs: Sequence[Operand]) -> EveRecord:
    """The record of a layer whose output format follows from its inputs', with the range TI's tool stores."""
    signed = any(operand.format.signed for operand in inputs)
    match op:
        case ops.Concat():
            return EveRecord(signed, concat_range(inputs, top_of(signed)))
        case ops.Softmax():
            return EveRecord(False, (0, 255))
        case ops.Pool() | ops.GlobalPool():
            return EveRecord(signed, (0, 255))
    return EveRecord(signed and not isinstance(op, ops.ArgMax), UNCALIBRATED)
