"""Walk the device's layers in order beside the float model, and correct each for the errors so far."""

from collections import Counter
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from qemu_tidl.engine.fixed_tensor import FixedTensor
from qemu_tidl.engine.gains import absorbs_gains
from qemu_tidl.engine.node import Node
from qemu_tidl.graph import ops
from qemu_tidl.nn.recording import Recording
from qemu_tidl.runtime.integer_layer import IntegerLayer
from qemu_tidl.runtime.operations import activate, float_sums, merged_pool_in_float, run_in_float
from qemu_tidl.tuning.clipping import best_share
from qemu_tidl.tuning.rounding import is_learnable, weight_shift
from qemu_tidl.tuning.sensitivity import score_tensors
from qemu_tidl.tuning.survey import Survey, by_channel

_CHUNK = 16  # frames


def refine(
    recording: Recording, nodes: Iterable[Node], inputs: dict[int, Tensor], survey: Survey, methods: Collection[str]
) -> None:
    """`recording` is the device's graph, `nodes` its layers in order, and `inputs` real frames by data id."""
    model, device, target = recording.model, recording.device, recording.target
    uses, unclipped = Counter(node.state for node in recording.nodes), reaching_outputs(recording)

    def visit(node: Node, pairs: list[tuple[Tensor, FixedTensor]]) -> list[tuple[Tensor, FixedTensor]]:
        """Each tensor is a pair: the float model's, and the device's."""
        layer, state, first = node.layer, node.state, node.layer.outputs[0]
        x_float, x = [pair[0] for pair in pairs], [pair[1] for pair in pairs]

        def as_it_stands() -> IntegerLayer:
            return model.integer_layer(node, [each.operand for each in x], device)

        (parameters,) = model.parameters(device, [node])
        if not pairs:
            real = inputs[first].float().reshape(-1, *recording.graph.shapes[first])
            floats: tuple[Tensor, ...] = (node.entering(real).contiguous(memory_format=torch.channels_last),)
        # A drop-in that is called twice has one state for both.
        elif uses[state] == 1 and state.range is not None and layer.op.accumulates:
            sums = float_sums(layer, parameters, x_float)
            activated = activate(layer, parameters, sums)
            if "clipping" in methods and first not in unclipped:
                _clip(node, activated, recording.tensors[first].format.peak, survey.spread(layer.name))
            if "rounding" in methods and node.source.weight and is_learnable(layer.op):
                state.weight_shift = weight_shift(layer.op, parameters.weight, as_it_stands().formula, x[0])
            is_bare = isinstance(layer.op, ops.Deconv) and target.needs_tail(layer.op, has_extras=True)
            if "bias" in methods and absorbs_gains(target, node) and not is_bare:
                state.bias_shift = _bias_shift(as_it_stands(), x[0], sums if parameters.slope is None else activated)
            floats = (merged_pool_in_float(layer, activated),)
            del sums, activated
        else:
            floats = run_in_float(layer, parameters, x_float)
        final = as_it_stands()
        integers = final([each.values for each in x] or floats)
        return [
            (real, FixedTensor(values, final.formula.output, target))
            for real, values in zip(floats, integers, strict=True)
        ]

    recording.graph.walk(nodes, visit, keep_all=False)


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
    state.range.mul_(max(share, 1.0)).clamp_(-reach, reach).clamp_(*node.layer.activation.bounds)
    # Training sees one batch at a time, whose extremes are nearer than those of all the samples.
    state.clip.fill_(min(1.0, reach / float(peaks.mean())) if reach else 1.0)


def _bias_shift(bound: IntegerLayer, x: FixedTensor, wanted: Tensor) -> Tensor:
    """What takes each channel's typical error out, given the float model's sums, behind the slope if there is one."""
    formula, (lowest, highest), rank = bound.formula, bound.layer.activation.bounds, bound.layer.op.output_rank(4)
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
