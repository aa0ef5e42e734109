"""Improve a calibrated model from unlabelled frames, by fitting each layer to the float model on many views of them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.sums import without_autocast
from qemu_tidl.nn.recording import evaluating, record, unwrapped
from qemu_tidl.tuning.refinement import Refinement
from qemu_tidl.tuning.samples import chunks, entering
from qemu_tidl.tuning.sensitivity import few, output_decibels, sensitivities

VIEWS = 1024
_FEWEST_FRAMES, _HELD_OUT = 8, 8  # one frame in so many
_KEPT_VALUES = 1 << 28
_SMALLEST_VIEW = 0.85
"""As a share of the frame's sides."""


@dataclass(frozen=True)
class Distilled:
    """Signal to noise of the device's worst output against the float model's, on the frames that were held out."""

    before_db: float
    after_db: float
    """Never below `before_db`: the model is left as it was unless fitting has improved it."""
    held_out: int
    fitted_on: int


def distill(
    model: nn.Module, batches: Iterable[Any], *, views: int = VIEWS, max_frames: int = 1024, progress: bool = True
) -> Distilled:
    """Bring a calibrated model's outputs nearer to its float model's. It needs no labels.

    As with `qt.calibrate`, the model's parameters and BatchNorm statistics stay as they are, and calibrating again
    starts afresh. One frame in eight is held out, and the result is kept only if it is better on those.

    Args:
        batches: as for `qt.calibrate`. A few hundred frames of the deployed size are enough.
        views: how many frames to fit on: the given ones, and then mirrored and enlarged parts of them.
    """
    if views < _FEWEST_FRAMES:
        raise TidlError(f"views is {views}; give at least {_FEWEST_FRAMES}, such as {VIEWS}.")
    with torch.inference_mode(False), evaluating(unwrapped(model)):
        frames = _frames(model, batches, max_frames)
        is_held = torch.arange(len(frames[0])) % _HELD_OUT == _HELD_OUT - 1
        held, taught = ([x[mask] for x in frames] for mask in (is_held, ~is_held))
        del frames
        recording, before = record(model, few(taught)), output_decibels(model, held)
        earlier = [(state, state.own_shift, state.weight_shift, state.bias_shift) for _, state in recording.states()]
        after = before
        try:
            with without_autocast(recording.device):
                inputs = entering(model, taught)
                count = views if any(x.dim() == 4 for x in inputs) else min(views, len(inputs[0]))
                refinement = Refinement(recording.exact(), sensitivities(recording), ("rounding", "bias"), None)
                refinement.run(partial(_views, inputs), count, progress)
            after = output_decibels(model, held)
        finally:  # after an interruption too
            if not after > before:
                for state, *shifts in earlier:
                    state.own_shift, state.weight_shift, state.bias_shift = shifts
    return Distilled(before, after if after > before else before, len(held[0]), len(taught[0]))


def _frames(model: nn.Module, batches: Iterable[Any], max_frames: int) -> list[Tensor]:
    """Those of the commonest size, among as many as fit."""
    kept: list[tuple[Tensor, ...]] = []
    counts: Counter[Any] = Counter()
    values = 0
    for chunk in chunks(model, batches, max_frames):
        kept.append(tuple(argument.to("cpu", copy=True) for argument in chunk))
        counts[tuple(x.shape[1:] for x in chunk)] += len(chunk[0])
        if (values := values + sum(map(Tensor.numel, chunk))) > _KEPT_VALUES and max(counts.values()) >= _FEWEST_FRAMES:
            break
    ((size, count),) = counts.most_common(1)
    if count < _FEWEST_FRAMES:
        raise TidlError(f"distill got {count} frames of one size, and needs {_FEWEST_FRAMES}. Give it a few hundred.")
    alike = (chunk for chunk in kept if tuple(x.shape[1:] for x in chunk) == size)
    return [torch.cat(parts) for parts in zip(*alike, strict=True)]


def _views(frames: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
    """The float model's answer holds for any frame, so these need not keep a label's meaning."""
    numbers, count = torch.arange(start, stop), len(frames[0])
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))  # in case the frames come sorted
    batch = [x[order[numbers % count].to(x.device)] for x in frames]
    zoom, across, down = torch.rand(3, len(numbers), generator=torch.Generator().manual_seed(start))
    zoom = torch.where(numbers < 2 * count, 1.0, 1 - (1 - _SMALLEST_VIEW) * zoom)
    sign, zeros = 1 - 2 * (numbers // count % 2), torch.zeros_like(zoom)
    rows = [zoom * sign, zeros, (1 - zoom) * (2 * across - 1)], [zeros, zoom, (1 - zoom) * (2 * down - 1)]
    maps = torch.stack([torch.stack(row, 1) for row in rows], 1)
    return [
        F.grid_sample(x.float(), F.affine_grid(maps.to(x.device), [*x.shape], False), "bilinear", "border", False)
        if x.dim() == 4
        else x
        for x in batch
    ]
