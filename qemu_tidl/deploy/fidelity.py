"""How far the device's outputs are from the float model's, and which layer is to blame if that is far."""

from collections.abc import Sequence
from math import log10, prod

import torch
from torch import Tensor, nn

from qemu_tidl.analysis.analyze import REMEDIES, analyze
from qemu_tidl.errors import TidlError
from qemu_tidl.nn.recording import Recording, record
from qemu_tidl.targets.base import Finding
from qemu_tidl.tuning.sensitivity import score_tensors

_FAR_DB, _MAX_DB = 18.0, 100.0
_MOST_FRAMES, _MOST_VALUES = 16, 1 << 23


def fidelity(
    model: nn.Module, samples: Sequence[Tensor], in_float: Recording, exact: Recording
) -> tuple[float, int, list[Finding]]:
    """The worst output's signal to noise in dB, and on how many frames. The recordings are of the first frame."""
    per_frame = sum(map(prod, in_float.graph.shapes.values()))
    frames = [argument[: min(_MOST_FRAMES, max(1, _MOST_VALUES // per_frame))] for argument in samples]
    if len(frames[0]) > 1:
        exact = (in_float := record(model, frames)).exact()
    pairs = zip(score_tensors(exact), score_tensors(in_float), strict=True)
    decibels, name = min(
        (_decibels(exact.tensors[ours].real(), in_float.tensors[theirs].real()), exact.graph.tensor_name(ours))
        for ours, theirs in pairs
    )
    if decibels >= _FAR_DB:
        return decibels, len(frames[0]), []
    problem = f"output '{name}' is {10 ** (-decibels / 20):.0%} off the float model's ({decibels:.1f} dB)"
    layer, fix = name, "Run qt.analyze to see where the error arises"
    try:
        for worst in analyze(model, [frames], progress=False).ranking[:1]:
            layer, fix = worst.name, REMEDIES[worst.cause].rstrip(".")
            problem = f"it causes {worst.cost:.0%} of the error by which {problem}"
    except TidlError:  # the distance is worth telling without a culprit
        pass
    return decibels, len(frames[0]), [Finding("warning", layer, "far-from-float", problem, fix)]


@torch.no_grad()
def _decibels(actual: Tensor, expected: Tensor) -> float:
    signal, noise = float(expected.double().norm()), float((actual - expected).double().norm())
    return (
        min(_MAX_DB, max(-_MAX_DB, 20 * log10(signal / noise))) if signal and noise else -_MAX_DB if noise else _MAX_DB
    )
