"""Walk the device's layers in order beside the float model, and correct each for the errors so far."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from qemu_tidl.graph import ops
from qemu_tidl.nn.fixed_tensor import FixedTensor
from qemu_tidl.nn.recording import Recording
from qemu_tidl.nn.tape import Call
from qemu_tidl.runtime.operations import activate, float_sums, merged_pool_in_float, run_in_float
from qemu_tidl.tuning.channels import absorbs_gains
from qemu_tidl.tuning.clipping import best_share
from qemu_tidl.tuning.rounding import is_learnable, weight_shift
from qemu_tidl.tuning.sensitivity import score_tensors
from qemu_tidl.tuning.survey import Survey, by_channel

_CHUNK = 16  # frames


def refine(
    recording: Recording, calls: Iterable[Call], inputs: dict[int, Tensor], survey: Survey, methods: Collection[str]
) -> None:
    """`recording` is the device's graph, `calls` its layers in order, and `inputs` real frames by data id."""
    graph, device = recording.graph, recording.device
    stages = [call.stage for call in recording.calls]
    unclipped = reaching_outputs(recording)
    floats: dict[int, Tensor] = {}
    fixed: dict[int, FixedTensor] = {}
    for call in calls:
        layer, stage, first = call.layer, call.stage, call.layer.outputs[0]
        if not layer.inputs:
            fixed[first] = recording.inputs[first][0].enter(inputs[first])
            floats[first] = (
                inputs[first].float().reshape(fixed[first].values.shape).contiguous(memory_format=torch.channels_last)
            )
            continue
        x, x_float = [fixed[i] for i in layer.inputs], [floats[i] for i in layer.inputs]
        parameters = stage.parameters_of(layer, call.source, device, corrected=False)
        is_its_own = stages.count(stage) == 1  # a drop-in that is called twice has one state for both
        if is_its_own and stage.range is not None and ops.accumulates(layer.op):
            sums = float_sums(layer, parameters, x_float)
            activated = activate(layer, parameters, sums)
            if "clipping" in methods and first not in unclipped:
                _clip(call, activated, recording.tensors[first].format.peak, survey.spread(layer.name))
            if "rounding" in methods and parameters.weight is not None and is_learnable(layer.op):
                kernel = stage.bound(layer, x, call.source, call.span)[1].kernel
                stage.weight_shift = weight_shift(layer.op, parameters.weight, kernel, x[0])
            if "bias" in methods and absorbs_gains(call):
                _correct_bias(call, x, sums if parameters.slope is None else activated)
            outputs: tuple[Tensor, ...] = (merged_pool_in_float(layer, activated),)
            del sums, activated
        else:
            outputs = run_in_float(layer, parameters, x_float)
        floats.update(zip(layer.outputs, outputs, strict=True))
        fixed.update(zip(layer.outputs, stage.run(layer, x, call.source, call.span), strict=True))
        for data_id in set(layer.inputs):
            if graph.consumers[data_id][-1] is layer:
                del floats[data_id], fixed[data_id]


def reaching_outputs(recording: Recording) -> set[int]:
    """The scores, and the tensors that they are copies of. A rare large output is signal, not an outlier."""
    found = set(score_tensors(recording))
    for call in reversed(recording.calls):
        only_copies = call.stage.range is None or isinstance(call.layer.op, ops.Concat)
        if only_copies and found.intersection(call.layer.outputs):
            found.update(call.layer.inputs)
    return found


def _clip(call: Call, values: Tensor, levels: int, spread: float) -> None:
    stage = call.stage
    assert stage.range is not None
    reach = float(stage.range.abs().max())
    magnitudes = values.abs()
    peaks = torch.stack([part.amax() for part in magnitudes.split(_CHUNK)])
    share = best_share(magnitudes, reach, levels, spread)
    reach *= share
    stage.range.mul_(max(share, 1.0)).clamp_(-reach, reach).clamp_(*call.layer.activation.bounds)
    # Training sees one batch at a time, whose extremes are nearer than those of all the samples.
    stage.clip.fill_(min(1.0, reach / float(peaks.mean())) if reach else 1.0)


def _correct_bias(call: Call, x: list[FixedTensor], wanted: Tensor) -> None:
    """Take each channel's typical error out, given the float model's sums, behind the slope if there is one."""
    layer, stage = call.layer, call.stage
    if isinstance(layer.op, ops.Deconv) and x[0].target.needs_tail(layer.op, has_extras=True):
        return
    step, rank = stage.bound(layer, x, call.source, call.span)[1], 2 if isinstance(layer.op, ops.Dense) else 4
    kernel, (lowest, highest) = step.kernel, layer.activation.bounds
    scale, gain = (torch.as_tensor(part).to(wanted).view(-1, 1, 1) for part in (kernel.accumulator_scale, kernel.gain))
    totals, counts = [], []
    for values, floats in zip(x[0].values.split(_CHUNK), by_channel(wanted, rank).split(_CHUNK), strict=True):
        got = by_channel(step.accumulate([values]).float(), rank).sub_(kernel.output.zero_point / gain).div_(scale)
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
    stage.bias_shift = mean * (1 - 4 * uncertainty / (mean.square() + 1e-30)).clamp(min=0)
