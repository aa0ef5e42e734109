"""Causes that leave each value in its place and change it by one rule."""

import numpy as np

from qemu_tidl.analysis.compare.case import Case, inside, median
from qemu_tidl.analysis.compare.results import Cause, Diagnosis

_LEAST_VALUES = 4
_SAMPLE = 4000
"""About how many wrong values a gain is fitted to."""
# How many times the noise's variance a fitted gain must explain, to be told from rounding.
_SIGNIFICANT = 6
_EXPLAINED = 0.9
"""Not all, since a merged average pool mixes saturated values with others."""


def zeros(case: Case) -> Diagnosis | None:
    first = case.actual.flat[0]
    blank_file = case.actual.dtype == np.int8 and first == -128
    if (first not in (0, case.zero_point) and not blank_file) or (case.actual != first).any():
        return None
    return _blank(case, f"{case.side} is all zeros.")


def mostly_zeros(case: Case) -> Diagnosis | None:
    live = case.expected != case.zero_point
    lost = np.count_nonzero(live & (case.actual == case.zero_point)) / max(int(live.sum()), 1)
    if lost < 0.9 or np.mean(case.actual == case.zero_point) < 0.9:
        return None
    return _blank(case, f"{case.side} is zero at {lost:.0%} of the values that should not be.")


def _blank(case: Case, finding: str) -> Diagnosis:
    writer = "the frame reaches the input buffer" if case.is_input else "the layer runs (its group, its return code)"
    return Diagnosis(
        Cause.ZEROS, finding, f"Check that {writer}, and that the cache is written back before the buffer is read."
    )


def offset(case: Case) -> Diagnosis | None:
    half = 1 << 8 * case.expected.itemsize - 1
    if case.expected.dtype.kind == "f" or not (np.abs(case.error) == half).all():
        return None
    if case.is_input:
        advice = f"Check the input's element type, and whether the application subtracts {half} from the pixels."
    else:
        advice = "Only .y files of TIDL 1.x add 128, and only to signed tensors. Check the code that writes the dumps."
    kind = "signed" if case.expected.dtype.kind == "i" else "unsigned"
    return Diagnosis(Cause.OFFSET, f"Every value of {case.side} is off by {half}, in a tensor read as {kind}.", advice)


def sign(case: Case) -> Diagnosis | None:
    expected, actual = case.expected, case.actual
    if expected.dtype.kind == "f":
        return None
    half = 1 << 8 * expected.itemsize - 1
    if (np.abs(case.error[case.wrong]) == 2 * half).all():
        finding = f"{case.side} has the same bytes with the other sign."
    elif expected.dtype.kind == "i" and np.array_equal(actual, np.maximum(expected, 0)):
        finding = f"{case.side} has 0 for every negative value, as an unsigned tensor or a ReLU would."
    elif expected.dtype.kind == "u" and np.array_equal(actual, np.minimum(expected, half - 1)):
        finding = f"{case.side} stops at {half - 1}, as a signed tensor would."
    else:
        return None
    return Diagnosis(Cause.SIGN, finding, "Check that both sides give this tensor the same element type.")


def saturation(case: Case) -> Diagnosis | None:
    expected, actual = case.expected, case.actual
    low, high = actual.min(), actual.max()
    if low == high:
        return None
    # One value that moves by a level at the end of the range is as likely to be rounding.
    if np.array_equal(actual, np.clip(expected, low, high)) and (case.largest > case.step or case.wrong.sum() > 2):
        return Diagnosis(
            Cause.SATURATION,
            f"{case.side} is cut off at {low:g} and {high:g}; the values should span "
            f"{expected.min():g} to {expected.max():g}.",
            "Check the layer's activation (ReLU6 or Clip) and its range on both sides.",
        )
    if expected.dtype.kind == "f" or case.largest <= 64:
        return None
    ends = np.iinfo(expected.dtype)
    at_end = (expected == ends.max) | (expected == ends.min)
    if at_end[case.wrong].all() and (expected == ends.max)[case.wrong].any():
        return Diagnosis(
            Cause.SATURATION,
            f"Only saturated values differ: {case.side} seems to wrap around there.",
            "Calibrate on frames like this one, or widen the range, so that the layer does not overflow.",
        )
    return None


def _fitted_gain(case: Case) -> float | None:
    """The factor from the expected values to the actual ones, if one explains nearly all to within rounding."""
    sample = slice(None, None, np.count_nonzero(case.wrong) // _SAMPLE | 1)
    expected, actual = (x.ravel()[sample].astype(np.float64) - case.zero_point for x in (case.expected, case.actual))
    usable, wrong = inside(expected) & inside(actual), expected != actual
    if usable.sum() < _LEAST_VALUES:
        usable = np.abs(actual) < np.abs(actual).max()
    x, y = expected[usable & (expected != 0)], actual[usable & (expected != 0)]
    if len(x) < 2 or not wrong.any():
        return None
    rough = median(y / x)
    near = np.abs(y - rough * x) <= case.step * (2 + abs(rough)) + 0.02 * np.abs(y)
    x, y = x[near], y[near]
    if not near.any() or (gain := float(x @ y / (x @ x))) <= 0 or np.abs(y).max() < 3 * case.step:
        return None
    miss = np.clip(expected * gain, actual.min(), actual.max()) - actual
    # A clipped expected value says only that the true one is at least as far out.
    beyond = (miss * actual < 0) & ((expected == expected.max()) | (expected == expected.min())) & (expected != 0)
    fits = beyond | (np.abs(miss) <= case.step * 0.75 * (1 + gain))
    if min(fits.mean(), fits[wrong].mean()) < _EXPLAINED:
        return None
    noise = np.sum((y - gain * x) ** 2)
    # Rounding moves small values as far as large ones, so a constant explains it as well as a gain does.
    rival = y - x - (np.mean(y - x) if case.largest <= case.step else 0)
    return gain if rival @ rival - noise > _SIGNIFICANT * noise / len(x) else None


def gain(case: Case) -> Diagnosis | None:
    if (factor := _fitted_gain(case)) is None:
        return None
    advice = "Check the factor that the application scales the frame by." if case.is_input else case.family.gain_advice
    return Diagnosis(Cause.GAIN, f"{case.side} is the expected tensor times {factor:.4g}.", advice)


def rounding(case: Case) -> Diagnosis | None:
    if case.largest > case.step:
        return None
    lower = np.count_nonzero(case.error < 0) / np.count_nonzero(case.wrong)
    way = {1.0: "always lower", 0.0: "always higher"}.get(lower, "in both directions")
    if case.is_input:
        advice = "Image decoders and resizers round differently. Feed both sides the same raw frame."
    else:
        advice = "Check that both sides run the same release of TIDL. Errors this small seldom cost accuracy."
    return Diagnosis(Cause.ROUNDING, f"{case.side} is off by one level at most, {way}.", advice)
