"""How much noise in each channel of each layer matters to the model's outputs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.nn.recording import Recording, record
from qemu_tidl.runtime.operations import activate, float_sums, merged_pool_in_float, run_in_float
from qemu_tidl.targets.base import Parameters
from qemu_tidl.tuning.samples import chunks
from qemu_tidl.tuning.survey import by_channel

_MOST_DB = 100.0
_FEW_VALUES = 1 << 21


@dataclass(frozen=True)
class Sensitivity:
    gain: Tensor
    """Per output channel: the outputs' noise power that unit noise on its accumulators causes."""
    energy: Tensor
    """Per input channel: the mean square of the layer's first input."""


def few(frames: Sequence[Tensor]) -> list[Tensor]:
    """An even selection that is enough to find the sensitivities on."""
    return [argument[:: -(-frames[0].numel() // _FEW_VALUES)] for argument in frames]


def sensitivities(recording: Recording) -> dict[str, Sensitivity]:
    """By layer name, from one backward pass of random signs through a float recording."""
    graph, device = recording.graph, recording.device
    with torch.no_grad():
        parameters = recording.model.float_parameters(device)
    sums: dict[str, Tensor] = {}

    def visit(item: tuple[Layer, Parameters], inputs: list[Tensor]) -> tuple[Tensor, ...]:
        layer, own = item[0], Parameters(*(None if part is None else part.detach() for part in item[1]))
        if not inputs:
            return (recording.tensors[layer.outputs[0]].values.clone().requires_grad_(),)
        if not layer.op.accumulates:
            return run_in_float(layer, own, inputs)
        sums[layer.name] = float_sums(layer, own, inputs)
        return (merged_pool_in_float(layer, activate(layer, own, sums[layer.name])),)

    with torch.enable_grad():
        values = graph.walk(zip(graph.layers, parameters, strict=True), visit)
        generator = torch.Generator().manual_seed(0)
        scores = [values[data_id] for data_id in score_tensors(recording)]
        signs = [torch.randint(2, x.shape, generator=generator).to(x) * 2 - 1 for x in scores]
        probes = [sign / (x.detach().norm() + 1e-12) for sign, x in zip(signs, scores, strict=True)]
        gradients = torch.autograd.grad(scores, list(sums.values()), probes, materialize_grads=True) if sums else ()

    def mean_square(x: Tensor, data_id: int) -> Tensor:
        return by_channel(x.detach(), graph.ranks[data_id]).square().mean((0, 2, 3))

    layers = [layer for layer in graph.layers if layer.name in sums]
    return {
        layer.name: Sensitivity(
            mean_square(gradient, layer.outputs[0]) * by_channel(gradient, graph.ranks[layer.outputs[0]])[:, 0].numel(),
            mean_square(values[layer.inputs[0]], layer.inputs[0]),
        )
        for layer, gradient in zip(layers, gradients, strict=True)
    }


def score_tensors(recording: Recording) -> list[int]:
    """The outputs; for a softmax or an argmax, the scores that it reads."""
    producers = recording.graph.producers
    return [
        producers[data_id].inputs[0] if isinstance(producers[data_id].op, ops.Softmax | ops.ArgMax) else data_id
        for data_id in recording.graph.outputs
    ]


@torch.no_grad()
def decibels_by_output(model: nn.Module, frames: Sequence[Tensor]) -> dict[str, float]:
    """Signal to noise of the device's scores against the float model's, by the name of their tensor."""
    sums: dict[str, np.ndarray] = defaultdict(partial(np.zeros, 2))
    for chunk in chunks(model, [frames]):
        exact = (in_float := record(model, chunk)).exact()
        for ours, theirs in zip(score_tensors(exact), score_tensors(in_float), strict=True):
            actual, expected = exact.tensors[ours].real().double(), in_float.tensors[theirs].real().double()
            sums[exact.graph.tensor_name(ours)] += (
                float(expected.square().sum()),
                float((actual - expected).square().sum()),
            )
    return {name: _decibels(*own) for name, own in sums.items()}


def output_decibels(model: nn.Module, frames: Sequence[Tensor]) -> float:
    """Of the worst output."""
    return min(decibels_by_output(model, frames).values())


def _decibels(signal: float, noise: float) -> float:
    if not (signal and noise):
        return -_MOST_DB if noise else _MOST_DB
    return float(np.clip(10 * np.log10(signal / noise), -_MOST_DB, _MOST_DB))
