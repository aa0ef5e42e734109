"""Choose the layers to run at 16 bits, within a budget of work."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from qemu_tidl.analysis.analyze import Analysis, analyze
from qemu_tidl.analysis.models import subject_of
from qemu_tidl.errors import TidlError
from qemu_tidl.files import PathLike
from qemu_tidl.frontends.loading import is_quantized
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph
from qemu_tidl.progress import progress_bar
from qemu_tidl.targets.base import Target, refuse_errors
from qemu_tidl.tuning.calibrate import calibrate
from qemu_tidl.tuning.sensitivity import output_decibels

_MEASURED = 4  # one frame in so many
_FEWEST_FRAMES = 8
_LEAST_GAIN = 0.002
"""A smaller share of the error is not worth a wide layer."""
_NO_CORRECTIONS = ("equalization", "clipping")


@dataclass(frozen=True)
class Mixed:
    target: Target
    """With the chosen `layers_16bit`. Prepare and calibrate the model for it."""
    macs: float
    """The share of the MACs in layers that read or write 16 bits."""
    before_db: float
    after_db: float
    """Signal to noise of the worst output against the float model's, on frames that calibration did not see."""


def choose_16bit(
    model: nn.Module | PathLike,
    batches: Iterable[Any],
    budget: float,
    *,
    target: Target,
    host: Sequence[str] = (),
    cut_after: Sequence[str] = (),
    progress: bool = True,
) -> Mixed:
    """Widen the layers that remove the most error per MAC, and keep that choice if it measures better.

    Args:
        model: the float model, or an ONNX file.
        batches: as for `qt.calibrate`. The first hundred frames or so are used.
        budget: the share of the MACs that may run at 16 bits, such as 0.15.
        target, host, cut_after: as for `qt.prepare`.
    """
    if not 0 <= budget <= 1:
        raise TidlError(f"The budget is {budget}; give the share of the MACs to run at 16 bits, such as 0.15.")
    if not (isinstance(target, Target) and target.offers_mixed_precision):
        raise TidlError(f"{target} has one width for all layers. Only C7x at 8 bits mixes precisions.")
    if isinstance(model, nn.Module) and is_quantized(model):
        raise TidlError("A model's widths are set when it is prepared. Pass the float model.")
    with torch.inference_mode(False):
        subject = subject_of(model, None, batches, target, host, cut_after)
        refuse_errors(subject.in_float.violations())
        frames = [torch.cat(parts) for parts in zip(*subject.first_samples(), strict=True)]
        if len(frames[0]) < _FEWEST_FRAMES:
            raise TidlError(f"Choosing needs {_FEWEST_FRAMES} frames, and got {len(frames[0])}. Give about a hundred.")
        is_measured = torch.arange(len(frames[0])) % _MEASURED == _MEASURED - 1
        samples, unseen = ([x[mask] for x in frames] for mask in (~is_measured, is_measured))
        graph = subject.in_float.graph
        # A correction for earlier layers' errors would count as an error of the layer that makes it.
        plain = calibrate(subject.model, [samples], methods=_NO_CORRECTIONS, progress=progress)
        steps = _widenings(target, graph, analyze(plain, [unseen], progress=progress), budget)
        before = output_decibels(calibrate(subject.model, [samples], progress=progress), unseen)
        best = Mixed(target, _wide_macs(target, graph), before, before)
        # The estimate misses what a change of width costs elsewhere, so a smaller choice may be the better one.
        for trial in progress_bar(
            list(dict.fromkeys(steps[-1:] + steps[len(steps) // 2 :][:1])), "Measuring", progress
        ):
            wide = subject_of(model, subject.frame, None, trial, host, cut_after).model
            if (after := output_decibels(calibrate(wide, [samples], progress=False), unseen)) > best.after_db:
                best = Mixed(trial, _wide_macs(trial, graph), before, after)
    return best


def _widenings(target: Target, graph: Graph, analysis: Analysis, budget: float) -> list[Target]:
    """Each widens one more layer than the one before, with its followers."""
    curable = {layer.name: layer.cost * (1 - layer.clipping) for layer in analysis.layers}
    names = [x.name for x in graph.layers if isinstance(x.op, ops.Conv | ops.Dense | ops.Scale | ops.Eltwise)]
    # What a name widens hardly depends on the other names.
    groups = {name: _with_followers(target, graph, [name]) for name in names}
    wide = {name: _wide_tensors(target.with_16_bits(group), graph) for name, group in groups.items()}
    steps, chosen = [target], _wide_tensors(target, graph)
    while wide:
        spent = _macs_on(chosen, graph)
        gains = {name: sum(curable.get(graph.producers[i].name, 0) for i in ids - chosen) for name, ids in wide.items()}
        costs = {name: _macs_on(chosen | ids, graph) for name, ids in wide.items()}
        wide = {name: ids for name, ids in wide.items() if gains[name] >= _LEAST_GAIN and costs[name] <= budget}
        if wide:
            name = max(wide, key=lambda name: gains[name] / (costs[name] - spent + 1e-3))
            ids, trial = wide.pop(name), steps[-1].with_16_bits(groups[name])
            if all(x.severity != "error" for x in trial.violations(graph)) and _wide_macs(trial, graph) <= budget:
                steps, chosen = [*steps, trial], chosen | ids
    return steps[1:]


def _with_followers(target: Target, graph: Graph, names: list[str]) -> list[str]:
    """And the tables and products behind them. A table would round again at once, and a product rounds down."""
    wide = _wide_tensors(target.with_16_bits(names), graph)
    followers = [
        x.name
        for x in graph.layers
        if (isinstance(x.op, ops.Pointwise) or ops.is_eltwise(x.op, "product"))
        and wide.intersection(x.inputs)
        and x.outputs[0] not in wide
        and x.name not in names
    ]
    return _with_followers(target, graph, names + followers) if followers else names


def _wide_tensors(target: Target, graph: Graph) -> set[int]:
    return {data_id for data_id, bits in target.widths(graph).items() if bits > 8}


def _wide_macs(target: Target, graph: Graph) -> float:
    return _macs_on(_wide_tensors(target, graph), graph)


def _macs_on(tensors: set[int], graph: Graph) -> float:
    """The share in the layers that read or write any of them."""
    layers = {layer.name: layer for i in tensors for layer in (graph.producers[i], *graph.consumers[i])}
    return sum(map(graph.macs, layers.values())) / (graph.all_macs or 1)
