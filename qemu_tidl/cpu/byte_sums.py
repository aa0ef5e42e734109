"""Exact convolution on oneDNN's int8 routines, which are two to four times faster than float32.

Without VNNI those routines saturate pairs of products at 16 bits, silently. They are also private to torch.
So they run only after a self-test, on this machine, with the values that would saturate.
"""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qemu_tidl.cpu.fused_stage import FusedStage, fused_stage
from qemu_tidl.cpu.geometry import Geometry
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.gradients import to_bytes
from qemu_tidl.fixed.sums import FLOAT32_EXACT, partial_sum_bound, split, without_autocast

_SIGN_BIT = 128
_MAX_OUTLIERS = 10


class _PackedConv:
    def __init__(self, weight: Tensor, geometry: Geometry, zero_point: int) -> None:
        self._weight, self._zero_point = weight.to(torch.int8).contiguous(), zero_point
        self._geometry = geometry.stride, geometry.padding, geometry.dilation, geometry.groups
        self._scales = torch.ones(1, dtype=torch.float32, device="cpu")
        self._zeros = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._shape: torch.Size | None = None

    def __call__(self, x: Tensor, bias: Tensor | None, stage: FusedStage | None = None) -> Tensor:
        """The sums as float32 or, through `stage`, the outputs as uint8."""
        if x.shape != self._shape:  # the best packing depends on the input's shape
            pack = torch.ops.onednn.qconv_prepack
            self._packed = pack(self._weight, self._scales, 1.0, self._zero_point, *self._geometry, x.shape)
            self._shape = x.shape
        gain, output = (stage.gain, (_SIGN_BIT * stage.signed, None)) if stage else (self._scales, (0, torch.float32))
        return torch.ops.onednn.qconv_pointwise.default(
            *(x, 1.0, self._zero_point, self._packed, gain, self._zeros, bias, *self._geometry),
            *(1.0, *output, "none", [], ""),
        )


