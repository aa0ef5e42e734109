"""Rounding rules on Python integers and on arrays that hold whole numbers."""

from typing import Any


def divide_rounded(numerator: Any, denominator: Any) -> Any:
    """The nearest integer to the quotient. Ties go up for both signs, as with add-half-and-shift."""
    return (2 * numerator + denominator) // (2 * denominator)


def round_shift(value: Any, bits: int) -> Any:
    """`(value + 2^(bits-1)) >> bits` with an arithmetic shift."""
    return (value + (1 << bits) // 2) // (1 << bits)


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
