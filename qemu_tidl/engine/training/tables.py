"""A table activation in training. The float function's gradient is looked up too."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.gradients import Number
from qemu_tidl.graph import ops
from qemu_tidl.runtime.operations import looked_up, nonlinear
from qemu_tidl.targets.base import Formula


def with_slopes(op: ops.Pointwise, source: Format, formula: Formula) -> np.ndarray:
    """Two rows: each entry less the output's zero point, and the slope there in levels per level."""
    with torch.inference_mode(False), torch.enable_grad():
        levels = torch.arange(source.low, source.high + 1, dtype=torch.float32, device="cpu") - source.zero_point
        real = (levels * source.true_scale).requires_grad_()
        (slopes,) = torch.autograd.grad(nonlinear(op, real).sum(), real)
    gain = source.true_scale / formula.output.true_scale
    return np.stack([formula.table - formula.output.zero_point, slopes.numpy() * gain])


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, slopes: Tensor, lowest: Number) -> Tensor:
        indices = (x.float() - (lowest - 0.5)).clamp_(0, len(table) - 1).int()
        ctx.save_for_backward(indices, slopes)
        return looked_up(table, indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        indices, slopes = ctx.saved_tensors
        return looked_up(slopes, indices).mul_(gradient), None, None, None


def through_table(x: Tensor, table: Tensor, slopes: Tensor | None, lowest: Number) -> Tensor:
    """`lowest` is the input of the first entry."""
    return _Lookup.apply(x, table, slopes, lowest)
