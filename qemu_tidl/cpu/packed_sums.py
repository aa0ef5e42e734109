"""Exact convolution on oneDNN's float32 routines, with the weights packed once, for where int8 will not do.

Where a partial sum could reach 2^24, each group's input channels are summed in several parts. That takes no more
products than one whole sum. The routines are private to torch, so they run only after a self-test.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from qemu_tidl.cpu.geometry import Geometry
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.sums import FLOAT32_EXACT, centred, float32_is_trusted, partial_sum_bound

_FEWEST_PRODUCTS = 128  # per part; with fewer, adding the parts up costs more than a second convolution
_BIAS_ROOM = FLOAT32_EXACT / 16


class PackedSum:
    def __init__(self, weight: Tensor, geometry: Geometry, format: Format, parts: int) -> None:
        by_part = weight.unflatten(1, (parts, -1)).unflatten(0, (geometry.groups, -1)).transpose(1, 2).flatten(0, 2)
        self._weight, self._format = by_part.contiguous(memory_format=torch.channels_last), format
        self._geometry = geometry.padding, geometry.stride, geometry.dilation, geometry.groups * parts
        self._groups, self._parts = geometry.groups, parts
        self._shape: torch.Size | None = None
        self.bound = partial_sum_bound(by_part, format)

    def __call__(self, values: Tensor, bias: Tensor | None, bias_peak: float, wide: bool) -> Tensor | None:
        """Accumulators that are exact below 2^24 and, if `wide`, beyond. None if they may not be."""
        if self.bound + bias_peak >= FLOAT32_EXACT or not float32_is_trusted(values.device):
            return None
        x = centred(values, self._format).contiguous(memory_format=torch.channels_last)
        if x.shape != self._shape:
            self._packed = torch.ops.mkldnn._reorder_convolution_weight(self._weight, *self._geometry, x.shape)
            self._shape = x.shape
        if bias is not None and self._parts > 1:  # it joins the first part
            bias = F.pad(bias.view(self._groups, 1, -1), (0, 0, 0, self._parts - 1)).flatten()
        sums = torch.ops.mkldnn._convolution_pointwise.default(x, self._packed, bias, *self._geometry, "none", [], "")
        if self._parts == 1:
            return sums
        parts = sums.permute(0, 2, 3, 1).unflatten(3, (self._groups, self._parts, -1))
        if self._parts == 2 and not wide:  # one addition rounds only a result beyond 2^24
            total = torch.add(*parts.unbind(4))
        else:
            total = parts.int().sum(4, dtype=torch.int32).to(torch.float64 if wide else torch.float32)
        return total.flatten(3).permute(0, 3, 1, 2)


def packed_sum(weight: Tensor, geometry: Geometry, format: Format) -> PackedSum | None:
    """In as few parts as are exact. None if that takes too many."""
    if not weight.is_cpu or not packed_is_exact():
        return None
    room, channels = FLOAT32_EXACT - _BIAS_ROOM, weight.shape[1]
    fewest = int(partial_sum_bound(weight, format) // room) + 1
    most = min(max(1, weight[0].numel() // _FEWEST_PRODUCTS), 2**31 // FLOAT32_EXACT)
    candidates = (PackedSum(weight, geometry, format, n) for n in range(fewest, most + 1) if channels % n == 0)
    return next((candidate for candidate in candidates if candidate.bound < room), None)


@cache
def packed_is_exact() -> bool:
    generator, geometry = torch.Generator().manual_seed(0), Geometry((1, 1), (1, 1), (1, 1), 2)
    x = torch.randint(0, 256, (16, 64, 12, 12), generator=generator, device="cpu").float()
    weight = torch.randint(-399, 400, (32, 32, 3, 3), generator=generator, device="cpu").float()
    try:
        sums = PackedSum(weight, geometry, Format(1, signed=False), parts=2)(x, None, 0, wide=True)
    except (AttributeError, RuntimeError, NotImplementedError):  # this torch has no such ops, or others
        return False
    return sums is not None and torch.equal(sums, F.conv2d(x.double(), weight.double(), None, 1, 1, 1, 2))
