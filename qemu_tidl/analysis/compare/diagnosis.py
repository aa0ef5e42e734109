"""Name the cause of an error, by trying the strictest explanations first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from qemu_tidl.analysis.compare import changed, moved, regions, weights
from qemu_tidl.analysis.compare.case import Case
from qemu_tidl.analysis.compare.results import Cause, Diagnosis
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer

Test = Callable[[Case], Diagnosis | None]

DUMP_TESTS: tuple[Test, ...] = (
    changed.zeros,
    changed.offset,
    changed.sign,
    moved.channel_order,
    moved.layout,
    moved.shift,
    moved.padding,
)
"""Exact tests, for faults that may lie in the dump rather than in the layer."""

PARAMETERS_ADVICE = (
    "Check that the device loads the net file and the parameters of one and the same import or export, "
    "and compare their checksums on the PC and on the device."
)


@dataclass(frozen=True)
class Context:
    """What is known about the layer that wrote a tensor."""

    layer: Layer | None = None
    dense_kernel: bool = False
    source: np.ndarray | None = None
    """Its first input, as the suspect side had it."""
    source_zero_point: int = 0
    frame_unseen: bool = False
    """Nothing between the network's input and this layer was compared."""
    explain: Callable[[], Diagnosis | None] = lambda: None
    """Replays the layer with known mistakes."""


def diagnose(case: Case, context: Context) -> Diagnosis:
    return next(filter(None, _attempts(case, context)))


def _attempts(case: Case, context: Context) -> Iterator[Diagnosis | None]:
    yield from (test(case) for test in DUMP_TESTS)
    yield context.explain()
    yield changed.saturation(case)
    yield changed.gain(case)
    op = context.layer.op if context.layer else None
    if context.dense_kernel and isinstance(op, ops.Conv) and op.window.dilation != (1, 1) and case.largest > case.step:
        finding = "This dilated convolution is set to the dense kernel."
        yield Diagnosis(Cause.DENSE_KERNEL, finding, case.family.dilation_advice)
    place = regions.region(case)
    # Other parameters also leave channels alone, where a ReLU keeps them at zero either way.
    if place and (place.cause is not Cause.CHANNEL or np.count_nonzero(case.wrong.any((1, 2))) == 1):
        yield place
    yield changed.rounding(case)
    yield _other_frame(case) if case.is_input else _other_parameters(case, context)
    yield place
    yield changed.mostly_zeros(case)
    if context.frame_unseen and _is_unrelated(case):
        yield Diagnosis(
            Cause.FRAME,
            "The first tensor that was compared is unlike the expected one, so the input frames probably differ.",
            "Dump the network's input on both sides and compare again.",
        )
    first = "" if context.layer else "Compare again with the network's binaries, which allow more tests. "
    yield Diagnosis(Cause.UNKNOWN, "The difference fits no known pattern.", first + case.family.unknown_advice)


def _is_unrelated(case: Case) -> bool:
    """Whether the error is about as large as the picture's own contrast."""
    contrast = np.abs(case.expected - case.expected.mean((1, 2), keepdims=True)).mean()
    return bool(np.abs(case.error).mean() > 0.7 * contrast)


def _other_frame(case: Case) -> Diagnosis | None:
    if weights.follows_per_channel(case):
        return Diagnosis(
            Cause.FRAME,
            f"{case.side} has the same picture with another mean or scale in each channel.",
            "Give the application the preprocessing that the model was trained with.",
        )
    return changed.mostly_zeros(case) or Diagnosis(
        Cause.FRAME,
        f"{case.side} was given another frame, or the same picture resized or decoded differently.",
        "Feed both sides one raw frame, such as an export's input.bin, and dump only that frame: "
        "each frame overwrites the dumps of the last.",
    )


def _other_parameters(case: Case, context: Context) -> Diagnosis | None:
    layer, source = context.layer, context.source
    if layer and not isinstance(layer.op, ops.Weighted):
        return None
    if weights.follows_per_channel(case):
        finding = f"Each channel of {case.side} has a gain or an offset of its own, as other biases or scales give."
        return Diagnosis(Cause.PARAMETERS, finding, PARAMETERS_ADVICE)
    if layer and source is not None and weights.follows_input(case, layer, source, context.source_zero_point):
        finding = f"{case.side} is what this layer gives on the same input with other weights."
        return Diagnosis(Cause.PARAMETERS, finding, PARAMETERS_ADVICE)
    return None
