"""The sliding window of a convolution or a pool."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from qemu_tidl.errors import TidlError

Pair = tuple[int, int]
"""Height, width."""

Borders = tuple[int, int, int, int]
"""Left, right, top, bottom: the order of `torch.nn.functional.pad`."""

Rounding = Literal["floor", "ceil", "caffe"]
"""What becomes of a last, partial window.

`floor` drops it. `ceil` keeps it unless it would start in the padding, as torch and ONNX do.
`caffe` always keeps it, as TI's Caffe importer does.
"""


@dataclass(frozen=True)
class Window:
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    rounding: Rounding = "floor"
    centred: bool = False
    """Place padded windows as TensorFlow's SAME does, not from the top left."""
    extra: Pair = (0, 0)
    """How much more padding there is below and to the right than `padding`. It may be negative."""

    def __post_init__(self) -> None:
        if min(*self.kernel, *self.stride, *self.dilation) < 1 or min(*self.padding, *self.far_padding) < 0:
            raise TidlError(
                f"kernel {self.kernel}, stride {self.stride} and dilation {self.dilation} must be positive, "
                f"and padding {self.padding} not negative"
            )

    @property
    def extent(self) -> Pair:
        return self.dilation[0] * (self.kernel[0] - 1) + 1, self.dilation[1] * (self.kernel[1] - 1) + 1

    @property
    def far_padding(self) -> Pair:
        """Below and to the right."""
        return self.padding[0] + self.extra[0], self.padding[1] + self.extra[1]

    @property
    def is_even(self) -> bool:
        return self.extra == (0, 0)

    def padded(self, borders: Borders) -> "Window":
        """With this padding in place of its own."""
        left, right, top, bottom = borders
        return replace(self, padding=(top, left), extra=(bottom - top, right - left))

    def evened(self) -> tuple["Window", Borders]:
        """For kernels that pad both sides alike: their window, and what to add to the map beforehand."""
        (top, left), (bottom, right) = self.padding, self.far_padding
        rows, columns = min(top, bottom), min(left, right)
        return self.padded((columns, columns, rows, rows)), (left - columns, right - columns, top - rows, bottom - rows)

    def output_size(self, size: Pair) -> Pair:
        return self._count(size, 0), self._count(size, 1)

    def borders(self, size: Pair) -> Borders:
        """The padding under which the first window starts in the corner and the last one fits."""
        return (*self._margins(size, 1), *self._margins(size, 0))

    def areas(self, size: Pair) -> np.ndarray:
        """For each output position, the window's area within the padded map."""
        lengths = []
        for axis in (0, 1):
            starts = np.arange(self._count(size, axis)) * self.stride[axis]
            lengths.append(np.clip(size[axis] + self._all_padding(axis) - starts, 1, self.kernel[axis]))
        return np.outer(*lengths)

    def _all_padding(self, axis: int) -> int:
        return 2 * self.padding[axis] + self.extra[axis]

    def _count(self, size: Pair, axis: int) -> int:
        stride, padding = self.stride[axis], self.padding[axis]
        travel = size[axis] + self._all_padding(axis) - self.extent[axis]
        count = (travel if self.rounding == "floor" else travel + stride - 1) // stride + 1
        if self.rounding == "ceil" and (count - 1) * stride >= size[axis] + padding:
            count -= 1
        if count < 1:
            least = [self.extent[axis] - self._all_padding(axis) for axis in (0, 1)]
            raise TidlError(f"got a {size[0]}x{size[1]} map, needs at least {least[0]}x{least[1]}")
        return count

    def _margins(self, size: Pair, axis: int) -> Pair:
        needed = (self._count(size, axis) - 1) * self.stride[axis] + self.extent[axis] - size[axis]
        before = self.padding[axis]
        if self.centred and before:
            before = max(needed, 0) // 2
        return before, max(needed - before, min(before, self.padding[axis]) + self.extra[axis])

    def __str__(self) -> str:
        sides = zip(self.padding, self.far_padding, strict=True)
        pads = [near if near == far else f"{near}+{far}" for near, far in sides]
        settings = {"stride": self.stride, "pad": pads, "dilation": self.dilation}
        shown = [
            f"{name} {h}" if h == w else f"{name} {h}x{w}"
            for name, (h, w) in settings.items()
            if (h, w) != ((0, 0) if name == "pad" else (1, 1))
        ]
        return " ".join([f"{self.kernel[0]}x{self.kernel[1]}", *shown])
