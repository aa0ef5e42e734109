"""One layer bound to its integers. Training, `eval()` and programs all run through here."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.arrays import rounded_away
from qemu_tidl.fixed.fused_stage import fused_stage
from qemu_tidl.fixed.gradients import Mask, Observer, requantize_, requantize_to_bytes, straight_through
from qemu_tidl.fixed.int32_stage import int32_stage
from qemu_tidl.fixed.sums import FLOAT32_EXACT, centred, without_autocast
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Layer
from qemu_tidl.runtime.detection import detect
from qemu_tidl.runtime.operations import argmax, combine, linear, max_pool, move, per_channel, window_sums
from qemu_tidl.runtime.weights import Weights
from qemu_tidl.targets.base import Kernel, Operand


def quantize_input(real: Tensor, kernel: Kernel) -> Tensor:
    """The device's input integers. It uses `real` up."""
    format = kernel.output
    # Multiplying apart from adding keeps the rounding the same with and without fused instructions.
    levels = real.mul_(format.inverse_scale)
    if kernel.ties_away:
        levels = straight_through(rounded_away(levels.detach()), levels).clone()
    return requantize_(levels.add_(format.zero_point) if format.zero_point else levels, 1.0, format.low, format.high)


class Step:
    """Runs a layer on tensors of whole numbers.

    With `exact` off, sums stay in float32 without a proof that they fit. That spares training the proof's
    cost and its wait for the GPU, and changes a result only where a sum passes 2^24 or cuDNN uses a transform.
    """

    def __init__(
        self,
        layer: Layer,
        kernel: Kernel,
        inputs: Sequence[Operand],
        *,
        exact: bool = True,
        weights: Weights | None = None,
        mask: Mask = Mask.OUTPUT,
    ) -> None:
        self.layer, self.kernel, self.exact = layer, kernel, exact
        self.formats = [operand.format for operand in inputs]
        self.weights, self._mask = weights, mask
        if weights is None and exact and kernel.weight is not None:
            self.weights = Weights(layer.op, kernel.weight, self.formats[0])
        self._gains: dict[torch.dtype, Tensor] = {}
        self._accumulates = ops.accumulates(layer.op)
        self._shapes = [operand.shape for operand in inputs]

    def __call__(self, inputs: Sequence[Tensor], observe: Observer | None = None) -> tuple[Tensor, ...]:
        with without_autocast(inputs[0].device):
            if self.weights and not observe and not inputs[0].requires_grad and self._shortcut:
                return (self._shortcut(inputs[0]),)
            if self._accumulates:
                return (self.finish(self.accumulate(inputs), observe),)
            match self.layer.op:
                case ops.Softmax():
                    return (self._softmax(inputs[0]).view(-1, *self.output_shapes[0]),)
                case ops.Detection() as op:
                    return (self._detect(op, inputs),)
                case ops.Unsupported() as op:
                    raise TidlError(f"Layer '{self.layer.name}' cannot run: {op.problem}. {op.fix}.")
                case ops.LeakyTable():
                    return (torch.as_tensor(self.kernel.table)[inputs[0].long() - self.formats[0].low],)
                case ops.ArgMax():
                    return (argmax(inputs[0], self.kernel.last_wins),)
                case op:
                    return move(op, inputs[0], self.formats[0].low)

    @cached_property
    def output_shapes(self) -> tuple[ops.Shape, ...]:
        return self.layer.output_shapes(self._shapes)

    def accumulate(self, inputs: Sequence[Tensor], wide: bool = False) -> Tensor:
        """The accumulators, before ReLU. Beyond 2^24, where outputs saturate, they are exact only if `wide`."""
        kernel, wide = self.kernel, wide or self._needs_float64
        if self.weights and self.bias is not None and self._bias_peak >= FLOAT32_EXACT / 4:
            # One faint channel's large bias would otherwise push all the sums into float64.
            sums = self.weights.sums(inputs[0], None, 0, wide=True).double()
            sums = sums.add_(self._along_outputs(self.bias, sums.dtype, sums))
        elif self.weights:
            sums = self.weights.sums(inputs[0], self.bias, self._bias_peak, wide)
        elif kernel.weight is not None:
            sums = linear(self.layer.op, centred(inputs[0], self.formats[0]), kernel.weight, self.bias)
        else:
            operands = [centred(x, format, self._sum_type) for x, format in zip(inputs, self.formats, strict=True)]
            sums = combine(self.layer.op, operands, kernel.gains)
            if self.bias is not None:
                bias = self.bias.to(sums, non_blocking=True)
                sums = sums.add_(bias if bias.dim() == 3 else per_channel(bias))
        if kernel.slope is None:
            return sums
        sums = sums.double() if self.exact else sums
        sums = F.prelu(sums, torch.as_tensor(kernel.slope).to(sums))
        return straight_through(sums.detach().floor(), sums)

    def finish(self, sums: Tensor, observe: Observer | None = None, gain_in_gradient: bool = True) -> Tensor:
        """The output stage and the merged pool. It uses `sums` up."""
        pool, output = self.layer.pool, self.kernel.output
        if pool and pool.kind == "max":  # rounding is monotonic, so pooling first only saves work
            sums = max_pool(sums, pool.window)
        if self._needs_float64:
            sums = sums.double()
        factor = self._gain(sums)
        if self.exact and self.kernel.product_bits > 53:
            sums, factor = self._shifted_as_integers(sums), 1.0
        if self.exact and output.bits == 8 and not sums.requires_grad and not observe:
            values = requantize_to_bytes(sums, factor, *self.kernel.limits, output.signed, self.kernel.half)
        else:
            limits, half = self.kernel.limits, self.kernel.half
            values = requantize_(sums, factor, *limits, observe, half, self._mask, gain_in_gradient).float()
        return self._averaged(values)

    def finish_levels(self, levels: Tensor, observe: Observer | None) -> Tensor:
        """`finish` behind a live BatchNorm, which has applied the gain."""
        pool = self.layer.pool
        levels = max_pool(levels, pool.window) if pool and pool.kind == "max" else levels
        return self._averaged(requantize_(levels, None, *self.kernel.limits, observe, mask=self._mask))

    def _averaged(self, values: Tensor) -> Tensor:
        """A merged average pool, if the layer has one."""
        pool, output = self.layer.pool, self.kernel.output
        if not pool or pool.kind != "average":
            return values
        total = window_sums(values.float(), pool.window)
        return requantize_(total, 1 / prod(pool.window.kernel), output.low - 1, output.high + 1)

    def extremes(self, sums: Tensor) -> tuple[int, int]:
        """The range of the accumulators after the activation."""
        floor = -np.inf if self.kernel.floor is None else self.kernel.floor
        cap = np.inf if self.kernel.cap is None else self.kernel.cap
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
        activation, output, gain = self.layer.activation, self.kernel.output, np.atleast_1d(self.kernel.gain)
        # Saturation is how some devices cut off at 6.
        is_the_cap = activation is Activation.RELU6 and self.kernel.cap is None and output.span[1] > 5.95
        return (
            None if activation.rectifies else np.ceil((output.low - 0.5) / gain),
            None if is_the_cap else np.ceil((output.high + 0.5) / gain),
        )

    def _shifted_as_integers(self, sums: Tensor) -> Tensor:
        """The output's levels before saturation, where `acc * multiplier` outgrows even float64."""
        multiplier, shift = (
            self._along_outputs(values, torch.int64, sums) for values in (self.kernel.multiplier, self.kernel.shift)
        )
        room = 2.0**62 / int(np.max(self.kernel.multiplier))
        product = sums.detach().clamp(-room, room).long() * multiplier
        levels = torch.where(shift > 0, (product >> (shift - 1).clamp(0, 63)) + 1 >> 1, product)
        return straight_through(levels.double(), sums, self._gain(sums))

    @cached_property
    def _shortcut(self) -> Callable[[Tensor], Tensor] | None:
        """A faster way to a convolution's outputs on the CPU, where one is proved to give the same."""
        kernel, op, weights = self.kernel, self.layer.op, self.weights
        if not (weights and isinstance(op, ops.Conv) and kernel.half == 0.5 and self.formats[0].bits == 8):
            return None
        weight = torch.as_tensor(kernel.weight)
        bias = weight.new_zeros(len(weight)) if kernel.bias is None else torch.as_tensor(kernel.bias)
        if weight.requires_grad or bias.requires_grad or weight.device.type != "cpu":
            return None
        in_bytes = weights.in_bytes
        can_fuse = in_bytes and in_bytes.can_fuse
        fused = fused_stage(bias.numpy(), kernel.multiplier, kernel.shift, kernel.output) if can_fuse else None
        if not (in_bytes and fused):
            # The sums must stay below 2^31.
            fits = isinstance(kernel.shift, np.ndarray) and self._needs_float64 and prod(op.weight_shape[1:]) < 1 << 16
            in_int32 = int32_stage(bias.numpy(), kernel.multiplier, kernel.shift, kernel.output) if fits else None
            return None if in_int32 is None else lambda x: in_int32(weights.sums(x, None, 0, in_int32.wide))
        is_capped = kernel.limits != (kernel.output.low, kernel.output.high)

        def run(x: Tensor) -> Tensor:
            values = in_bytes.fused(weights.padded(x), fused)
            values = values.clamp_(*kernel.limits) if is_capped else values
            pool = self.layer.pool
            return max_pool(values, pool.window) if pool and pool.kind == "max" else self._averaged(values)

        return run

    @property
    def _needs_float64(self) -> bool:
        return self.exact and not self.kernel.fits_float32

    def _gain(self, like: Tensor) -> float | Tensor:
        gain = self.kernel.gain
        if isinstance(gain, np.ndarray) and like.dtype not in self._gains:
            self._gains[like.dtype] = self._along_outputs(gain, like.dtype, like)
        return self._gains.get(like.dtype, gain)

    def _along_outputs(self, values: Any, dtype: torch.dtype, like: Tensor) -> Tensor:
        """One value per output channel, which for a flat tensor is the last axis."""
        tensor = torch.as_tensor(values).to(dtype).to(like.device, non_blocking=True)
        return tensor if isinstance(self.layer.op, ops.Dense) else per_channel(tensor)

    @cached_property
    def bias(self) -> Tensor | None:
        if self.kernel.bias is None:
            return None
        bias = torch.as_tensor(self.kernel.bias)
        return bias.double() if self.exact and self._bias_peak >= FLOAT32_EXACT else bias.float()

    @cached_property
    def _bias_peak(self) -> float:
        return 0.0 if self.kernel.bias is None else float(torch.as_tensor(self.kernel.bias).detach().abs().max())

    @cached_property
    def _sum_type(self) -> torch.dtype:
        """float32 if the sums of an op without weights provably fit it."""
        if not self.exact:
            return torch.float32
        op, peaks = self.layer.op, [format.peak for format in self.formats]
        bound = sum(peak * float(np.max(np.abs(gain))) for peak, gain in zip(peaks, self.kernel.gains, strict=True))
        if isinstance(op, ops.Pool | ops.GlobalPool):
            bound *= prod(op.window.kernel if isinstance(op, ops.Pool) else self._shapes[0][1:])
        elif ops.is_eltwise(op, "product"):
            bound = prod(peaks)
        return torch.float32 if bound + self._bias_peak < FLOAT32_EXACT else torch.float64

    def _softmax(self, x: Tensor) -> Tensor:
        logits = x.flatten(1).double()
        odds = ((logits - logits.detach().amax(1, keepdim=True)) * self.kernel.input_steps[0]).exp()
        levels = odds * self.kernel.output.high / odds.sum(1, keepdim=True)
        return straight_through(levels.detach().floor(), levels).float()

    def _detect(self, op: ops.Detection, inputs: Sequence[Tensor]) -> Tensor:
        assert self.kernel.priors is not None
        locations, scores = (x.numpy() * step for x, step in zip(inputs, self.kernel.input_steps, strict=True))
        with np.errstate(all="ignore"):
            boxes = detect(op, self.kernel.priors, locations, scores)
        return torch.from_numpy(boxes.view(self.kernel.output.dtype).reshape(1, 1, 1, -1))
