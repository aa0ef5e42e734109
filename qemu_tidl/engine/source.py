"""Where the float tensors behind one device layer lie in the user's model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops

Transform = Callable[[Tensor], Tensor]

NO_BIAS = -0.0
"""Adding it changes no float at all, whereas adding 0.0 would change -0.0."""

Lookup = Callable[[], Any]
"""Finds a tensor anew on every use, since loading and parametrizing replace a module's tensors."""


def lookup(module: nn.Module, name: str) -> Lookup:
    return partial(getattr, module, name)


class Terms(NamedTuple):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`. A tensor has one value, or one per channel."""

    weight: Any = 1.0
    bias: Any = NO_BIAS
    mean: Any = 0.0
    variance: Any = 1.0
    eps: float = 0.0


class Affine(Protocol):
    """A BatchNorm, or a constant factor and shift, that folds into the layer before it."""

    @property
    def is_live(self) -> bool:
        """Whether it normalizes by the batch's own statistics."""

    def state(self) -> list[Any]:
        """Everything that `terms` depends on."""

    def terms(self) -> Terms: ...


def is_live(norm: nn.Module) -> bool:
    """Statistics that were reset are gathered anew even under `freeze`, until a pass with gradients."""
    own = vars(norm)
    if own.get("is_refilling") and torch.is_grad_enabled() and own["_buffers"]["num_batches_tracked"]:
        own["is_refilling"] = False
    return norm.training and (not own.get("frozen") or bool(own.get("is_refilling")))


def is_thawed(norm: nn.Module) -> bool:
    """Whether the user has asked for fresh statistics: through `freeze`, or by resetting them."""
    return vars(norm).get("frozen") is False or bool(vars(norm).get("is_refilling"))


def watch_resets(norm: nn.modules.batchnorm._BatchNorm) -> None:
    vars(norm).setdefault("is_refilling", False)
    vars(norm).setdefault("reset_running_stats", partial(_reset, norm))


def _reset(norm: nn.modules.batchnorm._BatchNorm) -> None:
    """As `swa_utils.update_bn` does. Frozen, the statistics would stay at zero and one."""
    type(norm).reset_running_stats(norm)
    vars(norm)["is_refilling"] = True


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
        watch_resets(self.module)

    @property
    def is_live(self) -> bool:
        return is_live(self.module)

    def state(self) -> list[Any]:
        return [*self.terms()]

    def terms(self) -> Terms:
        weight, bias, buffers = (module := self.module).weight, module.bias, module._buffers
        weight, bias = 1.0 if weight is None else weight, NO_BIAS if bias is None else bias
        return Terms(weight, bias, buffers["running_mean"], buffers["running_var"], module.eps)


def _state_behind(find: Any) -> list[Any]:
    """A lookup that computes its tensor says from what."""
    return find.state() if hasattr(find, "state") else [find()]


def _nothing() -> None:
    return None


@dataclass(frozen=True)
class Source:
    """A layer's own weight and bias, the affines behind them, and its activation's slope."""

    weight: Lookup | None = None
    bias: Lookup = _nothing
    affines: tuple[Affine, ...] = ()
    slope: Lookup | None = None
    arrange: Transform | None = None
    """From the module's weight to the op's."""
    upgrade: Transform | None = None
    """To the op's weight from that of the layer's plain form, which checkpoints of format 1 hold corrections for."""

    @property
    def is_live(self) -> bool:
        return any(affine.is_live for affine in self.affines)

    def state(self) -> list[Any]:
        state = [x for find in (self.weight, self.bias, self.slope) if find for x in _state_behind(find)]
        for affine in self.affines:
            state += affine.state()
        return state

    def own_weight(self, op: ops.Op, device: torch.device) -> Tensor:
        """Before folding. A layer that only copies values or carries affines has ones."""
        assert isinstance(op, ops.Weighted)
        weight = (
            self.weight().float() if self.weight else torch.ones(op.weight_shape, dtype=torch.float32, device=device)
        )
        return self.arrange(weight) if self.arrange else weight
