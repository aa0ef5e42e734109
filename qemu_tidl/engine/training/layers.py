"""A training step's work on activations: one fixed sequence of operations, which `torch.compile` can capture.

Tensors hold levels less their zero point, as floats. Sums stay in float32 without a proof that they fit.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qemu_tidl.engine.training.known_sums import device_sums, real_sums
from qemu_tidl.engine.training.tables import through_table
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.gradients import Mask, Number, rounded_, scaled, straight_through, straight_through_sum
from qemu_tidl.fixed.sums import without_autocast
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.runtime.normalizing import layer_norm_codes, softmax_codes
from qemu_tidl.runtime.operations import (
    argmax,
    combine,
    dropped,
    linear,
    max_pool,
    merged_average,
    move,
    nonlinear,
    per_channel,
    softmax_levels,
)


class Scaling(NamedTuple):
    """`x * weight + bias`, behind a BatchNorm's normalization by the batch if there is a `norm`."""

    weight: Tensor
    bias: Tensor
    norm: Any = None


class Encoded(NamedTuple):
    """One layer's parameters for one step."""

    weight: Tensor
    bias: Tensor | None
    slope: Tensor | None = None
    codes: Tensor | None = None
    """If given, the forward pass uses these, and `weight` is they times the output's gain, for the backward pass."""
    scalings: Sequence[Scaling] = ()
    """For a live layer: its affines. The last one ends in output levels."""
    code: Tensor | None = None
    """For a live layer: what one code is worth in `weight`."""
    error: Tensor | None = None
    """For a live scale layer: its weight's rounding error, which normalizing would cancel."""


class OutputStage(NamedTuple):
    """`clamp(floor(sums * gain + offset), low, high)`. EVE's softmax or a detour has its input's step as its gain.

    A LayerNorm has its epsilon as its offset.
    """

    gain: Number
    offset: Number
    low: Number
    high: Number
    gradient_low: Number


class InputStage(NamedTuple):
    """A sum has its own gain folded into `gain`, and its bias into its offset."""

    gain: Number
    conversion_gain: Number
    low: Number
    high: Number
    """The limits of the conversion's output, or of a table's input."""
    slope: Number
    """Of a sum along this input."""


class Held(NamedTuple):
    """One layer's part of a plan."""

    layer: Layer
    first: int
    """Where its numbers start: an `OutputStage`, then an `InputStage` for each input."""
    gain: Tensor | None = None
    """Where each channel has its own; or the slope at each entry of a table."""
    input_gain: Tensor | None = None
    """Where each position has its own."""
    bias: Tensor | None = None
    """For a layer without weights."""
    table: Tensor | None = None
    converted: Sequence[int] = ()
    format: Format | None = None
    """Of its input, if that holds whole numbers."""
    is_wide: bool = False
    """Whether its output stage needs float64 to be exact; or whether a LayerNorm has 16 bits."""
    is_tracked: bool = False
    is_active: bool = False
    """For a dropout."""
    last_wins: bool = False
    mask: Mask = Mask.NONE


class Work(NamedTuple):
    graph: Graph
    inputs: dict[int, Tensor]
    held: Sequence[Held]
    encoded: list[Encoded | None]
    numbers: list[float] | Tensor
    dtype: torch.dtype


