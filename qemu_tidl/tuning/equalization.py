"""Cross-layer equalization: scale channels up in one layer and down in the next, to even out their ranges.

A device has one scale per tensor, so a channel with a small range gets few levels. The gains are found all at
once, by descending on an estimate of the noise that rounding weights and activations puts on the outputs.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qemu_tidl.engine.gains import absorbs_gains
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation
from qemu_tidl.nn.recording import Recording
from qemu_tidl.targets.base import Formula
from qemu_tidl.tuning.channels import PINNED, channel_classes
from qemu_tidl.tuning.sensitivity import Sensitivity
from qemu_tidl.tuning.survey import Survey

_STEPS, _RATE = 80, 0.12
_MAX_LOG_GAIN = 4.0
_SHARPNESS = 16  # of the soft maximum
_FLOOR = 0.2  # a channel that the samples hardly use is taken to have this share of the mean
_RELU6_HEADROOM = 1.3


@dataclass(frozen=True)
class _Term:
    """A noise power of `sum(exp(weights - 2 * gains[outputs]))` times the square of a rounding step.

    The step is the largest of `exp(peaks + gains[peak_outputs] - gains[peak_inputs])`. For rounded weights,
    the noise also grows with the energy of the inputs that they multiply.
    """

    outputs: Tensor
    weights: Tensor
    peaks: Tensor
    peak_outputs: Tensor
    peak_inputs: Tensor
    inputs: Tensor | None = None
    energies: Tensor | None = None

    def noise(self, gains: Tensor) -> Tensor:
        peaks = self.peaks + gains[self.peak_outputs] - gains[self.peak_inputs]
        powers = self.weights - 2 * gains[self.outputs] + (peaks * _SHARPNESS).logsumexp(-1) * (2 / _SHARPNESS)
        if self.inputs is not None and self.energies is not None:
            energy = (self.energies + 2 * gains[self.inputs]).logsumexp(1)
            powers = powers + energy.repeat_interleave(len(powers) // len(energy))
        return powers.exp().sum()


def equalize(
    recording: Recording,
    formulas: dict[str, Formula],
    units: dict[int, float],
    survey: Survey,
    sensitivity: dict[str, Sensitivity],
) -> dict[str, Tensor]:
    """Set the states' gains, and return by layer name the gain on each output channel.

    The `formulas` are for tensors in those `units`.
    """
    classes = {data_id: torch.from_numpy(channels) for data_id, channels in channel_classes(recording).items()}
    count = 1 + max(int(channels.max()) for channels in classes.values())
    if count == 1:
        return {}
    low, high = torch.full((count,), -_MAX_LOG_GAIN), torch.full((count,), _MAX_LOG_GAIN)
    terms = []
    for node in recording.nodes:
        layer, outputs = node.layer, classes[node.layer.outputs[0]]
        if layer.name not in sensitivity or layer.name not in survey.extremes:
            continue
        peaks, formula = _likely_peaks(survey, layer.name), formulas[layer.name]
        weights = _log_floored(sensitivity[layer.name].gain.cpu())
        terms.append(_activation_term(formula, units[layer.outputs[0]], peaks, outputs, weights))
        if absorbs_gains(recording.target, node) and len(outputs) == len(formula.weight):
            weight = recording.model.parameters(recording.device, [node], corrected=True)[0].weight
            assert weight is not None
            energies = _log_floored(sensitivity[layer.name].energy.cpu())
            terms.append(
                _weight_term(
                    layer.op, weight.detach().cpu(), formula, classes[layer.inputs[0]], outputs, weights, energies
                )
            )
        if layer.activation is Activation.RELU6:  # the cap does not scale, so no channel may come to meet it anew
            room = (6 / (_RELU6_HEADROOM * peaks)).log().clamp(min=0)
            high.scatter_reduce_(0, outputs, room, "amin")
            low[outputs[room == 0]] = 0
    low[PINNED] = high[PINNED] = 0
    gains = _descend(terms, low, high).exp().to(recording.device)
    for node in recording.nodes:
        if absorbs_gains(recording.target, node):
            inputs, outputs = classes[node.layer.inputs[0]], classes[node.layer.outputs[0]]
            node.state.input_gain = gains[inputs] if inputs.any() else None
            node.state.output_gain = gains[outputs] if outputs.any() else None
    return {layer.name: gains[classes[layer.outputs[0]]] for layer in recording.graph.layers}


def _likely_peaks(survey: Survey, name: str) -> Tensor:
    """Each channel's peak, raised toward the larger ones by as much as the samples leave it in doubt."""
    logs = _log_floored(survey.extremes[name].abs().amax(0).cpu())
    doubt = min(1.0, survey.spread(name) ** 2 / (float(logs.var(correction=0)) + 1e-6))
    return torch.maximum(logs, logs.lerp(logs.quantile(0.9), doubt)).exp()


