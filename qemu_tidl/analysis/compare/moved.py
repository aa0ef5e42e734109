"""Causes that keep the values and put them in the wrong place. Each test is for equality."""

from collections.abc import Iterator
from itertools import permutations, product

import numpy as np

from qemu_tidl.analysis.compare.case import Case
from qemu_tidl.analysis.compare.results import Cause, Diagnosis

_MAX_SHIFT = 8
_MAX_PADDING = 8
_LEAST_EVIDENCE = 6
"""A pattern that puts fewer wrong values right than this may be chance."""


def channel_order(case: Case) -> Diagnosis | None:
    channels = np.flatnonzero(case.wrong.any((1, 2)))
    homes = {case.expected[channel].tobytes(): channel for channel in channels}
    order = [homes.get(case.actual[channel].tobytes()) for channel in channels]
    if None in order or len(set(order)) < len(homes) or case.actual[0].size == 1:
        return None
    if len(case.actual) == 3 and order == [2, 0]:
        return Diagnosis(
            Cause.CHANNEL_ORDER,
            f"{case.side} has the first and third channels swapped: BGR for RGB, or the reverse.",
            "Feed the channels in the order that the model was trained on. OpenCV reads BGR, and Pillow RGB.",
        )
    return Diagnosis(
        Cause.CHANNEL_ORDER,
        f"{case.side} has the right channels in another order: its channel {channels[0]} is channel {order[0]}.",
        "Check the order in which the planes are written, and that of a Concat's inputs.",
    )


def layout(case: Case) -> Diagnosis | None:
    for arrangement, actual, expected in _arrangements(case.expected, case.actual):
        # A few values turn most candidates down without a copy of the tensor.
        if np.array_equal(actual.flat[::997], expected.flat[::997]) and np.array_equal(actual.flat, expected.flat):
            return Diagnosis(
                Cause.LAYOUT,
                f"{case.side} has the right values, {arrangement}.",
                f"{_culprit(case)} must be planar C x H x W: one whole channel after another, rows from the top.",
            )
    return None


def _arrangements(expected: np.ndarray, actual: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for axes in list(permutations(range(3)))[1:]:
        order = " x ".join("CHW"[axis] for axis in axes)
        yield f"stored as {order}", actual, expected.transpose(axes)
        yield f"rearranged as if the source had been {order}", actual.transpose(axes), expected
    yield "upside down", actual, expected[:, ::-1]
    yield "mirrored", actual, expected[:, :, ::-1]
    yield "with the bytes of each swapped", actual, expected.byteswap()


def shift(case: Case) -> Diagnosis | None:
    _, height, width = case.actual.shape
    busiest = int(case.wrong.sum((1, 2)).argmax())
    steps = [range(-min(_MAX_SHIFT, size // 2), min(_MAX_SHIFT, size // 2) + 1) for size in (height, width)]
    row = int(case.wrong[busiest].sum(1).argmax())
    downs, rights = (
        {step: _overlap(step, size) for step in span} for span, size in zip(steps, (height, width), strict=True)
    )
    for down, right in sorted(product(downs, rights), key=lambda step: abs(step[0]) + abs(step[1]))[1:]:
        (rows, from_rows), (columns, from_columns) = downs[down], rights[right]
        actual, expected = case.actual[:, rows, columns], case.expected[:, from_rows, from_columns]
        probe = busiest, min(max(row - rows.start, 0), actual.shape[1] - 1)
        if (actual[probe] == expected[probe]).all() and _explains(actual, expected, case.wrong[:, rows, columns]):
            return Diagnosis(
                Cause.SHIFT,
                f"{case.side} is the expected image shifted {down} down and {right} to the right.",
                f"Check where the data starts in its buffer, and {'the crop' if case.is_input else 'the padding'}.",
            )
    for count in range(-_MAX_SHIFT, _MAX_SHIFT + 1):
        here, there = _overlap(count, case.actual.size)
        if count and _explains(case.actual.ravel()[here], case.expected.ravel()[there], case.wrong.ravel()[here]):
            return Diagnosis(
                Cause.SHIFT,
                f"{case.side} is the expected data shifted by {count} values.",
                f"{_culprit(case)} must have no header, and start at the first value.",
            )
    return None


def _overlap(step: int, size: int) -> tuple[slice, slice]:
    return slice(max(step, 0), max(size + min(step, 0), 0)), slice(max(-step, 0), max(size - max(step, 0), 0))


def _explains(actual: np.ndarray, expected: np.ndarray, wrong: np.ndarray) -> bool:
    return np.array_equal(actual, expected) and wrong.sum() >= _LEAST_EVIDENCE and actual.min() < actual.max()


def padding(case: Case) -> Diagnosis | None:
    """A padded buffer taken for a plain one has zeros let in; a plain one taken for padded has rows left out."""
    actual, expected = case.actual.ravel(), case.expected.ravel()
    if (case.wrong & (case.actual != 0)).sum() < _LEAST_EVIDENCE:
        return None
    if has_zeros_let_in(actual, expected):
        finding = f"{case.side} has the right values with zeros between the rows: a padded buffer read as a plain one."
        return Diagnosis(Cause.PADDING, finding, padding_advice(case.family.border))
    channels, height, width = case.actual.shape
    for border in range(1, _MAX_PADDING + 1):
        buffer = np.zeros((channels, height + 2 * border, width + 2 * border), expected.dtype)
        buffer.ravel()[: expected.size] = expected
        if np.array_equal(buffer[:, border:-border, border:-border], case.actual):
            finding = f"{case.side} is the plain tensor read as a buffer with {border} pixels of padding."
            return Diagnosis(Cause.PADDING, finding, padding_advice(border))
    return None


def has_zeros_let_in(actual: np.ndarray, expected: np.ndarray) -> bool:
    kept = actual[actual != 0]
    return len(kept) >= _LEAST_EVIDENCE and np.array_equal(kept, expected[expected != 0][: len(kept)])


def padding_advice(border: int) -> str:
    start = f" The data starts at row {border}, column {border}." if border else ""
    return "Copy the tensor row by row, with the buffer's own line and channel pitch." + start


def _culprit(case: Case) -> str:
    return "The frame" if case.is_input else "The dump"
