"""An activation on the device: integers, and the scale that travels with them."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from qemu_tidl.engine.node import user_sizes
from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.sums import centred
from qemu_tidl.graph.ops import Shape
from qemu_tidl.targets.base import Operand, Target

REAL = Format(1.0, signed=True, bits=32)
"""Stands in for a format for real values."""


@dataclass(eq=False, slots=True)
class FixedTensor:
    values: Tensor
    """Whole numbers, always N x C x H x W. Floats where they carry gradients."""
    format: Format
    target: Target
    rank: int = 4
    """How many axes the user's model sees: 2 for a flat tensor, 3 for an argmax without `keepdim`."""
    contiguous: bool = True
    """Unless the user's input was channels_last. Their `view` calls then keep working on the outputs."""
    is_index: bool = False
    whole: bool = True
    """False behind an active dropout, which leaves fractions."""
    data_id: int = -1
    """Set only while a model is recorded."""

    @property
    def frame_shape(self) -> Shape:
        _, channels, height, width = self.values.shape
        return channels, height, width

    @property
    def operand(self) -> Operand:
        return Operand(self.format, self.frame_shape)

    def real(self) -> Tensor:
        own = self.values.reshape(self.shape)
        values = own.contiguous() if self.contiguous else own
        if self.is_index:
            return values.long()
        real = centred(values, self.format)
        return real * self.format.scale if real is own else real.mul_(self.format.scale)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.values), *user_sizes(self.frame_shape, self.rank)))


def refuse_non_finite(input_name: str, extremes: Iterable[Any]) -> None:
    if not all(map(isfinite, extremes)):
        raise TidlError(f"Input '{input_name}' got NaN or infinite values. Check the data and its preprocessing.")
