"""Fit a model to the device from sample data alone."""

from collections.abc import Collection, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qemu_tidl.engine.state import LayerState
from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.sums import without_autocast
from qemu_tidl.nn.recording import Recording, evaluating, record
from qemu_tidl.progress import progress_bar
from qemu_tidl.tuning.equalization import equalize
from qemu_tidl.tuning.refinement import reaching_outputs, refine
from qemu_tidl.tuning.samples import chunks
from qemu_tidl.tuning.sensitivity import score_tensors, sensitivities
from qemu_tidl.tuning.survey import Survey

METHODS = ("equalization", "clipping", "rounding", "bias")
Model = TypeVar("Model", bound=nn.Module)

_SENSITIVITY_VALUES = 1 << 21
_BYTES = ((0.0, 255.0), (-128.0, 127.0))
_HEADROOM = 1.15  # on the scores, where saturating would hide the very class that stands out
_TOLERATED_LOSS = 1.1  # on the samples themselves, since the gains also allow for other data
_FEWEST_FRAMES = 4  # below this, the methods would fit the samples and not the data


def calibrate(
    model: Model,
    batches: Iterable[Any],
    *,
    methods: Collection[str] = METHODS,
    max_frames: int = 1024,
    progress: bool = True,
) -> Model:
    """Set every range from sample data, and recover accuracy without training. Returns `model`.

    The model's parameters and BatchNorm statistics stay as they are, and calibrating again starts afresh.

    Args:
        batches: tensors, or tuples of the inputs followed by labels. A hundred varied frames are enough.
        methods: any of "equalization", "clipping", "rounding" and "bias". With none, or with fewer than four
            frames, each range is the lowest and highest value seen.
        max_frames: how many frames to read at most.
    """
    methods = [methods] if isinstance(methods, str) else methods
    if unknown := set(methods) - set(METHODS):
        raise TidlError(f"There is no calibration method {min(unknown)!r}. Choose from {', '.join(METHODS)}.")
    # Leaving inference mode keeps the new buffers fit for training.
    with torch.inference_mode(False), evaluating(model):
        survey = Survey(model, progress_bar(chunks(model, batches, max_frames), "Measuring ranges", progress))
        frames, entering = survey.frames()
        step = -(-frames[0].numel() // _SENSITIVITY_VALUES)
        few = [argument[::step] for argument in frames]
        in_float = record(model, few)
        in_float.place()
        _start_afresh(model, in_float, survey)
        if not methods or len(frames[0]) < _FEWEST_FRAMES:
            return model
        with without_autocast(in_float.device):
            exact = in_float.exact()
            if "equalization" in methods and any(node.source.weight for node in in_float.nodes):
                plain_error = _score_error(exact, in_float)
                formulas = {x.layer.name: x.formula for x in in_float.model.exact(in_float.device).layers}
                _set_ranges(in_float, survey, equalize(in_float, formulas, survey, sensitivities(in_float)))
                # Its estimate knows nothing of a device's other limits, such as a small bias.
                if _score_error(exact := in_float.exact(), in_float) > _TOLERATED_LOSS * plain_error:
                    _undo_gains(in_float, survey)
                    exact = in_float.exact()
            if set(methods) - {"equalization"}:
                inputs = dict(zip(exact.graph.inputs, entering, strict=True))
                refine(exact, progress_bar(exact.nodes, "Correcting layers", progress), inputs, survey, methods)
    return model


def _start_afresh(model: nn.Module, in_float: Recording, survey: Survey) -> None:
    for state in model.modules():
        if isinstance(state, LayerState):
            state.forget_calibration()
            state.input_gain = state.output_gain = None
    _set_ranges(in_float, survey, {})


def _undo_gains(in_float: Recording, survey: Survey) -> None:
    """With ones, since the processes of a distributed run must end with the same buffers whatever their data."""
    for _, state in in_float.states():
        for gain in (state.input_gain, state.output_gain):
            if gain is not None:
                gain.fill_(1)
    _set_ranges(in_float, survey, {})


def _score_error(exact: Recording, in_float: Recording) -> float:
    pairs = zip(score_tensors(exact), score_tensors(in_float), strict=True)
    scores = [(exact.tensors[ours].real(), in_float.tensors[theirs].real()) for ours, theirs in pairs]
    return sum(float((got - wanted).norm() / (wanted.norm() + 1e-30)) for got, wanted in scores)


def _set_ranges(recording: Recording, survey: Survey, gains: dict[str, Tensor]) -> None:
    spans: dict[LayerState, tuple[float, float]] = {}
    scores = reaching_outputs(recording)
    for node, state in recording.states():
        if state.fixed_range:
            continue
        extremes = survey.extremes[node.layer.name] * gains.get(node.layer.name, 1.0)
        low, high = float(extremes.min()), float(extremes.max())
        if survey.whole_inputs.get(node.layer.name) and high > 1:  # raw pixels enter as they are
            low, high = next((span for span in _BYTES if span[0] <= low and high <= span[1]), (low, high))
        if node.layer.inputs and node.layer.outputs[0] in scores:
            lowest, highest = node.layer.activation.bounds
            low, high = max(lowest, low * _HEADROOM), min(highest, high * _HEADROOM)
        earlier = spans.get(state, (low, high))
        spans[state] = min(low, earlier[0]), max(high, earlier[1])
    for state, span in spans.items():
        assert state.range is not None
        state.range.copy_(state.range.new_tensor(span))
