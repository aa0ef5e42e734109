"""How far the device's outputs are from the float model's, and which layer is to blame if that is far."""

from collections.abc import Sequence
from math import prod

from torch import Tensor, nn

from qemu_tidl.analysis.analyze import REMEDIES, analyze
from qemu_tidl.errors import TidlError
from qemu_tidl.graph.graph import Graph
from qemu_tidl.targets.base import Finding
from qemu_tidl.tuning.sensitivity import decibels_by_output

_FAR_DB = 18.0
_MOST_FRAMES, _MOST_VALUES = 16, 1 << 23


def fidelity(model: nn.Module, samples: Sequence[Tensor], graph: Graph) -> tuple[float, int, list[Finding]]:
    """The worst output's signal to noise in dB, and on how many frames."""
    per_frame = sum(map(prod, graph.shapes.values()))
    frames = [argument[: min(_MOST_FRAMES, max(1, _MOST_VALUES // per_frame))] for argument in samples]
    name, decibels = min(decibels_by_output(model, frames).items(), key=lambda item: item[1])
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
