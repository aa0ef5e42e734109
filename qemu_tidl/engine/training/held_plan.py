"""A plan in the form that a training step's layers read: one table of numbers, and a few tensors."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qemu_tidl.engine.node import Node
from qemu_tidl.engine.planning import Plan, Planned
from qemu_tidl.engine.readback import uploaded
from qemu_tidl.engine.training.layers import Held, InputStage, OutputStage
from qemu_tidl.engine.training.tables import with_slopes
from qemu_tidl.fixed.gradients import Mask
from qemu_tidl.fixed.sums import FLOAT32_EXACT
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph
from qemu_tidl.runtime.integer_layer import gradient_limits


class Mode(NamedTuple):
    is_compiled: bool
    """Then only the values of numbers and tensors may differ between plans, or the graph would be compiled again."""
    is_frozen: bool
    """Whether no range moves and no BatchNorm is live, so that the step must round exactly as the device does."""


class HeldPlan:
    """`gains` has the per-channel gains that are on the device already, and `are_whole` is about the inputs."""

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        plan: Plan,
        gains: Mapping[Node, Tensor],
        are_whole: Mapping[int, bool],
        device: torch.device,
        mode: Mode,
    ) -> None:
        self._graph, self._device, self._mode = graph, device, mode
        self.formats = {data_id: each.plan.formula.output for each in plan for data_id in each.node.layer.outputs}
        self.fits_bfloat16 = all(format.bits == 8 for format in self.formats.values()) and _has_bfloat16(device)

        def wholeness(node: Node, inputs: list[bool]) -> list[bool]:
            op, outputs = node.layer.op, node.layer.outputs
            is_whole = op.has_range or all(inputs) if inputs else are_whole[outputs[0]]
            return [is_whole and not (isinstance(op, ops.Dropout | ops.Detour) and node.owner.training)] * len(outputs)

        self.is_whole = graph.walk(nodes, wholeness)
        self.layers: list[Held] = []
        numbers: list[float] = []
        for node, planned in zip(nodes, plan, strict=True):
            self.layers.append(self._held(planned, gains.get(node), len(numbers)))
            numbers += _numbers(planned)
        self.numbers = uploaded(numbers, self._device) if mode.is_compiled else numbers

    def _held(self, planned: Planned, gain: Tensor | None, first: int) -> Held:
        (node, operands, (formula, grid, _), conversions), (is_compiled, is_frozen) = planned, self._mode
        layer, op = node.layer, node.layer.op
        if isinstance(op, ops.Pointwise):
            table, slopes = uploaded(with_slopes(op, operands[0].format, formula), self._device)
            return Held(layer, first, slopes, table=table)
        if isinstance(op, ops.AxisSoftmax | ops.LayerNorm):
            table = None if formula.table is None else uploaded(formula.table, self._device)
            return Held(
                layer, first, table=table, is_wide=formula.output.bits > 8, is_tracked=node.state.follows_batches
            )
        if not op.accumulates:
            return Held(layer, first, gain, is_active=node.owner.training, last_wins=formula.last_wins)
        has_gains, is_sum = isinstance(formula.gain, np.ndarray), ops.is_eltwise(op, "sum")
        bias = (
            None if grid or is_sum or formula.bias is None or not (is_compiled or formula.bias.any()) else formula.bias
        )
        readers = self._graph.consumers[layer.outputs[0]]
        is_kept = not readers or not all(ops.is_eltwise(reader.op, "sum") for reader in readers)
        return Held(
            self._graph.producers[layer.outputs[0]],
            first,
            gain=None if gain is None or not has_gains else gain.view(-1) if isinstance(op, ops.Dense) else gain,
            input_gain=uploaded(formula.gains[0], self._device) if isinstance(op, ops.Pool) else None,
            bias=None if bias is None else uploaded(bias if bias.ndim == 3 else bias.reshape(-1, 1, 1), self._device),
            converted=tuple(range(len(operands)) if is_compiled and len(operands) > 1 else conversions),
            format=operands[0].format if self.is_whole[layer.inputs[0]] and not is_compiled else None,
            is_wide=is_frozen and (has_gains or is_sum) and (is_compiled or not _fits_float32(planned)),
            is_tracked=node.state.follows_batches,
            mask=Mask.NONE if node.state.range is None else Mask.OUTPUT if is_kept else Mask.COPY,
        )


def _numbers(planned: Planned) -> list[float]:
    layer, formula = planned.node.layer, planned.plan.formula
    gain = 1.0 if isinstance(formula.gain, np.ndarray) else float(next(iter(formula.input_steps), formula.gain))
    gain = planned.operands[0].format.true_scale if isinstance(layer.op, ops.Detour) else gain
    offset, folded_gain, zero = formula.half, 1.0, formula.output.zero_point
    if ops.is_eltwise(layer.op, "sum"):
        offset, folded_gain = offset + (0 if formula.bias is None else formula.bias.item() * gain), gain
    levels = offset, *formula.limits, gradient_limits(layer, formula)[0]
    numbers = [*OutputStage(gain, *(level - zero for level in levels))]
    if isinstance(layer.op, ops.Pointwise | ops.AxisSoftmax | ops.LayerNorm):
        source = planned.operands[0].format
        limits = source.low - source.zero_point, source.high - source.zero_point
        return [
            formula.output.inverse_scale,
            formula.epsilon,
            *numbers[2:],
            *InputStage(source.true_scale, 1.0, *limits, 1.0),
        ]
    for index in range(len(layer.inputs)):
        own = float(formula.gains[index]) if formula.gains and not isinstance(layer.op, ops.Pool) else 1.0
        conversion = _conversion(planned.conversions.get(index))
        # An input that is too faint for any gain, such as a branch that starts at zero, needs a gradient to grow.
        slope = own * folded_gain or planned.operands[index].format.true_scale / formula.output.true_scale
        numbers += InputStage(own * folded_gain, *conversion, slope * conversion[0])
    return numbers


def _conversion(conversion: Planned | None) -> tuple[float, float, float]:
    """It has one weight for all channels, so it is an output stage alone: a gain and its limits."""
    if conversion is None:
        return 1.0, -inf, inf
    formula, grid, _ = conversion.plan
    assert grid
    return float(grid.codes(np.ones(1, np.float32))[0]) * formula.gain, *formula.limits


def _fits_float32(planned: Planned) -> bool:
    """Whether float32 holds every value on the way to a level. A sum's two terms may each be larger than its result."""
    formula = planned.plan.formula
    pairs = zip(planned.operands, formula.gains, strict=False)
    terms = [operand.format.peak * gain * formula.multiplier + (1 << formula.shift) for operand, gain in pairs]
    return formula.fits_float32 and all(term < FLOAT32_EXACT for term in terms)


def _has_bfloat16(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False))
