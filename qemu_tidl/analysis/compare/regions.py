"""Causes that show in where the wrong values lie: the borders, a few channels, or one tile."""

from collections.abc import Iterator
from math import log

import numpy as np

from qemu_tidl.analysis.compare.case import Case
from qemu_tidl.analysis.compare.results import Cause, Diagnosis

_MAX_BORDER = 4
_LEAST_DENSITY = 0.15
# In nats: how unlikely it must be that errors spread over the whole tensor would all fall in the region.
_SURPRISE, _SURPRISE_IF_OFF_BY_ONE = 2, 14


def region(case: Case) -> Diagnosis | None:
    """The smallest region that holds every wrong value, if it is too small for that to be chance."""
    wrong, at_floor = case.wrong, case.expected == case.expected.min()
    # A ReLU hides most faults where it gives zero, and such places must not count as a sign of health.
    live = wrong | ~at_floor if 2 * at_floor[wrong].mean() < at_floor.mean() else np.ones_like(wrong)
    if wrong.shape[:2] == (1, 1):  # a flat tensor's values are its channels
        wrong, live = wrong.reshape(-1, 1, 1), live.reshape(-1, 1, 1)
    regions = [(np.count_nonzero(live & mask), mask, diagnosis) for mask, diagnosis in _regions(wrong)]
    if not regions:
        return None
    size, _, diagnosis = min(regions, key=lambda entry: entry[0])
    count = np.count_nonzero(wrong)
    surprise = count * log(np.count_nonzero(live) / size)
    if case.largest <= case.step:
        return diagnosis if surprise >= _SURPRISE_IF_OFF_BY_ONE + log(wrong.size) else None
    if wrong[0].size == 1:
        return diagnosis
    return diagnosis if surprise >= _SURPRISE and count >= _LEAST_DENSITY * size else None


def _regions(wrong: np.ndarray) -> Iterator[tuple[np.ndarray, Diagnosis]]:
    channels, plane = wrong.max((1, 2)), wrong.max(0)
    if 2 * channels.sum() <= len(channels) and (plane.size > 1 or channels.sum() == 1):
        found = np.flatnonzero(channels)
        listed = ", ".join(map(str, found[:8])) + (", ..." if len(found) > 8 else "")
        yield (
            channels[:, None, None],
            Diagnosis(
                Cause.CHANNEL,
                f"Only {len(found)} of {len(channels)} channels differ{'s' * (len(found) == 1)}: {listed}.",
                "Check those channels' weights and biases in the device's memory, and the buffer's channel pitch.",
            ),
        )
    rows, columns = (np.flatnonzero(plane.any(axis)) for axis in (1, 0))
    box = np.zeros_like(plane)
    box[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] = True
    for width in range(1, min(_MAX_BORDER, (min(plane.shape) - 1) // 2) + 1):
        ring = np.ones_like(plane)
        ring[width:-width, width:-width] = False
        if ring[plane].all():
            along_one_side = ring[box].all() and (box.all(0).any() or box.all(1).any())
            yield (
                box if along_one_side else ring,
                Diagnosis(
                    Cause.BORDER,
                    f"Only the border differs, {width} pixel{'s' * (width > 1)} deep.",
                    "The padding around the layer's input must be zero. Check that it is cleared at set-up, "
                    "and that no other buffer overlaps it.",
                ),
            )
            break
    if 2 * box.sum() <= box.size:
        yield (
            box,
            Diagnosis(
                Cause.TILE,
                f"Only one tile differs: rows {rows[0]} to {rows[-1]}, columns {columns[0]} to {columns[-1]}.",
                "Look for a buffer that overlaps this one, an unfinished DMA transfer, or a stale cache line. "
                "Run again to see whether the tile moves.",
            ),
        )
