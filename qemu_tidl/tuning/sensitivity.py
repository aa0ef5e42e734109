"""How much noise in each channel of each layer matters to the model's outputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.nn.recording import Recording
from qemu_tidl.runtime.operations import activate, float_sums, merged_pool_in_float, run_in_float
from qemu_tidl.targets.base import Parameters
from qemu_tidl.tuning.survey import by_channel


@dataclass(frozen=True)
class Sensitivity:
    gain: Tensor
    """Per output channel: the outputs' noise power that unit noise on its accumulators causes."""
    energy: Tensor
    """Per input channel: the mean square of the layer's first input."""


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
        gradients = torch.autograd.grad(scores, list(sums.values()), probes, materialize_grads=True)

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
