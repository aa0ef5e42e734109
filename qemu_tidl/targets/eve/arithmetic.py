"""What TIDL 1.x computes: from a layer's stored integers and its inputs' scales to its formula.

A tensor's scale is an integer Q, with `real = integer * 256 / Q`. An accumulator's is an integer A, with
`real = acc * 65536 / A`. The evidence for each rule is in docs/arithmetic.md.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.rounding import divide_rounded, round_shift
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Layer
from qemu_tidl.targets.base import Evidence, Formula, History, Operand
from qemu_tidl.targets.eve.record import INT32_MAX, EveRecord

SHIFT = 16
EARLY_FRAMES = 10
_AVERAGE_UNIT = 4096


def q_of(format: Format) -> int:
    return int(format.inverse_scale * 256)


def top_of(signed: bool) -> int:
    return 127 if signed else 255


def multiplier_for(top: int, reach: int) -> int:
    """The gain, in 65536ths, that stretches accumulators up to `reach` over the output's levels."""
    return max(1, divide_rounded(top << SHIFT, reach))


def bias_factor(accumulator_q: int, bias_q: int) -> int:
    return accumulator_q // bias_q


class Accumulation(NamedTuple):
    gains: tuple[Any, ...]
    q: int
    """The scale A that the device declares."""
    true_scale: float
    """Accumulator units per real unit, with the error of the floored gains counted in."""
    evidence: Evidence


