"""Measure a calibrated model against its float self, in sums that do not grow with the number of frames."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.sums import centred, without_autocast
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.nn.recording import Recording, evaluating, record
from qemu_tidl.runtime.operations import merged_pool_in_float, run_in_float
from qemu_tidl.targets.base import Parameters
from qemu_tidl.tuning.sensitivity import score_tensors


@dataclass
class Tally:
    """One layer's sums. Those of errors are of squares, in real units."""

    values: int = 0
    signal: float = 0.0
    total: float = 0.0
    """The device against the float model."""
    own_signal: float = 0.0
    own: float = 0.0
    """The device against the float layer on the device's own inputs."""
    clipping: float = 0.0
    rounding: float = 0.0
    clipped: float = 0.0
    """The share of values beyond the range, summed over the frames."""
    disagreements: int = 0
    """Positions where an argmax differs from the float model's."""
    blame: float = 0.0
    """The part of the outputs' squared error that comes from `own`, to first order."""
    clipping_blame: float = 0.0
    levels: Tensor | None = field(default=None, repr=False)
    """Which integers occurred."""
    map: Tensor | float = field(default=0.0, repr=False)
    """`own` by pixel."""


class Meter:
    def __init__(self, model: nn.Module, exact: Recording) -> None:
        self.model, self.device_model = model, exact.model
        self.graph, self.scores = exact.graph, score_tensors(exact)
        self.formats = {data_id: tensor.format for data_id, tensor in exact.tensors.items()}
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self.frames = 0
        with evaluating(model):
            # With calibration's gains, so in the device's units, and without its corrections.
            self.parameters = [
                Parameters(*(x if x is None else x.clone() for x in own))
                for own in exact.model.parameters(exact.device)
            ]

    def add(self, arguments: Sequence[Tensor]) -> None:
        exact = (in_float := record(self.model, arguments)).exact()
        if exact.graph.shapes != self.graph.shapes:
            raise TidlError("The frames differ in size, and a device runs one size. Resize them all alike.")
        real = [in_float.tensors[data_id].values for data_id in in_float.graph.inputs]
        del in_float
        integers = {data_id: tensor.values for data_id, tensor in exact.tensors.items()}
        with without_autocast(exact.device):
            reference, gradients = self._reference(real, integers)
            with torch.no_grad():
                for layer, parameters in zip(self.graph.layers, self.parameters, strict=True):
                    self._add_layer(layer, parameters, integers, reference, gradients)
        self.frames += len(arguments[0])

    def _true(self, integers: dict[int, Tensor], data_id: int) -> Tensor:
        return centred(integers[data_id], self.formats[data_id]) * self.formats[data_id].true_scale

    def _reference(
        self, real: Sequence[Tensor], integers: dict[int, Tensor]
    ) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """Every float tensor, and how a change in it would move the outputs along the device's own error.

        An error's product with that gradient is its part of the outputs' squared error: one backward pass
        stands in for a run per layer.
        """
        with torch.enable_grad():
            inputs = {i: x.detach().clone().requires_grad_() for i, x in zip(self.graph.inputs, real, strict=True)}
            values = self.device_model.in_float(inputs, self.parameters)
            # Each output counts alike, whatever its size and range.
            loss = sum(
                (values[i] * (self._true(integers, i) - values[i].detach())).sum()
                / (values[i][0].numel() * (self.formats[i].peak * self.formats[i].true_scale) ** 2)
                for i in self.scores
            )
            ids = [data_id for data_id, x in values.items() if x.requires_grad]
            assert isinstance(loss, Tensor)
            gradients = torch.autograd.grad(loss, [values[data_id] for data_id in ids], materialize_grads=True)
        return {data_id: x.detach() for data_id, x in values.items()}, dict(zip(ids, gradients, strict=True))

    def _add_layer(
        self,
        layer: Layer,
        parameters: Parameters,
        integers: dict[int, Tensor],
        reference: dict[int, Tensor],
        gradients: dict[int, Tensor],
    ) -> None:
        tally, format = self.tallies[layer.name], self.formats[layer.outputs[0]]
        span = self.graph.telling_span(layer)

        def as_read(x: Tensor) -> Tensor:
            """What a table behind it cannot tell apart is no error."""
            return x if span == layer.activation.bounds else x.clamp(*span)

        for data_id in layer.outputs:
            device, wanted = as_read(self._true(integers, data_id)), as_read(reference[data_id])
            error = device - wanted.reshape(device.shape)
            tally.values += device.numel()
            tally.signal += _dot(wanted, wanted)
            tally.total += _dot(error, error)
            seen = torch.bincount(_flat(integers[data_id]).int() - format.low, minlength=1 << format.bits) > 0
            tally.levels = seen if tally.levels is None else tally.levels | seen
        if isinstance(layer.op, ops.ArgMax):
            tally.disagreements += int(error.count_nonzero())
        if not layer.op.rounds:
            return
        inputs = [self._true(integers, i) for i in layer.inputs] or [reference[data_id]]
        (ideal,) = map(as_read, run_in_float(replace(layer, pool=None), parameters, inputs))
        clipped, rounded = _on_levels(ideal, format)
        tally.clipped += int((clipped != ideal).count_nonzero()) / ideal[0].numel()
        ideal, clipped, rounded = (
            merged_pool_in_float(layer, x).reshape(device.shape) for x in (ideal, clipped, rounded)
        )
        own, clipping, rounding = device - ideal, clipped - ideal, rounded.sub_(clipped)
        tally.own_signal += _dot(ideal, ideal)
        tally.own += _dot(own, own)
        tally.clipping += _dot(clipping, clipping)
        tally.rounding += _dot(rounding, rounding)
        if data_id in gradients:
            tally.blame += _dot(gradients[data_id].reshape(own.shape), own)
            tally.clipping_blame += _dot(gradients[data_id].reshape(own.shape), clipping)
        tally.map = tally.map + own.square_().sum(0).sum(0)


def values_per_frame(graph: Graph) -> int:
    return sum(channels * height * width for channels, height, width in graph.shapes.values())


def _on_levels(values: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Cut to the values that some level is nearest to, and then rounded to that level."""
    step, low, high = format.true_scale, format.low - format.zero_point, format.high - format.zero_point
    clipped = values.clamp((low - 0.5) * step, (high + 0.5) * step)
    return clipped, (clipped / step).round_().clamp_(low, high).mul_(step)


def _flat(x: Tensor) -> Tensor:
    """In memory order, which spares a copy."""
    return (x if x.is_contiguous() else x.permute(0, 2, 3, 1)).reshape(-1)


def _dot(a: Tensor, b: Tensor) -> float:
    return float((a * b).sum())