def _log_floored(values: Tensor) -> Tensor:
    return (values + _FLOOR * values.mean() + 1e-30).log()


def _activation_term(formula: Formula, unit: float, peaks: Tensor, outputs: Tensor, weights: Tensor) -> _Term:
    steps, channels, pinned = (peaks / formula.output.high).log(), outputs, torch.tensor([PINNED])
    step = formula.output.true_scale * unit
    if step > 2.5 * float(steps.max().exp()):  # the device has no finer step than this one
        steps, channels = (
            torch.cat([steps, steps.new_tensor([step]).log()]),
            torch.cat([outputs, pinned]),
        )
    return _Term(outputs, weights, steps, channels, pinned)


def _weight_term(
    op: ops.Op, weight: Tensor, formula: Formula, inputs: Tensor, outputs: Tensor, weights: Tensor, energies: Tensor
) -> _Term:
    groups = op.groups if isinstance(op, ops.Filter) else len(weight) if isinstance(op, ops.Scale) else 1
    inputs, energies = inputs.view(groups, -1), energies.view(groups, -1)
    taps = weight[0].numel() // inputs.shape[1]
    levels = max(1.0, float(abs(formula.weight).max()))
    peaks = (weight.reshape(len(weight), -1, taps).abs().amax(2) / levels + 1e-20).log()
    peak_inputs = inputs.repeat_interleave(len(weight) // groups, 0)
    peak_outputs = outputs[:, None].expand_as(peaks)
    # Only the largest few of each row and column can come to set the step.
    if isinstance(formula.accumulator_scale, np.ndarray):  # a step per output channel
        chosen = peaks.topk(min(8, peaks.shape[1])).indices
        parts = [part.gather(1, chosen) for part in (peaks, peak_outputs, peak_inputs)]
    else:
        rows, columns = (peaks.topk(min(3, peaks.shape[axis]), axis).indices for axis in (1, 0))
        chosen = torch.zeros_like(peaks, dtype=torch.bool).scatter_(1, rows, True).scatter_(0, columns, True)
        parts = [part[chosen] for part in (peaks, peak_outputs, peak_inputs)]
    return _Term(outputs, weights + np.log(taps), parts[0], parts[1], parts[2], inputs, energies)


def _descend(terms: list[_Term], low: Tensor, high: Tensor) -> Tensor:
    """Adam, written out: importing `torch.optim`'s machinery takes longer than this whole search."""
    gains, mean, power = (torch.zeros_like(low) for _ in range(3))
    for step in range(1, _STEPS + 1):
        with torch.enable_grad():
            trial = gains.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(
                (torch.stack([term.noise(trial) for term in terms]).sum() + 1e-30).log(), trial
            )
        mean.lerp_(gradient.nan_to_num_(0, 0, 0), 0.3)
        power.lerp_(gradient.square(), max(0.05, 1 / step))
        gains = (gains - _RATE * (1 - step / (_STEPS + 1)) * mean / (power.sqrt() + 1e-9)).clamp(low, high)
    return gains