def accumulation(op: ops.Op, inputs: Sequence[Operand], weight_q: int = 0) -> Accumulation:
    qs = [q_of(operand.format) for operand in inputs]
    levels = [1 / operand.format.true_scale for operand in inputs]

    def joined(gains: list[int], q: int, evidence: Evidence) -> Accumulation:
        return Accumulation(tuple(gains), q, fmean(g * n for g, n in zip(gains, levels, strict=True)), evidence)

    match op:
        case ops.Weighted():
            is_centred = isinstance(op, ops.Conv) and op.window.centred and op.window.stride != (1, 1)
            evidence = Evidence.GUESS if is_centred else Evidence.EXACT
            return Accumulation((), qs[0] * weight_q, qs[0] * weight_q / 65536, evidence)
        case ops.GlobalPool():
            count = prod(inputs[0].shape[1:])
            gain = _AVERAGE_UNIT // count
            return Accumulation((gain,), qs[0] << 20, max(gain, 1) * count * levels[0], Evidence.EXACT)
        case ops.Pool(window=window):
            count = prod(window.kernel)
            gain_map = _AVERAGE_UNIT // window.areas(inputs[0].shape[1:])
            true_gain = max(_AVERAGE_UNIT // count, 1) * count
            return Accumulation((gain_map,), qs[0] << 20, true_gain * levels[0], Evidence.GUESS)
        case ops.Eltwise(kind="product"):
            # Not the product's true scale, but the only simple rule that fits the one layer in TI's files.
            return Accumulation((1, 1), sum(qs) << 16, levels[0] * levels[1], Evidence.GUESS)
        case ops.Eltwise(kind=kind):
            evidence = Evidence.EXACT if kind == "sum" else Evidence.CONSISTENT
            return joined([256 * max(qs) // q for q in qs], max(qs) << 16, evidence)
        case _:
            # A fit to TI's files, which is why it looks odd.
            gains = [int(255 / ((q - 1) / min(qs) + 0.001)) for q in qs]
            return joined(gains, min(qs) * 255 * 256, Evidence.EXACT)


def average_error(op: ops.Op, shape: ops.Shape) -> float:
    """By what share an average is off, since its gain is floored."""
    count = ops.averaged_count(op, shape)
    return _AVERAGE_UNIT // count * count / _AVERAGE_UNIT - 1


def concat_range(inputs: Sequence[Operand], top: int) -> tuple[int, int]:
    """Concat's range follows from its gains, whatever the data are and the net file stores."""
    return 0, top * max(accumulation(ops.Concat(), inputs).gains)


def formula(layer: Layer, inputs: Sequence[Operand], record: EveRecord) -> Formula:
    match layer.op:
        case ops.Input():
            return Formula(Format(record.input_q / 256, record.signed))
        case ops.Softmax():
            return Formula(Format(255, signed=False), input_steps=_float_steps(inputs))
        case ops.ArgMax():
            return Formula(Format(1, signed=False), last_wins=True)
        case ops.Detection():
            steps = _float_steps(inputs)
            return Formula(Format(1, record.signed), Evidence.CONSISTENT, input_steps=steps, priors=record.priors)
        case op if not op.accumulates:
            return Formula(replace(inputs[0].format, signed=record.signed), _movement_evidence(op))
    for name, codes in (("weightsQ", record.weight), ("biasQ", record.bias), ("slopeQ", record.slope)):
        if codes and codes.q < 1:
            raise TidlError(f"its {name} is {codes.q}, so the net file is defective. Import the model again")
    sums = accumulation(layer.op, inputs, record.weight.q if record.weight else 0)
    top = top_of(record.signed)
    reach = concat_range(inputs, top)[1] if isinstance(layer.op, ops.Concat) else _reach(record)
    multiplier = multiplier_for(top, reach)
    # Q follows the ideal gain and the data follow the rounded one; the device never corrects that.
    q = max(1, divide_rounded(sums.q, divide_rounded(256 * reach, top)))
    if q >> 64:
        raise TidlError(f"its scale Q overflows ({q:.3g}): the stored ranges are corrupt. Import it again")
    bias, slope = record.bias, record.slope
    return Formula(
        Format(q / 256, record.signed, drift=q * 256 / (sums.true_scale * multiplier)),
        sums.evidence,
        weight=record.weight.values if record.weight else None,
        bias=None
        if bias is None or bias.values is None
        else round_shift(bias.values * float(bias_factor(sums.q, bias.q)), 8),
        gains=sums.gains,
        slope=None if slope is None or slope.values is None else np.trunc(slope.values * 256.0 / slope.q) / 256,
        floor=0 if layer.activation.rectifies else None,
        cap=-(-6 * sums.q >> 16) if layer.activation is Activation.RELU6 else None,
        multiplier=multiplier,
        shift=SHIFT,
        accumulator_scale=sums.true_scale,
    )


def _float_steps(inputs: Sequence[Operand]) -> tuple[float, ...]:
    """The layers that compute in float read `integer * 255 / Q`, where all others mean 256."""
    return tuple(255 / q_of(operand.format) for operand in inputs)


def _reach(record: EveRecord) -> int:
    low, high = record.range
    if low > high:
        raise TidlError("it has no range, so the network was never calibrated. Import it with a sample frame")
    return max(1, max(-low, high) * (100 + record.margin) // 100)


def _movement_evidence(op: ops.Op) -> Evidence:
    if isinstance(op, ops.Crop):  # TI's library was seen to lose Q here; this keeps it
        return Evidence.GUESS
    return Evidence.CONSISTENT if isinstance(op, ops.Flatten) else Evidence.EXACT


def calibrated(layer: Layer, inputs: Sequence[Operand], record: EveRecord, seen: tuple[int, int] | None) -> EveRecord:
    if isinstance(layer.op, ops.Concat):
        # The device ignores it. Imports of 2018 store 255 for signed tensors too, which shows in the range.
        top = 255 if record.range[1] > 255 * 200 else top_of(record.signed)
        return replace(record, range=concat_range(inputs, top))
    if seen is None:
        return record if record.range[0] <= record.range[1] else replace(record, range=(0, INT32_MAX))
    if max(map(abs, seen)) > INT32_MAX:
        raise TidlError(f"its accumulators span {seen}, which overflows 32 bits. Use fewer weight bits")
    # A layer that is dead on this frame says nothing about its range.
    return record if seen == (0, 0) else replace(record, range=seen)


def after_frame(layer: Layer, record: EveRecord, seen: tuple[int, int], history: History, frame: int) -> EveRecord:
    if isinstance(layer.op, ops.Concat):
        return record
    weight = history.early if frame < EARLY_FRAMES else history.late
    low, high = ((new * weight + old * (100 - weight)) // 100 for new, old in zip(seen, record.range, strict=True))
    return replace(record, range=(low, high), margin=history.margin)
