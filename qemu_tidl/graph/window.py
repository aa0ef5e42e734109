"""The sliding window of a convolution or a pool."""

from dataclasses import dataclass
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

    def __post_init__(self) -> None:
        if min(*self.kernel, *self.stride, *self.dilation) < 1 or min(self.padding) < 0:
            raise TidlError(
                f"kernel {self.kernel}, stride {self.stride} and dilation {self.dilation} must be positive, "
                f"and padding {self.padding} not negative"
            )

    @property
    def extent(self) -> Pair:
        return self.dilation[0] * (self.kernel[0] - 1) + 1, self.dilation[1] * (self.kernel[1] - 1) + 1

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
            lengths.append(np.clip(size[axis] + 2 * self.padding[axis] - starts, 1, self.kernel[axis]))
        return np.outer(*lengths)

    def _count(self, size: Pair, axis: int) -> int:
        stride, padding = self.stride[axis], self.padding[axis]
        travel = size[axis] + 2 * padding - self.extent[axis]
        count = (travel if self.rounding == "floor" else travel + stride - 1) // stride + 1
        if self.rounding == "ceil" and (count - 1) * stride >= size[axis] + padding:
            count -= 1
        if count < 1:
            least = [extent - 2 * pad for extent, pad in zip(self.extent, self.padding, strict=True)]
            raise TidlError(f"got a {size[0]}x{size[1]} map, needs at least {least[0]}x{least[1]}")
        return count

    def _margins(self, size: Pair, axis: int) -> Pair:
        needed = (self._count(size, axis) - 1) * self.stride[axis] + self.extent[axis] - size[axis]
        before = self.padding[axis]
        if self.centred and before:
            before = max(needed, 0) // 2
        return before, max(needed - before, min(before, self.padding[axis]))

    def __str__(self) -> str:
        extras = {"stride": self.stride, "pad": self.padding, "dilation": self.dilation}
        shown = [
            f"{name} {h}" if h == w else f"{name} {h}x{w}"
            for name, (h, w) in extras.items()
            if (h, w) != ((0, 0) if name == "pad" else (1, 1))
        ]
        return " ".join([f"{self.kernel[0]}x{self.kernel[1]}", *shown])
