"""Fit a model to the device from sample data alone."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qemu_tidl.engine.state import LayerState
from qemu_tidl.errors import TidlError, warn
from qemu_tidl.fixed.sums import without_autocast
from qemu_tidl.graph import ops
from qemu_tidl.nn.recording import Recording, evaluating, record, unwrapped
from qemu_tidl.progress import progress_bar
from qemu_tidl.tuning.equalization import equalize
from qemu_tidl.tuning.refinement import Refinement, reaching_outputs
from qemu_tidl.tuning.samples import chunks, entering
from qemu_tidl.tuning.selection import FEWEST_FRAMES
from qemu_tidl.tuning.sensitivity import Sensitivity, few, score_tensors, sensitivities
from qemu_tidl.tuning.survey import Survey
from qemu_tidl.tuning.units import choose_units

METHODS = ("equalization", "clipping", "rounding", "bias")
Model = TypeVar("Model", bound=nn.Module)

_BYTES = ((0.0, 255.0), (-128.0, 127.0))
_HEADROOM = 1.15  # on the scores, where saturating would hide the very class that stands out
_TOLERATED_LOSS = 1.1  # on the samples themselves, since the gains also allow for other data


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
    with torch.inference_mode(False), evaluating(unwrapped(model)):
        survey = Survey(model, progress_bar(chunks(model, batches, max_frames), "Measuring ranges", progress))
        frame, frames = survey.selection.frames(model, survey.strays)
        in_float, units = _start_afresh(model, frame, few(frames), survey)
        if methods and len(frames[0]) < FEWEST_FRAMES:
            warn(
                f"Calibration got {len(frames[0])} frames of one size, and its methods need {FEWEST_FRAMES}, so it "
                "only set ranges. Give it about a hundred varied frames."
            )
        elif methods:
            with without_autocast(in_float.device):
                found = sensitivities(in_float)
                exact = _equalized(in_float, survey, units, found) if "equalization" in methods else in_float.exact()
                if set(methods) - {"equalization"}:
                    inputs = entering(model, frames)
                    refinement = Refinement(exact, found, methods, survey)
                    refinement.run(lambda start, stop: [x[start:stop] for x in inputs], len(inputs[0]), progress)
    return model


def _start_afresh(
    model: nn.Module, frame: Sequence[Tensor], sample: Sequence[Tensor], survey: Survey
) -> tuple[Recording, dict[int, float]]:
    """With plain ranges, and each layer in a form that can hold its bias. `frame` has the deployed size."""
    states = [state for state in model.modules() if isinstance(state, LayerState)]
    for state in states:
        state.as_filter = False
    while True:
        for state in states:
            state.forget_gains()
            state.forget_calibration()
        record(model, frame).place()
        in_float = record(model, sample)
        units = _set_ranges(in_float, survey, {})
        scales = {
            x.layer.name: x.state
            for x in in_float.nodes
            if isinstance(x.layer.op, ops.Scale) and x.source.affines and not x.state.as_filter
        }
        hazards = (
            in_float.target.hazards(in_float.model.exact(in_float.device).network)
            if scales and not in_float.refusals()
            else []
        )
        if not (cut_off := [scales[x.layer] for x in hazards if x.code == "bias-saturates" and x.layer in scales]):
            return in_float, units
        for state in cut_off:
            state.as_filter = True


def _equalized(
    in_float: Recording, survey: Survey, units: dict[int, float], found: dict[str, Sensitivity]
) -> Recording:
    exact = in_float.exact()
    if not any(node.source.weight for node in in_float.nodes):
        return exact
    plain_error = _score_error(exact, in_float)
    formulas = {x.layer.name: x.formula for x in in_float.model.exact(in_float.device).layers}
    for _, state in in_float.states():
        state.forget_gains()
    _set_ranges(in_float, survey, equalize(in_float, formulas, units, survey, found))
    # Its estimate knows nothing of a device's other limits, such as a small bias.
    if _score_error(exact := in_float.exact(), in_float) <= _TOLERATED_LOSS * plain_error:
        return exact
    # With ones, since the processes of a distributed run must end with the same buffers whatever their data.
    for _, state in in_float.states():
        for gain in (state.input_gain, state.output_gain):
            if gain is not None:
                gain.fill_(1)
    _set_ranges(in_float, survey, {})
    return in_float.exact()


def _score_error(exact: Recording, in_float: Recording) -> float:
    pairs = zip(score_tensors(exact), score_tensors(in_float), strict=True)
    scores = [(exact.tensors[ours].real(), in_float.tensors[theirs].real()) for ours, theirs in pairs]
    return sum(float((got - wanted).norm() / (wanted.norm() + 1e-30)) for got, wanted in scores)


def _set_ranges(recording: Recording, survey: Survey, gains: dict[str, Tensor]) -> dict[int, float]:
    """Returns each tensor's unit."""
    spans: dict[LayerState, tuple[float, float]] = {}
    scores = reaching_outputs(recording)
    for node, state in recording.states():
        extremes = survey.extremes[node.layer.name] * gains.get(node.layer.name, 1.0)
        low, high = state.fixed_range or (float(extremes.min()), float(extremes.max()))
        if survey.is_whole(node.layer.name) and high > 1 and not state.fixed_range:  # raw pixels enter as they are
            low, high = next((span for span in _BYTES if span[0] <= low and high <= span[1]), (low, high))
        if node.layer.inputs and node.layer.outputs[0] in scores:
            low, high = low * _HEADROOM, high * _HEADROOM
        lowest, highest = recording.graph.telling_span(node.layer)
        low, high = (min(max(end, lowest), highest) for end in (low, high))
        earlier = spans.get(state, (low, high))
        spans[state] = min(low, earlier[0]), max(high, earlier[1])
    ids = {state: node.layer.outputs[0] for node, state in recording.states()}
    units = choose_units(recording, {ids[state]: max(map(abs, span)) for state, span in spans.items()})
    for state, (low, high) in spans.items():
        assert state.range is not None
        state.range.copy_(state.range.new_tensor([low / units[ids[state]], high / units[ids[state]]]))
    return units
