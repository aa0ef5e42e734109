"""An activation on the device: integers, and the scale that travels with them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.sums import centred
from qemu_tidl.graph.ops import Shape
from qemu_tidl.targets.base import Operand, Target

REAL = Format(1.0, signed=True, bits=32)
"""Stands in for a format while a model is recorded in float."""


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
        batch, channels, height, width = self.values.shape
        sizes = {2: (channels * height * width,), 3: (height, width), 4: (channels, height, width)}
        return torch.Size((batch, *sizes[self.rank]))
