"""What a model keeps for one device layer, beside the user's parameters."""

import json
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from qemu_tidl.engine.source import Transform
from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.targets.base import Placement, Span

CHECKPOINT_VERSION = 1
UNSET = (1.0, -1.0)
"""A range whose ends are swapped. NaN would spoil averaging and comparing checkpoints."""

ADJUSTMENTS = ("input_gain", "output_gain", "own_shift", "weight_shift", "bias_shift", "keep", "unit")


def as_tensor(settings: Any, device: torch.device) -> Tensor:
    """The bytes of their JSON, as floats: those survive whatever moves, casts or averages a checkpoint's tensors."""
    return torch.tensor([*json.dumps(settings).encode()], dtype=torch.float32, device=device)


def from_tensor(stored: Tensor) -> Any:
    return json.loads(bytes(stored.float().round().int().tolist()))


class LayerState(nn.Module):
    """Buffers that calibration sets, training moves, and `eval()` leaves alone. The adjustments are None until set.

    range: the lowest and highest real output. A layer without one covers what its input does.
    clip: the share of a batch's extremes that training moves the range toward.
    version: the checkpoint's format.
    input_gain, output_gain: per-channel factors that cancel between neighbouring layers, whatever the weights.
    own_shift: calibration's correction of the weights, before folding, so that it follows a BatchNorm that moves.
    weight_shift: the same after folding, as checkpoints of format 1 have it.
    bias_shift: calibration's correction of the bias.
    keep: which weights survive pruning.
    unit: that of the output's `Format`. The gains include its inverse.
    """

    range: Tensor | None
    clip: Tensor
    input_gain: Tensor | None
    output_gain: Tensor | None
    own_shift: Tensor | None
    weight_shift: Tensor | None
    bias_shift: Tensor | None
    keep: Tensor | None
    unit: Tensor | None

    revision = 0
    """It counts the changes after which training must not go on with the plan that it holds."""
    fixed_range: Span | None = None
    """For an input whose range the user has given."""
    as_filter = False
    """For a scale layer whose bias is too large for the device's, so that it must run as a convolution."""

    def __init__(self, ranged: bool = True, device: Any = None) -> None:
        super().__init__()
        for name in ADJUSTMENTS:
            self.register_buffer(name, None)
        self.register_buffer("range", torch.tensor(UNSET, dtype=torch.float32, device=device) if ranged else None)
        if ranged:
            self.register_buffer("clip", torch.ones((), dtype=torch.float32, device=device))
            self.register_buffer("version", torch.tensor(CHECKPOINT_VERSION, device=device))
        self.frozen = False
        self.placement: Placement = None
        """For a layer that runs alone, as a drop-in does, and so cannot see its neighbours."""

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, name, self) is not value:
            vars(self)["revision"] = self.revision + 1
        super().__setattr__(name, value)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.revision += 1
        return super()._apply(*args, **kwargs)

    @property
    def is_adjusted(self) -> bool:
        return any(self._buffers[name] is not None for name in ADJUSTMENTS if name != "unit")

    @property
    def is_unset(self) -> bool:
        return self.range is not None and bool(self.range[0] > self.range[1])

    @property
    def follows_batches(self) -> bool:
        """Whether a forward pass moves its range."""
        return self.training and not self.frozen and self.range is not None and not self.fixed_range

    def forget_calibration(self) -> None:
        """The gains stay: they cancel between layers whatever the weights are."""
        if self.range is not None:
            self.range.copy_(self.range.new_tensor(self.fixed_range or UNSET))
            if self.fixed_range and self.unit is not None:
                self.range /= self.unit
            self.clip.fill_(1)
        self.own_shift = self.weight_shift = self.bias_shift = None
        self.revision += 1

    def forget_gains(self) -> None:
        self.input_gain = self.output_gain = self.unit = None

    def fit(self, layer: Layer, upgrade: Transform | None) -> None:
        """Bring a checkpoint's corrections to the shape that the layer's weights have on this target."""
        for name in ("own_shift", "weight_shift", "keep"):
            stored = self._buffers[name]
            if stored is not None and isinstance(layer.op, ops.Weighted) and stored.shape != layer.op.weight_shape:
                with torch.inference_mode(False), suppress(RuntimeError):
                    stored = upgrade(stored.clone()) if upgrade else stored
                if stored.shape != layer.op.weight_shape:
                    raise TidlError(
                        f"Layer '{layer.name}' was calibrated or pruned for another target or input size, where its "
                        "kernel has another size. Load the float weights, and calibrate or prune again."
                    )
                setattr(self, name, stored)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """A resumed run starts with a new plan. On the CPU, where runs repeat to the bit, so must a run that saves."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.placement is not None:
            device = torch.device("cpu") if self.range is None else self.range.device
            destination[prefix + "placement"] = as_tensor(self.placement, device)
        if self.range is not None and self.as_filter:
            destination[prefix + "as_filter"] = self.range.new_ones(())
        if self.range is not None and self.range.is_cpu:
            self.revision += 1

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        placement = state_dict.pop(prefix + "placement", None)
        self.placement = None if placement is None else tuple(from_tensor(placement))
        if self.range is None:
            return
        if prefix + "range" not in state_dict:  # a float checkpoint: other weights need other ranges
            self.forget_calibration()
            self.keep = None
            return
        version = int(state_dict.get(prefix + "version", CHECKPOINT_VERSION))
        if version > CHECKPOINT_VERSION:
            raise TidlError(f"The checkpoint has format version {version}, from a later release. Upgrade qemu_tidl.")
        self.as_filter = state_dict.pop(prefix + "as_filter", None) is not None
        for name in ADJUSTMENTS:  # torch loads only into buffers that exist
            stored = state_dict.get(prefix + name)
            setattr(self, name, None if stored is None else torch.empty_like(stored, device=self.range.device))
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.revision += 1
        if self.fixed_range:  # what the caller asked for outranks the checkpoint
            self.forget_calibration()


STATELESS = LayerState(ranged=False).eval()
"""For the layers that belong to no module. Nothing changes it."""