def run_layers(work: Work) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs, and the lowest and highest level of each tracked layer before it saturated."""
    numbers = work.numbers.unbind() if isinstance(work.numbers, Tensor) else work.numbers
    extremes: list[Tensor] = []

    def visit(index: int, inputs: list[Tensor]) -> Sequence[Tensor]:
        held, encoded, op = work.held[index], work.encoded[index], work.held[index].layer.op
        work.encoded[index] = None  # autograd frees what it keeps as it goes
        stage, start = OutputStage(*numbers[held.first : held.first + 5]), held.first + 5
        if not inputs:
            return [work.inputs[held.layer.outputs[0]].to(work.dtype)]
        stages = [InputStage(*numbers[at : at + 5]) for at in range(start, start + 5 * len(inputs), 5)]
        if isinstance(op, ops.Pointwise):
            assert held.table is not None
            return [through_table(inputs[0], held.table, held.gain, stages[0].low).to(work.dtype)]
        if isinstance(op, ops.AxisSoftmax | ops.LayerNorm):
            return [_normalized(op, held, stage, stages[0], inputs[0].float(), extremes).to(work.dtype)]
        if op.accumulates:
            return [_accumulating(held, encoded, stage, stages, inputs, extremes, work.dtype)]
        if isinstance(op, ops.Dropout):
            return [dropped(op, inputs[0])] if held.is_active else inputs
        if isinstance(op, ops.Detour):
            return [_detoured(op, inputs[0].float(), stage.gain if held.gain is None else stage.gain / held.gain)]
        if isinstance(op, ops.Softmax):
            return [softmax_levels(inputs[0], stage.gain, stage.high).view(inputs[0].shape)]
        if isinstance(op, ops.ArgMax):
            return [argmax(inputs[0], held.last_wins)]
        return [x.to(work.dtype) for x in move(op, inputs[0])]

    with without_autocast(next(iter(work.inputs.values())).device):
        values = work.graph.walk(range(len(work.held)), visit, keep_all=False)
    return [values[data_id] for data_id in work.graph.outputs], extremes


def _accumulating(
    held: Held,
    encoded: Encoded | None,
    stage: OutputStage,
    stages: list[InputStage],
    inputs: list[Tensor],
    extremes: list[Tensor],
    dtype: torch.dtype,
) -> Tensor:
    pool = held.layer.pool
    if ops.is_eltwise(held.layer.op, "sum"):
        levels, sources, slopes = _sum(held, stage.offset, stages, inputs), inputs, [x.slope for x in stages]
    else:
        gain = stage.gain if held.gain is None else held.gain
        if encoded is None:
            sums, slope = _joined(held, stages, inputs), gain
        elif encoded.scalings:
            sums, gain, slope = _live_levels(held, encoded, inputs[0]), None, 1.0
        else:
            sums, slope = _weighted(held, encoded, inputs[0]), gain if encoded.codes is None else 1.0
        if pool is not None and pool.kind == "max":  # rounding is monotonic, so pooling first only saves work
            sums = max_pool(sums, pool.window)
        sources, slopes = [sums], [slope]
        levels = rounded_(sums.detach().double() if held.is_wide else sums, gain, stage.offset)
        if held.is_wide and not torch.compiler.is_compiling():
            levels = sums.detach().copy_(levels)
    if held.is_tracked:
        extremes += extremes_of(levels)
    levels = levels.clamp_(stage.low, stage.high).to(dtype)
    levels = straight_through_sum(levels, sources, slopes, (stage.gradient_low, stage.high), held.mask)
    return merged_average(pool, levels).to(dtype)


def _detoured(op: ops.Detour, levels: Tensor, step: Number) -> Tensor:
    """`step` is what a level is worth to the float model."""
    real = (levels * step).contiguous()
    return op.function(real.flatten(1) if op.rank == 2 else real).reshape(levels.shape) / step


def _normalized(
    op: ops.Op, held: Held, stage: OutputStage, source: InputStage, x: Tensor, extremes: list[Tensor]
) -> Tensor:
    if isinstance(op, ops.AxisSoftmax):
        assert held.table is not None
        levels = softmax_codes(op, x, held.table, stage.gain)
    else:
        levels = layer_norm_codes(x, stage.offset, stage.gain, held.is_wide)
    if held.is_tracked:
        extremes += extremes_of(levels)
    real, limits = nonlinear(op, x * source.gain), (stage.gradient_low, stage.high)
    return straight_through(levels.clamp_(stage.low, stage.high), real, stage.gain, limits, Mask.OUTPUT)


def _weighted(held: Held, encoded: Encoded, x: Tensor) -> Tensor:
    """The device's accumulators."""
    op = held.layer.op
    if encoded.codes is not None:
        assert isinstance(op, ops.Conv)
        return device_sums(op, x, held.format, encoded.codes, encoded.weight, encoded.bias)
    sums = linear(op, x.float(), encoded.weight, encoded.bias)
    if encoded.slope is None:
        return sums
    sums = F.prelu(sums, encoded.slope)
    return straight_through(sums.detach().floor(), sums)


