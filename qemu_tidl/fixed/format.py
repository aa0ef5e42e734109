"""How a tensor's integers stand for real values."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Format:
    """`real = (integer - zero_point) / inverse_scale * unit`."""

    inverse_scale: float
    signed: bool
    bits: int = 8
    zero_point: int = 0
    # A device's rounded gains leave the data slightly off the scale it declares. The true value is
    # `real * drift`; a quantizer that knows it corrects for it in the next layer's weights.
    drift: float = field(default=1.0, compare=False)
    # A power of two that the device knows nothing of. It brings values that are too small or too large for the
    # device's scales within their reach, and only the application applies it.
    unit: float = field(default=1.0, compare=False)

    @cached_property
    def scale(self) -> float:
        """The real value of one level, as a float32 so that torch and NumPy multiply alike."""
        return float(np.float32(self.unit / self.inverse_scale))

    @property
    def multiplier(self) -> float:
        """Levels per real unit."""
        return self.inverse_scale / self.unit

    @property
    def true_scale(self) -> float:
        """In the device's own unit, as `span` and all ranges are."""
        return self.drift / self.inverse_scale

    @property
    def low(self) -> int:
        return -(1 << self.bits - 1) if self.signed else 0

    @property
    def high(self) -> int:
        return (1 << self.bits - self.signed) - 1

    @property
    def peak(self) -> int:
        """The largest distance of any integer from the zero point."""
        return max(self.high - self.zero_point, self.zero_point - self.low)

    @property
    def span(self) -> tuple[float, float]:
        """The true values of the lowest and highest integer, made symmetric where they nearly are."""
        low = -self.high if self.signed and not self.zero_point else self.low
        return (low - self.zero_point) * self.true_scale, (self.high - self.zero_point) * self.true_scale

    @cached_property
    def dtype(self) -> np.dtype:
        """32 bits are those of a float."""
        return np.dtype(f"<{'f' if self.bits == 32 else 'i' if self.signed else 'u'}{self.bits // 8}")

    def to_real(self, values: np.ndarray) -> np.ndarray:
        return (values.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)
