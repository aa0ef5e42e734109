"""One layer bound to its integers. `eval()`, calibration and programs all run through here."""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qemu_tidl.cpu.shortcuts import Shortcut, shortcut
from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.arrays import rounded_away
from qemu_tidl.fixed.gradients import Mask, requantize_to_bytes, rounded_, straight_through, to_bytes
from qemu_tidl.fixed.sums import FLOAT32_EXACT, centred, float32_is_trusted, without_autocast
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Layer
from qemu_tidl.runtime.detection import detect
from qemu_tidl.runtime.normalizing import layer_norm_codes, softmax_codes, softmax_in_lanes
from qemu_tidl.runtime.operations import (
    argmax,
    combine,
    looked_up,
    max_pool,
    merged_average,
    move,
    nonlinear,
    per_channel,
    softmax_levels,
)
from qemu_tidl.runtime.weights import Weights
from qemu_tidl.targets.base import Formula, Operand

CPU = torch.device("cpu")


def quantize_input(real: Tensor, formula: Formula) -> Tensor:
    """The device's input integers."""
    format, limits = formula.output, (formula.output.low, formula.output.high)
    # Multiplying apart from adding keeps the rounding the same with and without fused instructions.
    levels = real.detach().clone(memory_format=torch.channels_last).mul_(format.inverse_scale)
    levels = rounded_away(levels) if formula.ties_away else levels
    if format.zero_point or not formula.ties_away:
        levels = rounded_(levels.add_(format.zero_point) if format.zero_point else levels, 1.0)
    return straight_through(levels.clamp_(*limits), real, format.inverse_scale, limits, Mask.OUTPUT)


def gradient_limits(layer: Layer, formula: Formula) -> tuple[int, int]:
    """Levels on or beyond these pass no gradient.

    Zero does pass one unless a ReLU cuts off there. Otherwise a layer that starts as all zeros would stay so.
    """
    low, high = formula.limits
    return low - (low == formula.output.zero_point and not layer.activation.rectifies), high


