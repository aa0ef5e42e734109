"""The float tensors behind one device layer, and how BatchNorm folds into them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.arrays import beside, double, handy, single
from qemu_tidl.graph import ops
from qemu_tidl.runtime.operations import per_channel
from qemu_tidl.targets.base import Parameters

Transform = Callable[[Tensor], Tensor]

_DEAD_VARIANCE = 1e-4  # times eps: such a channel varies by a hundredth of its nominal spread


class Affine(Protocol):
    """A step of the form `x * scale + shift`, with one value for all channels or one for each."""

    def state(self) -> list[Tensor | float | None]:
        """Everything that `terms` depends on."""

    def terms(self, drop_dead: bool = False) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True)
class Norm:
    """A BatchNorm module, wherever in the model it is registered."""

    original: nn.modules.batchnorm._BatchNorm
    parent: nn.Module | None = None
    name: str = ""
    """Looked up on every use, so that `SyncBatchNorm.convert_sync_batchnorm` can replace the module."""

    @property
    def module(self) -> Any:
        return self.original if self.parent is None else self.parent._modules[self.name]

    def __post_init__(self) -> None:
        if self.module.running_mean is None:
            raise TidlError(
                "A BatchNorm with track_running_stats=False has no fixed scale, which the device needs. "
                "Let it track its statistics."
            )

    @property
    def live(self) -> bool:
        """Whether it normalizes by the batch's own statistics."""
        return self.module.training and not getattr(self.module, "frozen", False)

    def state(self) -> list[Tensor | float | None]:
        module = self.module
        return [
            *module._parameters.values(),
            module._buffers["running_mean"],
            module._buffers["running_var"],
            module.eps,
        ]

    @np.errstate(all="ignore")  # the stage reports values that are not finite
    def terms(self, drop_dead: bool = False) -> tuple[Tensor, Tensor]:
        """In double and then rounded, as TI's importer has it.

        A dead channel never varies, and its scale of `weight / sqrt(eps)` would take the other channels'
        levels. `drop_dead` makes it the constant that it is.
        """
        module = self.module
        tensors = module.weight, module.bias, module.running_mean, module.running_var
        weight, bias, mean, variance = tensors if torch.is_grad_enabled() else handy(*tensors)
        scale = 1 / (double(variance) + module.eps) ** 0.5
        if drop_dead:
            scale *= variance > _DEAD_VARIANCE * module.eps
        if weight is not None:
            scale = scale * weight
        offset = mean * scale
        return torch.as_tensor(single(scale)), torch.as_tensor(single(-offset if bias is None else bias - offset))

    def normalizing(self, gain: float | Tensor, offset: int, track: bool) -> Transform:
        """`module(x) * gain + offset` by the batch's statistics, at no extra pass over `x`."""
        module = self.module
        if isinstance(module, nn.SyncBatchNorm) and track:
            return lambda x: module(x) * per_channel(beside(gain, x)) + offset
        weight, bias, mean, variance = module.weight, module.bias, module.running_mean, module.running_var
        weight = torch.ones_like(mean) if weight is None else weight
        bias = torch.zeros_like(mean) if bias is None else bias
        affine = weight * gain, bias * gain + offset if offset else bias * gain
        if not track:
            return lambda x: F.batch_norm(x, None, None, *affine, True, 0.0, module.eps)
        count = module.num_batches_tracked

        def normalize(x: Tensor) -> Tensor:
            count.add_(1)
            momentum = 1 / int(count) if module.momentum is None else module.momentum
            return F.batch_norm(x, mean, variance, *affine, True, momentum, module.eps)

        return normalize


def along_outputs(factors: Any, weight: Tensor) -> Any:
    """A number as it is, or one factor per output channel shaped to multiply `weight`."""
    return factors.reshape(-1, *[1] * (weight.dim() - 1)) if isinstance(factors, Tensor) else factors