class _Outliers:
    """The few weights that overflow int8, added one at a time. Trained layers seldom have more than a handful."""

    def __init__(self, excess: Tensor, geometry: Geometry) -> None:
        self._geometry, per_group = geometry, len(excess) // geometry.groups
        self._taps = [
            (row, row // per_group * excess.shape[1] + column, (i, j), np.float32(excess[row, column, i, j]))
            for row, column, i, j in excess.nonzero().tolist()
        ]

    def add_to(self, sums: Tensor, values: Tensor) -> None:
        total, x = sums.numpy(), values.numpy()  # NumPy's calls cost half of torch's
        for row, channel, tap, factor in self._taps:
            (rows, from_rows), (columns, from_columns) = (
                self._overlap(axis, tap[axis], x.shape[2 + axis], total.shape[2 + axis]) for axis in (0, 1)
            )
            total[:, row, rows, columns] += x[:, channel, from_rows, from_columns] * factor

    def _overlap(self, axis: int, tap: int, size: int, outputs: int) -> tuple[slice, slice]:
        """The outputs under which this tap lies inside the input, and the inputs that it lies on."""
        stride, offset = self._geometry.stride[axis], tap * self._geometry.dilation[axis] - self._geometry.padding[axis]
        first = max(0, -(offset // stride))
        count = max(0, min(outputs, (size - 1 - offset) // stride + 1) - first)
        start = first * stride + offset
        return slice(first, first + count), slice(start, start + count * stride, stride)


class ByteSum:
    """`conv(x, main) + factor * conv(x, rest)`, where `main` fits int8, and `rest` does too or is nearly all zeros.

    The routines add in int32 and return float32. So a sum is exact if it cannot reach 2^24, or is seen not to.
    """

    def __init__(self, main: Tensor, rest: Tensor | None, factor: float, geometry: Geometry, format: Format) -> None:
        zero_point = format.zero_point + _SIGN_BIT * format.signed
        self._main = _PackedConv(main, geometry, zero_point)
        self._rest: _PackedConv | _Outliers | None = None
        self._factor, self._format, self._outlying = factor, format, 0.0
        self.bound = partial_sum_bound(main, format)
        if rest is not None and factor == 1 and rest.shape == main.shape and _is_sparse(rest, format):
            self._rest, self._outlying = _Outliers(rest, geometry), float(rest.abs().sum()) * format.peak
        elif rest is not None:  # a power of two scales exactly; any other factor must keep the product small
            self._rest, exact_factor = _PackedConv(rest, geometry, zero_point), int(abs(factor)).bit_count() == 1
            self.bound = max(self.bound, partial_sum_bound(rest, format) * (1 if exact_factor else abs(factor)))

    def __call__(self, values: Tensor, bias: Tensor | None, bias_peak: float, wide: bool) -> Tensor | None:
        """Accumulators that are exact below 2^24 and, if `wide`, beyond. None if this frame's may not be."""
        room = FLOAT32_EXACT - bias_peak - self._outlying
        is_proven = self.bound < room
        # A zero point's share may be taken off in float32, where no look at the result would show its rounding.
        if not is_proven and (self._format.signed or self._format.zero_point or self.bound >= 2**31):
            return None
        x = self._as_uint8(values)
        sums = self._main(x, bias)
        if not is_proven and _peak(sums) >= room:
            return None
        if isinstance(self._rest, _Outliers):
            self._rest.add_to(sums, values)
        elif self._rest:
            sums, rest = sums.double() if wide else sums, self._rest(x, None).permute(0, 2, 3, 1)
            if not is_proven and _peak(rest) * abs(self._factor) >= FLOAT32_EXACT:
                return None
            # One value of `rest` serves either one output channel or a whole group.
            sums.permute(0, 2, 3, 1).unflatten(3, (rest.shape[3], -1)).add_(rest.unsqueeze(4), alpha=self._factor)
        return sums

    @property
    def can_fuse(self) -> bool:
        return self._rest is None and self.bound < FLOAT32_EXACT

    def fused(self, values: Tensor, stage: FusedStage) -> Tensor:
        outputs = self._main(self._as_uint8(values), stage.bias, stage)
        return outputs.bitwise_xor_(_SIGN_BIT).view(torch.int8) if stage.signed else outputs

    def _as_uint8(self, values: Tensor) -> Tensor:
        x = values.to(torch.int8).view(torch.uint8) ^ _SIGN_BIT if self._format.signed else to_bytes(values, False)
        return x.contiguous(memory_format=torch.channels_last)


def _peak(sums: Tensor) -> float:
    return max(-float(sums.amin()), float(sums.amax()))


def _is_sparse(weight: Tensor, format: Format) -> bool:
    return not format.zero_point and int(weight.count_nonzero()) <= _MAX_OUTLIERS


def byte_sum(weight: Tensor, geometry: Geometry, format: Format, for_one_call: bool = False) -> ByteSum | None:
    """The fastest exact int8 form of a convolution, or None if it has none that beats float32.

    `for_one_call` leaves out the forms that take longer to prepare than one call saves.
    """
    if format.bits != 8 or weight.device.type != "cpu" or not int8_is_exact():
        return None
    low, high = int(weight.amin()), int(weight.amax())
    if low >= -128 and high <= 127:
        return ByteSum(weight, None, 0, geometry, format)
    if high - low <= 255 and not for_one_call:
        main = weight.clamp(-128, 127)
        if _is_sparse(excess := weight - main, format):
            return ByteSum(main, excess, 1, geometry, format)
    if weight.shape[1] == 1:  # a depthwise convolution is bound by memory, and two passes lose
        return None
    if high - low <= 255:  # shift the weights into int8, and add the shift times each window's sum
        shift = high - 127 if high > 127 else low + 128
        ones = weight.new_ones(geometry.groups, *weight.shape[1:])
        if (shifted := ByteSum(weight - shift, ones, shift, geometry, format)).bound < FLOAT32_EXACT or for_one_call:
            return shifted
    if max(-low, high) >= 127 << 6 or for_one_call:
        return None
    upper, lower = split(weight, 6)
    return ByteSum(lower, upper, 64, geometry, format)


@cache
def int8_is_exact() -> bool:
    generator = torch.Generator().manual_seed(0)

    def extremes(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(0, 2, shape, generator=generator, device="cpu").float() * (high - low) + low

    def passes(channels: int, kernel: int, groups: int, signed: bool) -> bool:
        format, geometry = Format(1, signed), Geometry((1, 1), (kernel // 2,) * 2, (1, 1), groups)
        x, weight = (
            extremes(format.low, format.high, 1, channels, 6, 6),
            extremes(-128, 127, 32, channels // groups, kernel, kernel),
        )
        expected = F.conv2d(x.double(), weight.double(), None, 1, geometry.padding, 1, groups)
        routine, stage = ByteSum(weight, None, 0, geometry, format), fused_stage(np.full(32, 9216), 1, 10, format)
        sums, levels = routine(x, None, 0, False), (expected / 1024 + 9.5).floor().clamp(format.low, format.high)
        assert sums is not None and stage
        return torch.equal(sums.double(), expected) and torch.equal(routine.fused(x, stage).double(), levels)

    cases = [(32, 1, 1, False), (3, 3, 1, True), (32, 3, 4, False), (32, 3, 32, True)]
    try:
        with without_autocast(torch.device("cpu")):
            # Where VNNI is missing the routines would be slow even if a later oneDNN made them right.
            return torch.cpu._is_vnni_supported() and all(passes(*case) for case in cases)
    except (AttributeError, RuntimeError, NotImplementedError):  # this torch has no such ops, or others
        return False
