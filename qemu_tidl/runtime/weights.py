"""Picks the routine that sums a layer's products."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from qemu_tidl.cpu.byte_sums import ByteSum, byte_sum
from qemu_tidl.cpu.geometry import Geometry, evened, geometry_of
from qemu_tidl.cpu.packed_sums import PackedSum, packed_sum
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.sums import FloatSum
from qemu_tidl.graph import ops
from qemu_tidl.runtime.operations import linear

_LARGE_DENSE = 1 << 18  # weights; below this, reading them as float32 costs less than the int8 routine's call


class Weights:
    """A layer's integer weights, prepared once for the fastest routine that is exact on this machine."""

    def __init__(self, op: ops.Op, weight: Any, format: Format, device: torch.device | None = None) -> None:
        (self._op, self.padded), self._format = evened(op, format.zero_point), format
        self._weight = torch.as_tensor(weight, dtype=torch.float32, device=device)

    @cached_property
    def in_bytes(self) -> ByteSum | None:
        op = self._op
        if isinstance(op, ops.Dense) and not isinstance(op, ops.MatMul) and self._weight.numel() >= _LARGE_DENSE:
            return byte_sum(self._weight[..., None, None], Geometry((1, 1), (0, 0), (1, 1), 1), self._format)
        geometry = geometry_of(op)
        return byte_sum(self._weight, geometry, self._format) if geometry else None

    @cached_property
    def _packed(self) -> PackedSum | None:
        geometry = geometry_of(self._op)
        return packed_sum(self._weight, geometry, self._format) if geometry else None

    @cached_property
    def _in_floats(self) -> FloatSum:
        weight = self._weight
        if weight.dim() == 4:
            weight = weight.contiguous(memory_format=torch.channels_last)
        return FloatSum(partial(linear, self._op), weight, self._format)

    def sums(self, x: Tensor, bias: Tensor | None, bias_peak: float, wide: bool) -> Tensor:
        x = self.padded(x)
        if not (x.requires_grad or self._weight.requires_grad or (bias is not None and bias.requires_grad)):
            is_dense = isinstance(self._op, ops.Dense)  # which runs as a 1x1 convolution on a 1x1 map
            as_map = x.reshape(len(x), -1, 1, 1) if is_dense else x
            if self.in_bytes and (sums := self.in_bytes(as_map, bias, bias_peak, wide)) is not None:
                return sums.reshape(len(x), 1, 1, -1) if is_dense else sums
            if self._packed and (sums := self._packed(x, bias, bias_peak, wide)) is not None:
                return sums
        return self._in_floats(x, bias, bias_peak, wide)
