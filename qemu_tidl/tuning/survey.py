"""One pass of the float model over the sample data."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from qemu_tidl.errors import TidlError
from qemu_tidl.nn.recording import Recording, record
from qemu_tidl.runtime.operations import run_in_float

# The frames kept for the layer-by-layer methods: as many as fit this many values in the largest tensor.
_KEPT_VALUES = 3 << 25


def by_channel(values: Tensor, rank: int) -> Tensor:
    """A view with the channels, or a flat tensor's features, on axis 1."""
    return values.transpose(1, 3) if rank == 2 else values


class Survey:
    def __init__(self, model: nn.Module, chunks: Iterable[tuple[Tensor, ...]]) -> None:
        self.extremes: dict[str, Tensor] = {}
        """By layer name, 2 x C: each channel's lowest and highest value, before any merged pool."""
        self.whole_inputs: dict[str, bool] = {}
        """By input name, whether all its values were whole numbers."""
        self._peaks: dict[str, list[Tensor]] = {}
        self._kept: list[tuple[Tensor, ...]] = []
        self._stride = 1
        for index, chunk in enumerate(chunks):
            recording = record(model, chunk)
            self._measure(recording)
            self._keep(index, chunk, recording)

    def frames(self) -> tuple[list[Tensor], list[Tensor]]:
        """An even selection of the frames of the first one's size: as the model gets them, and as the device does."""
        tensors = [torch.cat(parts) for parts in zip(*self._kept, strict=True)]
        return tensors[: self._arguments], tensors[self._arguments :]

    def spread(self, name: str) -> float:
        """How far a channel's peak on other data may be from its peak here, as a standard deviation of the logarithm.

        The two halves of the samples tell. It is small in early layers, and large where channels stand for classes.
        """
        first, second = (half.amax(0) for half in torch.cat(self._peaks[name]).tensor_split(2))
        floor = 0.05 * (first + second).mean() + 1e-30
        return float(((first + floor) / (second + floor)).log().square().mean().sqrt())

    @torch.no_grad()
    def _measure(self, recording: Recording) -> None:
        for node, _ in recording.states():
            layer, tensor = node.layer, recording.tensors[node.layer.outputs[0]]
            values = tensor.values
            if layer.pool:
                (parameters,) = recording.model.float_parameters(values.device, [node])
                (values,) = run_in_float(
                    replace(layer, pool=None), parameters, [recording.tensors[layer.inputs[0]].values]
                )
            values = by_channel(values, tensor.rank)
            lows, highs = values.amin((2, 3)), values.amax((2, 3))
            self._peaks.setdefault(layer.name, []).append(torch.maximum(-lows, highs))
            seen = torch.stack([lows.amin(0), highs.amax(0)])
            if not seen.isfinite().all():
                raise TidlError(
                    f"'{layer.name}' has NaN or infinite values on the sample data. Check the data and the weights."
                )
            earlier = self.extremes.get(layer.name, seen)
            self.extremes[layer.name] = torch.stack([earlier[0].minimum(seen[0]), earlier[1].maximum(seen[1])])
            if not layer.inputs:
                self.whole_inputs[layer.name] = self.whole_inputs.get(layer.name, True) and not values.frac().any()

    def _keep(self, index: int, chunk: tuple[Tensor, ...], recording: Recording) -> None:
        if index % self._stride or (self._kept and _sizes(chunk) != _sizes(self._kept[0][: len(chunk)])):
            return
        entering = [recording.tensors[data_id].real() for data_id in recording.graph.inputs]
        self._kept.append((*(argument.clone() for argument in chunk), *entering))
        self._arguments = len(chunk)
        largest = max(tensor.values[0].numel() for tensor in recording.tensors.values())
        if len(self._kept) > 1 and largest * sum(len(kept[0]) for kept in self._kept) > _KEPT_VALUES:
            self._kept, self._stride = self._kept[::2], 2 * self._stride


def _sizes(chunk: tuple[Tensor, ...]) -> list[torch.Size]:
    return [argument.shape[1:] for argument in chunk]
