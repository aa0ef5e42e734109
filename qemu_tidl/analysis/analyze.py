"""Where a model's accuracy goes on the device, layer by layer."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from itertools import islice
from math import log10
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qemu_tidl.analysis.compare.results import MAP_SIDE
from qemu_tidl.analysis.inspect import LayerRow, inspect
from qemu_tidl.analysis.meter import Meter, Tally, values_per_frame
from qemu_tidl.analysis.models import subject_of
from qemu_tidl.files import PathLike
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.graph.share import HostShare
from qemu_tidl.progress import progress_bar
from qemu_tidl.targets.base import Target, refuse_errors
from qemu_tidl.tuning.calibrate import METHODS

REMEDIES = {
    "clipping": "Its values pass its range. Calibrate on frames like these, or fine-tune.",
    "rounding": "Its output's levels are too coarse. Narrow its range, as ReLU6 does, or fine-tune.",
    "parameters": "Its rounded weights, bias or gains are off. Use more weight bits, or fine-tune.",
}
_VALUES_AT_ONCE = 1 << 23
_MAX_DB = 100.0
_MAX_SUGGESTIONS = 5
_WORTH_16_BITS = 0.05


@dataclass(frozen=True)
class LayerAnalysis:
    """Signal-to-noise ratios are in dB, and None where there is no noise or no signal. Shares are 0 to 1."""

    name: str
    op: str
    shape: ops.Shape
    own_db: float | None
    """Against the float layer on the device's own inputs: what this layer adds."""
    accumulated_db: float | None
    """Against the float model: all that has gathered up to here."""
    clipping: float
    """The share of its own error that comes from values beyond its range."""
    rounding: float
    """The share from rounding its output."""
    parameters: float
    """The rest: rounded weights, bias and gains."""
    clipped: float
    """The share of its values that are beyond its range."""
    levels_used: int
    levels: int
    cost: float
    """Its share of the error in the model's outputs."""
    agreement: float | None
    """For an argmax, the share of positions where it picks the float model's class."""
    macs: int
    sparsity: float | None
    """The share of its integer weights that are zero."""
    evidence: str
    stored: dict[str, Any]
    """Its settings under TI's own names, such as the kernel type."""
    map: np.ndarray | None = field(default=None, repr=False, compare=False)
    """Its own RMS error by pixel, in levels: H x W, pooled to at most `MAP_SIDE` a side."""

    @property
    def cause(self) -> str:
        """The largest part of its own error."""
        return max(("rounding", "clipping", "parameters"), key=lambda part: getattr(self, part))


@dataclass(frozen=True)
class Suggestion:
    """A layer that is worth 16 bits."""

    name: str
    gain: float
    """The share of the outputs' error that its rounding causes. More bits do not cure clipping."""
    macs: float
    """Its share of all MACs."""


@dataclass(frozen=True)
class Analysis:
    target: str
    frames: int
    calibration_frames: int
    """How many of the frames a copy was calibrated on first; 0 if the model came calibrated."""
    layers: tuple[LayerAnalysis, ...]
    """In running order."""
    outputs: tuple[str, ...]
    """The layers that write the outputs; for a softmax or an argmax, also the scores that it reads."""
    suggest_16bit: tuple[Suggestion, ...]
    """Empty unless the target can mix precisions."""
    graph: Graph = field(repr=False)
    host: HostShare = field(default_factory=HostShare)

    def __getitem__(self, name: str) -> LayerAnalysis:
        return {layer.name: layer for layer in self.layers}[name]

    @property
    def ranking(self) -> list[LayerAnalysis]:
        """The layers that cost anything, the costliest first."""
        return sorted((layer for layer in self.layers if layer.cost), key=lambda layer: -layer.cost)

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)

    def to_dict(self) -> dict[str, Any]:
        names = [each.name for each in fields(LayerAnalysis) if each.name != "map"]
        return {
            "target": self.target,
            "frames": self.frames,
            "calibration_frames": self.calibration_frames,
            "macs": self.macs,
            "host": asdict(self.host),
            "outputs": list(self.outputs),
            "ranking": [layer.name for layer in self.ranking],
            "suggest_16bit": [dict(vars(suggestion)) for suggestion in self.suggest_16bit],
            "layers": [{name: getattr(layer, name) for name in names} for layer in self.layers],
        }


