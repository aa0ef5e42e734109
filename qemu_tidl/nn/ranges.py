"""A layer's range: a buffer that calibration sets, training moves, and `eval()` leaves alone."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.arrays import Array, beside, clipped_, handy
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph.graph import Activation
from qemu_tidl.nn.adjustments import Adjustments

CHECKPOINT_VERSION = 1
UNSET = (1.0, -1.0)
"""A range whose ends are swapped. NaN would spoil averaging and comparing checkpoints."""

# What saturates gets no gradient, so a range must keep up with a layer that grows. It can shrink at leisure.
_GROWTH, _DECAY = 0.5, 0.05


class Ranged(Adjustments):
    """Buffers:

    range: the lowest and highest real output. A layer without one covers what its input does.
    clip: the share of a batch's extremes that training moves the range toward.
    version: the checkpoint's format.
    """

    range: Tensor | None
    clip: Tensor

    def __init__(self, ranged: bool, device: Any) -> None:
        super().__init__()
        self.register_buffer("range", torch.tensor(UNSET, dtype=torch.float32, device=device) if ranged else None)
        if ranged:
            self.register_buffer("clip", torch.ones((), dtype=torch.float32, device=device))
            self.register_buffer("version", torch.tensor(CHECKPOINT_VERSION, device=device))
        self.frozen = False

    def observe(self, format: Format, activation: Activation, levels: Tensor) -> None:
        """`track`, from a batch's outputs before they saturate."""
        # Behind a ReLU any value up to zero says all, and the first frame nearly always has one.
        lowest = levels[0].amin() if activation.rectifies and levels.is_cpu else None
        if lowest is None or lowest.item() > format.zero_point:
            lowest = levels.amin()
        (extremes,) = handy(torch.stack([lowest, levels.amax()]))
        self.track((extremes - format.zero_point) * format.true_scale, activation)

    def track(self, extremes: Array, activation: Activation, restart: bool = False) -> None:
        """Move the range toward a batch's (lowest, highest) real values."""
        span, clip = handy(self.range, self.clip)
        extremes = across_ranks(beside(extremes, span)) * clip
        if activation.rectifies:
            clipped_(extremes, *activation.bounds)
        if restart:
            span[:] = extremes
        else:
            span += (extremes - span) * (_DECAY + (_GROWTH - _DECAY) * (abs(extremes) > abs(span)))

    def forget_calibration(self) -> None:
        """The gains stay: they cancel between layers whatever the weights are."""
        if self.range is not None:
            self.range.copy_(self.range.new_tensor(UNSET))
            self.clip.fill_(1)
        self.weight_shift = self.bias_shift = None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if self.range is None:
            return
        if prefix + "range" not in state_dict:  # a float checkpoint: other weights need other ranges
            self.forget_calibration()
            self.keep = None
            return
        version = int(state_dict.get(prefix + "version", CHECKPOINT_VERSION))
        if version > CHECKPOINT_VERSION:
            raise TidlError(f"The checkpoint has format version {version}, from a later release. Upgrade qemu_tidl.")
        self.make_room(state_dict, prefix, self.range.device)
        super()._load_from_state_dict(state_dict, prefix, *args)


def uncalibrated(name: str) -> TidlError:
    return TidlError(f"Layer '{name}' has no range yet. Call qt.calibrate(model, batches), or train the model, first.")


def across_ranks(extremes: Array) -> Array:
    """In place, the widest (low, high) that any process of a distributed run has seen."""
    if dist.is_available() and dist.is_initialized():
        shared = torch.as_tensor(extremes)
        shared[0].neg_()
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        shared[0].neg_()
    return extremes