def _joined(held: Held, stages: list[InputStage], inputs: list[Tensor]) -> Tensor:
    """The accumulators of a layer without weights."""
    operands = [x.float() for x in inputs]
    for index in held.converted:
        x, stage = operands[index], stages[index]
        operands[index] = straight_through(_converted(x, stage), x, stage.conversion_gain)
    sums = combine(held.layer.op, operands, [x.gain for x in stages] if held.input_gain is None else [held.input_gain])
    return sums if held.bias is None else sums.add_(held.bias)


def _sum(held: Held, offset: Number, stages: list[InputStage], inputs: list[Tensor]) -> Tensor:
    """An element-wise sum's levels in one pass per input."""
    levels = offset
    inputs = torch.broadcast_tensors(*inputs) if held.layer.op.broadcasts else inputs  # type: ignore[attr-defined]
    for index, (x, stage) in enumerate(zip(inputs, stages, strict=True)):
        x = _converted(x.float(), stage) if index in held.converted else x.detach()
        x = x if index else x.to(torch.float64 if held.is_wide else torch.float32)
        levels = scaled(x, stage.gain, levels, levels if index else None)
    return levels.floor_()


def _converted(x: Tensor, stage: InputStage) -> Tensor:
    return scaled(x.detach(), stage.conversion_gain, 0.5).floor_().clamp_(stage.low, stage.high)


def extremes_of(x: Tensor) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_compiling():  # this way it fuses with the loop that makes the values
        return x.amin(1).amin(), x.amax(1).amax()
    # torch copies a tensor whose axes are out of order before it reduces it.
    return torch.aminmax(x if x.stride(1) != 1 else x.permute(0, 2, 3, 1))


def _live_levels(held: Held, encoded: Encoded, x: Tensor) -> Tensor:
    """With a real BatchNorm behind weights that are rounded as the device will round them.

    The BatchNorm's running scale was folded in before rounding, then divided out of the weights again. That costs
    a pass over the weights, where dividing it out of the activations would cost one over those.
    """
    op = held.layer.op
    if isinstance(op, ops.Conv):
        assert encoded.code is not None
        sums = real_sums(op, x, held.format, encoded.code, encoded.weight, encoded.bias)
    else:
        sums = linear(op, x, encoded.weight.to(x.dtype), None if encoded.bias is None else encoded.bias.to(x.dtype))
    levels = through_affines(op, sums, encoded.scalings)
    if encoded.error is not None:
        levels = torch.addcmul(levels, x, encoded.error)
    return levels if encoded.slope is None else F.prelu(levels, encoded.slope.to(levels.dtype))


def through_affines(op: ops.Op, x: Tensor, scalings: Sequence[Scaling], track: bool = True) -> Tensor:
    """Without `track`, the running statistics stay as they are."""
    x = x.transpose(1, 3) if isinstance(op, ops.Dense) else x  # a flat tensor has its channels last
    for weight, bias, norm in scalings:
        if norm is None or isinstance(norm, nn.SyncBatchNorm):
            if norm is not None:
                x = norm(x) if track else F.batch_norm(x, None, None, norm.weight, norm.bias, True, 0.0, norm.eps)
            x = torch.addcmul(per_channel(bias), x, per_channel(weight))
        elif track:
            momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            x = F.batch_norm(x, norm.running_mean, norm.running_var, weight, bias, True, momentum, norm.eps)
        else:
            x = F.batch_norm(x, None, None, weight, bias, True, 0.0, norm.eps)
    return x.transpose(1, 3) if isinstance(op, ops.Dense) else x