def analyze(
    model: nn.Module | PathLike,
    batches: Iterable[Any],
    *,
    target: Target | None = None,
    host: Sequence[str] = (),
    cut_after: Sequence[str] = (),
    methods: Collection[str] = METHODS,
    progress: bool = True,
) -> Analysis:
    """Measure each layer's error against float, and its share of the outputs' error. The model is left as it is.

    Args:
        model: a calibrated model; or a float model or ONNX file, of which a copy is calibrated on the first frames.
        batches: as for `qt.calibrate`. They are read once, and memory does not grow with their number.
        target, host, cut_after: as for `qt.prepare`.
        methods: as for `qt.calibrate`.
    """
    with torch.inference_mode(False):
        subject, calibration_frames = subject_of(model, None, batches, target, host, cut_after), 0
        refuse_errors(subject.in_float.violations())
        if not subject.is_calibrated:
            subject, calibration_frames = subject.calibrated(methods=methods, progress=progress)
        exact = subject.in_float.exact()
        meter, size = Meter(subject.model, exact), max(1, _VALUES_AT_ONCE // values_per_frame(exact.graph))
        for chunk in progress_bar(subject.samples, "Measuring errors", progress):
            for arguments in zip(*(argument.split(size) for argument in chunk), strict=True):
                meter.add(arguments)

    graph, rows = exact.graph, {row.outputs[0]: row for row in inspect(exact.network).layers}
    # Errors that happen to cancel others get a negative part; those layers cost nothing.
    blame = sum(max(tally.blame, 0.0) for tally in meter.tallies.values()) or 1.0
    layers = tuple(
        _layer(layer, meter.tallies[layer.name], rows[data_id], graph.shapes[data_id], meter, blame)
        for layer in graph.layers
        for data_id in layer.outputs[:1]
    )
    outputs = tuple(dict.fromkeys(graph.producers[data_id].name for data_id in (*meter.scores, *graph.outputs)))
    suggestions = _suggestions(meter, blame, exact.target) if exact.target.offers_mixed_precision else ()
    return Analysis(
        repr(exact.target), meter.frames, calibration_frames, layers, outputs, suggestions, graph, exact.provenance.host
    )


def _layer(layer: Layer, tally: Tally, row: LayerRow, shape: ops.Shape, meter: Meter, blame: float) -> LayerAnalysis:
    format, is_index = meter.formats[layer.outputs[0]], isinstance(layer.op, ops.ArgMax)
    parts = [tally.clipping, tally.rounding, max(tally.own - tally.clipping - tally.rounding, 0.0)]
    clipping, rounding, parameters = (part / (sum(parts) or 1.0) for part in parts)
    assert tally.levels is not None
    return LayerAnalysis(
        name=layer.name,
        op=layer.description,
        shape=shape,
        own_db=_decibels(tally.own_signal, tally.own),
        accumulated_db=None if is_index else _decibels(tally.signal, tally.total),
        clipping=clipping,
        rounding=rounding,
        parameters=parameters,
        clipped=tally.clipped / meter.frames,
        levels_used=int(tally.levels.sum()),
        levels=len(tally.levels),
        cost=max(tally.blame, 0.0) / blame,
        agreement=1 - tally.disagreements / tally.values if is_index else None,
        macs=row.macs,
        sparsity=row.sparsity,
        evidence=str(row.evidence),
        stored=row.stored,
        map=_map(tally.map / (meter.frames * shape[0]), format) if isinstance(tally.map, Tensor) else None,
    )


def _decibels(signal: float, noise: float) -> float | None:
    """Beyond `_MAX_DB`, the noise is the float model's own."""
    ratio = 10 * log10(signal / noise) if signal and noise else _MAX_DB
    return ratio if ratio < _MAX_DB else None


def _map(mean_squares: Tensor, format: Format) -> np.ndarray:
    height, width = (min(side, MAP_SIDE) for side in mean_squares.shape)
    return (F.adaptive_avg_pool2d(mean_squares[None], (height, width))[0].sqrt() / format.true_scale).numpy(force=True)


def _suggestions(meter: Meter, blame: float, target: Target) -> tuple[Suggestion, ...]:
    graph = meter.graph
    macs = graph.all_macs or 1
    candidates = [
        Suggestion(layer.name, (tally.blame - tally.clipping_blame) / blame, graph.macs(layer) / macs)
        for layer in graph.layers
        for tally in [meter.tallies[layer.name]]
        if isinstance(layer.op, ops.Weighted) and meter.formats[layer.outputs[0]].bits < 16
    ]
    worthwhile = sorted((each for each in candidates if each.gain >= _WORTH_16_BITS), key=lambda each: -each.gain)
    allowed = (
        each
        for each in worthwhile
        if all(finding.severity != "error" for finding in target.with_16_bits([each.name]).violations(graph))
    )
    return tuple(islice(allowed, _MAX_SUGGESTIONS))