class IntegerLayer:
    """Runs a layer exactly, on tensors of whole numbers."""

    def __init__(
        self,
        layer: Layer,
        formula: Formula,
        operands: Sequence[Operand],
        *,
        weights: Weights | None = None,
        device: torch.device = CPU,
    ) -> None:
        self.layer, self.formula, self.operands, self.weights, self._device = layer, formula, operands, weights, device
        self.formats = [operand.format for operand in operands]
        if weights is None and formula.weight is not None:
            self.weights = Weights(layer.op, formula.weight, self.formats[0], device)
        self._gains: dict[torch.dtype, Tensor] = {}
        self._shapes = [operand.shape for operand in operands]

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        with without_autocast(inputs[0].device):
            if self.weights and not inputs[0].requires_grad and self._shortcut:
                values, pool = self._shortcut(inputs[0]), self.layer.pool
                return (max_pool(values, pool.window) if pool and pool.kind == "max" else merged_average(pool, values),)
            if self.layer.op.accumulates:
                return (self.finish(self.accumulate(inputs)),)
            match self.layer.op:
                case ops.Input():
                    return (quantize_input(inputs[0], self.formula),)
                case ops.Softmax():
                    levels = softmax_levels(inputs[0], self.formula.input_steps[0], self.formula.output.high)
                    return (levels.view(-1, *self.layer.output_shapes(self._shapes)[0]),)
                case ops.Detection() as op:
                    return (self._detect(op, inputs),)
                case ops.Unsupported() as op:
                    raise TidlError(f"Layer '{self.layer.name}' cannot run: {op.problem}. {op.fix}.")
                case ops.Pointwise() | ops.AxisSoftmax() | ops.LayerNorm() as op:
                    return (self._with_float_gradient(op, inputs[0]),)
                case ops.Copy(widens=True):
                    return (rounded_(inputs[0].double(), self.formula.gain).float(),)
                case ops.ArgMax():
                    return (argmax(inputs[0], self.formula.last_wins),)
                case op:
                    return move(op, inputs[0], self.formats[0].low)

    def accumulate(self, inputs: Sequence[Tensor], wide: bool = False) -> Tensor:
        """The accumulators, before ReLU. Beyond 2^24, where outputs saturate, they are exact only if `wide`."""
        formula, wide = self.formula, wide or self._needs_float64 or self.formula.wraps
        if self.weights and self.bias is not None and self._bias_peak >= FLOAT32_EXACT / 4:
            # One faint channel's large bias would otherwise push all the sums into float64.
            sums = self.weights.sums(inputs[0], None, 0, wide=True).double()
            sums = sums.add_(self._along_outputs(self.bias, sums.dtype, sums))
        elif self.weights:
            sums = self.weights.sums(inputs[0], self.bias, self._bias_peak, wide)
        else:
            operands = [centred(x, format, self._sum_type) for x, format in zip(inputs, self.formats, strict=True)]
            sums = combine(self.layer.op, operands, formula.gains)
            if self.bias is not None:
                bias = self.bias.to(sums, non_blocking=True)
                sums = sums.add_(bias if bias.dim() == 3 else per_channel(bias))
        if formula.wraps:
            sums = (sums.double() + 2**31) % 2**32 - 2**31
        if formula.slope is None:
            return sums
        sums = F.prelu(sums.double(), torch.as_tensor(formula.slope).to(self._device, torch.float64))
        return straight_through(sums.detach().floor(), sums)

    def finish(self, sums: Tensor) -> Tensor:
        """The output stage and the merged pool. It overwrites `sums`."""
        pool, output = self.layer.pool, self.formula.output
        if pool and pool.kind == "max":  # rounding is monotonic, so pooling first only saves work
            sums = max_pool(sums, pool.window)
        if self._needs_float64:
            sums = sums.double()
        factor = self._gain(sums)
        if self.formula.product_bits > 53:
            sums, factor = self._shifted_as_integers(sums), 1.0
        if output.bits == 8 and not sums.requires_grad:
            values = requantize_to_bytes(sums, factor, *self.formula.limits, output.signed, self.formula.half)
        else:
            values = rounded_(sums, factor, self.formula.half).clamp_(*self.formula.limits)
            values = straight_through(
                values, sums, factor, gradient_limits(self.layer, self.formula), Mask.OUTPUT
            ).float()
        return merged_average(pool, values)

    def extremes(self, sums: Tensor) -> tuple[int, int]:
        """The range of the accumulators after the activation."""
        floor = -np.inf if self.formula.floor is None else self.formula.floor
        cap = np.inf if self.formula.cap is None else self.formula.cap
        low, high = (int(min(max(float(extreme), floor), cap)) for extreme in (sums.amin(), sums.amax()))
        return low, high

    def count_saturated(self, sums: Tensor, extremes: tuple[int, int]) -> int:
        """How many values the output's range cuts off. Those that the activation cuts off do not count."""
        least, beyond = self._unsaturated
        sides: list[tuple[np.ufunc, np.ndarray]] = []
        if least is not None and extremes[0] < least.max():
            sides.append((np.less, least))
        if beyond is not None and extremes[1] >= beyond.min():
            sides.append((np.greater_equal, beyond))
        # NumPy compares five times as fast as torch.
        return sum(
            int(np.count_nonzero(passes(sums.numpy(), self._along_outputs(limit, sums.dtype, sums).numpy())))
            for passes, limit in sides
        )

    @cached_property
    def _unsaturated(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The least sum that the output holds, and the first one beyond it. None where the activation cuts off."""
        activation, output, gain = self.layer.activation, self.formula.output, np.atleast_1d(self.formula.gain)
        # Saturation is how some devices cut off at 6.
        is_the_cap = activation is Activation.RELU6 and self.formula.cap is None and output.span[1] > 5.95
        return (
            None if activation.rectifies else np.ceil((output.low - 0.5) / gain),
            None if is_the_cap else np.ceil((output.high + 0.5) / gain),
        )

    def _shifted_as_integers(self, sums: Tensor) -> Tensor:
        """The output's levels before saturation, where `acc * multiplier` outgrows even float64."""
        multiplier, shift = (
            self._along_outputs(values, torch.int64, sums) for values in (self.formula.multiplier, self.formula.shift)
        )
        room = 2.0**62 / int(np.max(self.formula.multiplier))
        product = sums.detach().clamp(-room, room).long() * multiplier
        levels = torch.where(shift > 0, (product >> (shift - 1).clamp(0, 63)) + 1 >> 1, product)
        return straight_through(levels.double(), sums, self._gain(sums))

    @cached_property
    def _shortcut(self) -> Shortcut | None:
        """A faster way to a convolution's outputs on the CPU, where one is proved to give the same."""
        formula, op, weights = self.formula, self.layer.op, self.weights
        if not (weights and isinstance(op, ops.Conv) and formula.half == 0.5 and self.formats[0].bits == 8):
            return None
        if self._device != CPU or isinstance(formula.weight, Tensor):  # which it is only where it takes gradients
            return None
        return shortcut(op, formula, weights.in_bytes, weights.padded, lambda x, wide: weights.sums(x, None, 0, wide))

    @property
    def _needs_float64(self) -> bool:
        return not self.formula.fits_float32

    def _gain(self, like: Tensor) -> float | Tensor:
        gain = self.formula.gain
        if isinstance(gain, np.ndarray) and like.dtype not in self._gains:
            self._gains[like.dtype] = self._along_outputs(gain, like.dtype, like)
        return self._gains.get(like.dtype, gain)

    def _along_outputs(self, values: Any, dtype: torch.dtype, like: Tensor) -> Tensor:
        """One value per output channel, which for a flat tensor is the last axis."""
        tensor = torch.as_tensor(values).to(dtype).to(like.device, non_blocking=True)
        return tensor if isinstance(self.layer.op, ops.Dense) else per_channel(tensor)

    @cached_property
    def bias(self) -> Tensor | None:
        if self.formula.bias is None:
            return None
        bias = torch.as_tensor(self.formula.bias, device=self._device)
        return bias.double() if self._bias_peak >= FLOAT32_EXACT else bias.float()

    @cached_property
    def _bias_peak(self) -> float:
        return 0.0 if self.formula.bias is None else float(torch.as_tensor(self.formula.bias).detach().abs().max())

    @cached_property
    def _sum_type(self) -> torch.dtype:
        """float32 if the sums of an op without weights provably fit it."""
        op, peaks = self.layer.op, [format.peak for format in self.formats]
        bound = sum(peak * float(np.max(np.abs(gain))) for peak, gain in zip(peaks, self.formula.gains, strict=True))
        if isinstance(op, ops.Pooling):
            bound *= prod(op.window.kernel if isinstance(op, ops.Pool) else self._shapes[0][1:])
        elif ops.is_eltwise(op, "product"):
            bound = prod(peaks)
        elif isinstance(op, ops.MatrixProduct):
            bound = prod(peaks) * self._shapes[0][2] if float32_is_trusted(self._device) else FLOAT32_EXACT
        return torch.float32 if bound + self._bias_peak < FLOAT32_EXACT else torch.float64

    def _with_float_gradient(self, op: ops.Op, x: Tensor) -> Tensor:
        (source,), formula, output = self.formats, self.formula, self.formula.output
        if isinstance(op, ops.Pointwise):
            levels = self._looked_up(x.detach())
        elif isinstance(op, ops.LayerNorm):
            levels = layer_norm_codes(x, formula.epsilon, output.inverse_scale, output.bits == 16)
            levels = levels.clamp_(*formula.limits)
        elif isinstance(op, ops.AxisSoftmax) and op.lanes:
            return softmax_in_lanes(op, x, self._table, source.low)
        else:
            assert isinstance(op, ops.AxisSoftmax)
            levels = softmax_codes(op, x, self._table, output.inverse_scale).clamp_(*formula.limits)
        if not x.requires_grad:
            return levels
        real, limits = nonlinear(op, centred(x, source) * source.true_scale), gradient_limits(self.layer, formula)
        mask = Mask.NONE if isinstance(op, ops.Pointwise) else Mask.OUTPUT  # a table covers all that it can get
        return straight_through(levels, real, 1 / output.true_scale, limits, mask)

    def _looked_up(self, x: Tensor) -> Tensor:
        (source,) = self.formats
        if not (x.is_cpu and x.dtype.itemsize == 1 and self.formula.output.bits == 8):
            return looked_up(self._table, x.int() - source.low)
        return looked_up(self._byte_table, x.view(torch.uint8).int())

    @cached_property
    def _table(self) -> Tensor:
        return torch.tensor(self.formula.table, device=self._device)

    @cached_property
    def _byte_table(self) -> Tensor:
        """By the input's bits."""
        return to_bytes(self._table.roll(self.formats[0].low), self.formula.output.signed)

    def _detect(self, op: ops.Detection, inputs: Sequence[Tensor]) -> Tensor:
        assert self.formula.priors is not None
        locations, scores = (x.numpy() * step for x, step in zip(inputs, self.formula.input_steps, strict=True))
        with np.errstate(all="ignore"):
            boxes = detect(op, self.formula.priors, locations, scores)
        return torch.from_numpy(boxes.view(self.formula.output.dtype).reshape(1, 1, 1, -1))