class Folded(NamedTuple):
    """A layer with its steps folded in. The weight is `own * gains * factor`."""

    own: Tensor | None = None
    factor: Tensor | None = None
    """One value per output channel."""
    bias: Tensor | None = None
    slope: Tensor | None = None
    gains: Tensor | None = None
    """Constants that broadcast over `own`."""

    @property
    def before_steps(self) -> Tensor:
        assert self.own is not None
        return self.own if self.gains is None else self.own * self.gains

    def parameters(self) -> Parameters:
        own, factor, bias, slope, _ = self
        weight = None if own is None else self.before_steps
        if weight is not None and factor is not None:
            factor = along_outputs(factor, weight)
            weight = weight * factor if weight is own or torch.is_grad_enabled() else weight.mul_(factor)
        return Parameters(weight, bias, slope)


@dataclass(frozen=True)
class Source:
    """A layer's own weight and bias, the affine steps behind them, and its activation's slope."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    steps: tuple[Affine, ...] = ()
    slope: Tensor | float | None = None
    arrange: Callable[[Tensor], Tensor] | None = None
    """From the module's weight to the op's."""
    upgrade: Transform | None = None
    """To the op's weight from that of the layer's plain form, which checkpoints of format 1 hold corrections for."""

    @property
    def live(self) -> bool:
        return any(isinstance(step, Norm) and step.live for step in self.steps)

    def state(self) -> list[Tensor | float | None]:
        return [self.weight, self.bias, self.slope, *(value for step in self.steps for value in step.state())]

    def own_weight(self, op: ops.Weighted, device: torch.device) -> Tensor:
        """Before folding. A layer that only carries steps or an activation has ones."""
        weight = (
            torch.ones(op.weight_shape, dtype=torch.float32, device=device)
            if self.weight is None
            else self.weight.float()
        )
        return self.arrange(weight) if self.arrange else weight

    def fold(self, op: ops.Op, device: torch.device, drop_dead: bool = False) -> Folded:
        if not isinstance(op, ops.Weighted):
            return Folded()
        weight, channels = self.own_weight(op, device), op.weight_shape[0]
        bias, factor = None if self.bias is None else self.bias.float(), None
        # With batch statistics, gradients reach the steps through `unfolded`.
        differentiable = torch.is_grad_enabled() and not self.live
        for step in self.steps:
            with torch.set_grad_enabled(differentiable):
                scale, shift = step.terms(drop_dead)
            if not isinstance(step, Norm):
                scale, shift = scale.to(device).expand(channels), shift.to(device).expand(channels)
            factor = scale if factor is None else factor * scale
            bias = shift if bias is None else bias * scale + shift
        slope = self.slope
        if slope is not None:
            slope = slope.float().expand(channels) if isinstance(slope, Tensor) else weight.new_full((channels,), slope)
        return Folded(weight, factor, bias, slope)

    def unfolded(self, gain: float | Tensor = 1.0, offset: int = 0, track: bool = True) -> Transform:
        """`steps(sums) * gain + offset`, one step at a time, each BatchNorm in its own mode."""
        transforms: list[Transform] = []
        for index, step in enumerate(self.steps, 1):
            step_gain, step_offset = (gain, offset) if index == len(self.steps) else (1.0, 0)
            transforms.append(
                step.normalizing(step_gain, step_offset, track)
                if isinstance(step, Norm) and step.live
                else partial(_scaled, step, step_gain, step_offset)
            )
        if self.weight is not None and self.weight.dim() == 2:  # a flat tensor has its channels last
            transforms = [_flipped, *transforms, _flipped]
        return lambda sums: reduce(lambda x, transform: transform(x), transforms, sums)


def _scaled(step: Affine, gain: float | Tensor, offset: int, x: Tensor) -> Tensor:
    scale, shift = (term.to(x.device) * gain for term in step.terms())
    return torch.addcmul(per_channel(shift + offset), x, per_channel(scale))


def _flipped(x: Tensor) -> Tensor:
    return x.transpose(1, 3)
