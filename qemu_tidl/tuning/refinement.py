"""Walk the device's layers in order beside the float model, and correct each for the errors so far."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from qemu_tidl.engine.fixed_tensor import FixedTensor
from qemu_tidl.engine.gains import takes_bias_shift
from qemu_tidl.engine.node import Node
from qemu_tidl.graph import ops
from qemu_tidl.nn.recording import Recording
from qemu_tidl.progress import progress_bar
from qemu_tidl.runtime.integer_layer import IntegerLayer
from qemu_tidl.runtime.operations import activate, float_sums, merged_pool_in_float, run_in_float
from qemu_tidl.targets.base import Parameters, Span
from qemu_tidl.tuning.clipping import best_share
from qemu_tidl.tuning.rounding import Codes, Fit, is_learnable
from qemu_tidl.tuning.selection import FEWEST_FRAMES, KEPT_VALUES
from qemu_tidl.tuning.sensitivity import Sensitivity, score_tensors
from qemu_tidl.tuning.survey import Survey, by_channel

_CHUNK = 16  # frames


class Pair(NamedTuple):
    """One tensor, as the float model has it and as the device does."""

    real: Tensor
    fixed: FixedTensor


class Refinement:
    """`recording` is the device's graph. Clipping needs the survey that the ranges came from."""

    def __init__(
        self,
        recording: Recording,
        sensitivity: Mapping[str, Sensitivity],
        methods: Collection[str],
        survey: Survey | None,
    ) -> None:
        self._recording, self._sensitivity, self._methods, self._survey = recording, sensitivity, methods, survey
        self._uses, self._unclipped = Counter(node.state for node in recording.nodes), reaching_outputs(recording)
        self._finished: dict[Node, tuple[Parameters, IntegerLayer]] = {}

    def run(self, frames: Callable[[int, int], Sequence[Tensor]], count: int, progress: bool) -> None:
        """`frames` gives the real inputs between two of `count` positions. Each layer gets as many as fit in memory."""
        graph, nodes = self._recording.graph, self._recording.nodes
        sizes = [max(prod(graph.shapes[i]) for i in (*x.inputs, *x.outputs)) for x in graph.layers]
        fitting = [min(count, max(FEWEST_FRAMES, KEPT_VALUES // size)) for size in accumulate(sizes[::-1], max)][::-1]
        values: dict[int, Pair] = {}
        held = 0
        for index in progress_bar(range(len(nodes)), "Correcting layers", progress):
            # Late layers have few pixels to learn from, and room for more frames. Those catch up now.
            if fitting[index] >= min(2 * held, count) > held or not held:
                parts = [
                    self._caught_up(index, frames(x, min(x + _CHUNK, fitting[index])))
                    for x in range(held, fitting[index], _CHUNK)
                ]
                parts, held = [values] * bool(held) + parts, fitting[index]
                values = {data_id: _joined([part.pop(data_id) for part in parts]) for data_id in list(parts[0])}
            self._advance(index, values)

    def _caught_up(self, stop: int, reals: Sequence[Tensor]) -> dict[int, Pair]:
        """Through the layers that are finished."""
        recording, values = self._recording, {}
        for data_id, real in zip(recording.graph.inputs, reals, strict=True):
            real = real.to(recording.device).float().reshape(-1, *recording.graph.shapes[data_id])
            node = next(node for node in recording.nodes if data_id in node.layer.outputs)
            real = node.entering(real).contiguous(memory_format=torch.channels_last)
            bound = recording.model.integer_layer(node, [], recording.device)
            values[data_id] = Pair(real, FixedTensor(bound([real])[0], bound.formula.output, recording.target))
        for index in range(stop):
            self._advance(index, values)
        return values

    def _advance(self, index: int, values: dict[int, Pair]) -> None:
        node = self._recording.nodes[index]
        if pairs := [values[data_id] for data_id in node.layer.inputs]:
            reals, fixed = zip(*pairs, strict=True)
            results = None if node in self._finished else self._correct(node, reals, fixed)
            parameters, bound = self._finished[node]
            results = results or run_in_float(node.layer, parameters, reals)
            for data_id, real, integers in zip(
                node.layer.outputs, results, bound([x.values for x in fixed]), strict=True
            ):
                values[data_id] = Pair(real, FixedTensor(integers, bound.formula.output, self._recording.target))
        for data_id in self._recording.graph.last_reads[index]:
            del values[data_id]

    def _correct(self, node: Node, reals: Sequence[Tensor], x: Sequence[FixedTensor]) -> Sequence[Tensor] | None:
        """Returns the float layer's outputs, if it needed them."""
        model, device, target = self._recording.model, self._recording.device, self._recording.target
        layer, state, methods, results = node.layer, node.state, self._methods, None
        (parameters,) = model.parameters(device, [node])

        def as_it_stands() -> IntegerLayer:
            return model.integer_layer(node, [each.operand for each in x], device)

        # A drop-in that is called twice has one state for both.
        if self._uses[state] == 1 and state.range is not None and layer.op.accumulates:
            sums = float_sums(layer, parameters, reals)
            activated, span = activate(layer, parameters, sums), self._recording.graph.telling_span(layer)
            if "clipping" in methods and self._survey and layer.outputs[0] not in self._unclipped:
                _clip(
                    node,
                    activated if span == layer.activation.bounds else activated.clamp(*span),
                    self._recording.tensors[layer.outputs[0]].format.peak,
                    self._survey.spread(layer.name),
                )
                state.range.clamp_(*span)
            state.own_shift = state.weight_shift = state.bias_shift = None
            if "rounding" in methods and node.source.weight and is_learnable(layer.op, plain := as_it_stands().formula):
                fit, gain = Fit(layer, parameters.weight, x[0], sums), state.output_gain
                importance = self._sensitivity[layer.name].gain / (1 if gain is None else gain.square())
                model.correct(node, fit.clipped(plain, importance, target.has_symmetric_weights))
                (clipped,) = model.parameters(device, [node], corrected=True)
                codes = Codes(clipped.weight, as_it_stands().formula, x[0].format.true_scale)
                model.correct(node, codes.weights(fit.rounded(codes)))
            if "bias" in methods and takes_bias_shift(target, node):
                state.bias_shift = _bias_shift(
                    as_it_stands(), x[0], sums if parameters.slope is None else activated, span
                )
            results = (merged_pool_in_float(layer, activated),)
        self._finished[node] = parameters, as_it_stands()
        return results


def _joined(parts: Sequence[Pair]) -> Pair:
    fixed = replace(parts[0].fixed, values=torch.cat([part.fixed.values for part in parts]))
    return Pair(torch.cat([part.real for part in parts]), fixed)


def reaching_outputs(recording: Recording) -> set[int]:
    """The scores, and the tensors that they are copies of. A rare large output is signal, not an outlier."""
    found = set(score_tensors(recording))
    for node in reversed(recording.nodes):
        only_copies = node.state.range is None or isinstance(node.layer.op, ops.Concat)
        if only_copies and found.intersection(node.layer.outputs):
            found.update(node.layer.inputs)
    return found


def _clip(node: Node, values: Tensor, levels: int, spread: float) -> None:
    state = node.state
    assert state.range is not None
    reach = float(state.range.abs().max())
    magnitudes = values.abs()
    peaks = torch.stack([part.amax() for part in magnitudes.split(_CHUNK)])
    share = best_share(magnitudes, reach, levels, spread)
    reach *= share
    state.range.mul_(max(share, 1.0)).clamp_(-reach, reach)
    # Training sees one batch at a time, whose extremes are nearer than those of all the samples.
    state.clip.fill_(min(1.0, reach / float(peaks.mean())) if reach else 1.0)


def _bias_shift(bound: IntegerLayer, x: FixedTensor, wanted: Tensor, span: Span) -> Tensor:
    """What takes each channel's typical error out, given the float model's sums, behind the slope if there is one."""
    formula, (lowest, highest), rank = bound.formula, span, bound.layer.op.output_rank(4)
    scale, gain = (
        torch.as_tensor(part).to(wanted).view(-1, 1, 1) for part in (formula.accumulator_scale, formula.gain)
    )
    totals, counts = [], []
    for values, floats in zip(x.values.split(_CHUNK), by_channel(wanted, rank).split(_CHUNK), strict=True):
        got = by_channel(bound.accumulate([values]).float(), rank).sub_(formula.output.zero_point / gain).div_(scale)
        errors = floats - got
        # Errors that the activation cuts off never reach the next layer, and they are the largest.
        middle = got.add_(errors, alpha=0.5)
        passes = middle.gt(lowest).logical_and_(middle < highest).float()
        counts.append(passes.sum((2, 3)))
        totals.append(errors.mul_(passes).sum((2, 3)))
    total, count = torch.cat(totals), torch.cat(counts)
    mean = total.sum(0) / (count.sum(0) + 2)
    # Shrink toward zero by how much the frames disagree, so that an odd one is not corrected for.
    uncertainty = (total - mean * count).square().sum(0) / (count.sum(0) + 2).square()
    return mean * (1 - 4 * uncertainty / (mean.square() + 1e-30)).clamp(min=0)
