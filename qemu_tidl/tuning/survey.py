"""One pass of the float model over the sample data."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from qemu_tidl.engine.input_range import refuse_misfit_range, share_outside
from qemu_tidl.errors import TidlError, warn
from qemu_tidl.nn.recording import Recording, record
from qemu_tidl.runtime.operations import run_in_float
from qemu_tidl.tuning.selection import Selection

# Strays are at most this share of the frames, and peak this many times higher than the others. If the rest of such a
# frame is brighter too, as by day among frames of the night, it is a stray only from the larger factor on.
_STRAY_SHARE, _SPIKE_FACTOR, _STRAY_FACTOR = 0.15, 4.0, 16.0
_FEWEST_TO_TELL = 4


def by_channel(values: Tensor, rank: int) -> Tensor:
    """A view with the channels, or a flat tensor's features, on axis 1."""
    return values.transpose(1, 3) if rank == 2 else values


class Survey:
    def __init__(self, model: nn.Module, chunks: Iterable[tuple[Tensor, ...]]) -> None:
        self.selection = Selection()
        self._seen: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        """By layer name: some frames' numbers, and for each of them every channel's lowest and highest value."""
        self._are_whole: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._outside: dict[str, list[float]] = defaultdict(list)
        self._means: dict[str, list[Tensor]] = defaultdict(list)
        count = 0
        for chunk in chunks:
            recording, numbers = record(model, chunk), torch.arange(count, count + len(chunk[0]))
            self._measure(recording, numbers)
            self.selection.offer(chunk, numbers, recording)
            count += len(numbers)
        self.strays = self._strays(recording, count)
        """The numbers of the frames that are left out."""
        self._by_frame = {name: self._without_strays(seen) for name, seen in self._seen.items()}
        self.extremes = {name: torch.stack([x[:, 0].amin(0), x[:, 1].amax(0)]) for name, x in self._by_frame.items()}
        """By layer name, 2 x C: each channel's lowest and highest value, before any merged pool."""
        for node, state in recording.states():
            if state.fixed_range:
                extremes, shares = self.extremes[node.layer.name], self._outside[node.layer.name]
                seen = float(extremes.min()), float(extremes.max())
                refuse_misfit_range(node.layer.name, state.fixed_range, seen, sum(shares) / len(shares))

    def is_whole(self, name: str) -> bool:
        """Whether it is an input whose values were all whole numbers."""
        return name in self._are_whole and bool(self._without_strays(self._are_whole[name]).all())

    def spread(self, name: str) -> float:
        """How far a channel's peak on other data may be from its peak here, as a standard deviation of the logarithm.

        The two halves of the samples tell. It is small in early layers, and large where channels stand for classes.
        """
        if len(peaks := self._by_frame[name].abs().amax(1)) < 2:
            return 0.0
        first, second = (half.amax(0) for half in peaks.tensor_split(2))
        floor = 0.05 * (first + second).mean() + 1e-30
        return float(((first + floor) / (second + floor)).log().square().mean().sqrt())

    @torch.no_grad()
    def _measure(self, recording: Recording, numbers: Tensor) -> None:
        for node, state in recording.states():
            layer, tensor = node.layer, recording.tensors[node.layer.outputs[0]]
            values = tensor.values
            if layer.pool:
                (parameters,) = recording.model.float_parameters(values.device, [node])
                (values,) = run_in_float(
                    replace(layer, pool=None), parameters, [recording.tensors[layer.inputs[0]].values]
                )
            values = by_channel(values, tensor.rank)
            ends = torch.stack([values.amin((2, 3)), values.amax((2, 3))], 1)
            if not ends.isfinite().all():
                raise TidlError(
                    f"'{layer.name}' has NaN or infinite values on the sample data. Check the data and the weights."
                )
            # The host may have made another number of frames of the model's arguments.
            own = numbers[torch.arange(len(ends)) * len(numbers) // len(ends)]
            self._seen[layer.name].append((own, ends))
            if not layer.inputs:
                self._are_whole[layer.name].append((own, ~values.frac().flatten(1).any(1)))
                self._means[layer.name].append(values.abs().mean((1, 2, 3)))
            if state.fixed_range:
                self._outside[layer.name] += [share_outside(values, state.fixed_range)] * len(ends)

    def _strays(self, recording: Recording, count: int) -> Tensor:
        """One frame that was not normalized, or has one bad value, would take the levels of all the others."""
        strays = [torch.zeros(0, dtype=torch.long)]
        for node, state in recording.states():
            if not node.layer.inputs and count >= _FEWEST_TO_TELL:
                numbers, ends = map(torch.cat, zip(*self._seen[node.layer.name], strict=True))
                peaks, means = ends.abs().amax((1, 2)).cpu(), torch.cat(self._means[node.layer.name]).cpu()
                top = peaks.sort(descending=True).values[: 1 + max(1, int(_STRAY_SHARE * len(peaks)))]
                usual = float(min(top[1:][top[:-1] > _SPIKE_FACTOR * top[1:]], default=0))
                is_spike = (peaks > usual) & (means < 2 * means[peaks <= usual].max()) if usual else peaks < 0
                is_beyond = peaks > max(map(abs, state.fixed_range or (0,)))
                if usual and len(found := numbers[(is_spike | (peaks > _STRAY_FACTOR * usual)) & is_beyond]):
                    strays.append(found)
                    warn(
                        f"Calibration left out {len(found)} of {count} frames, such as number {int(found[0])}: input "
                        f"'{node.layer.name}' reaches {float(peaks.max()):.3g} there, and {usual:.3g} in the others. "
                        "If such values are meant, state input_range."
                    )
        return torch.cat(strays)

    def _without_strays(self, seen: list[tuple[Tensor, Tensor]]) -> Tensor:
        numbers, values = map(torch.cat, zip(*seen, strict=True))
        is_kept = ~torch.isin(numbers, self.strays)
        return values[is_kept] if is_kept.any() else values
