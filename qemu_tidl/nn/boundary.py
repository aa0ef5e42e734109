"""Where real values enter and leave the device."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qemu_tidl.engine.device_model import DeviceModel, ModelsBySize
from qemu_tidl.engine.fixed_tensor import REAL, FixedTensor
from qemu_tidl.engine.node import Builder
from qemu_tidl.engine.state import UNSET, LayerState, as_tensor, from_tensor
from qemu_tidl.engine.uncompiled import uncompiled
from qemu_tidl.errors import TidlError
from qemu_tidl.nn.carrier import Carrier
from qemu_tidl.nn.tape import active_tape, run_alone
from qemu_tidl.targets import Eve
from qemu_tidl.targets.base import Span, Target
from qemu_tidl.targets.folder import target_from_json, target_to_json

_TARGET_KEY = "qemu_tidl_target"


def stored_target(state_dict: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any]) -> Target | None:
    """What the `Input` at `prefix` saved. Checkpoints of format 1 have it in that module's `metadata`."""
    try:
        if prefix + "target" in state_dict:
            return target_from_json(from_tensor(state_dict[prefix + "target"]))
        return target_from_json(json.loads(metadata[_TARGET_KEY])) if _TARGET_KEY in metadata else None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TidlError(f"The checkpoint's target is unknown to this release ({error}). Upgrade qemu_tidl.") from None


class Input(LayerState):
    """Turns real values into the device's input integers.

    Args:
        range: the real values of the lowest and highest integer, such as (0, 1) for 8-bit pixels divided
            by 255. By default it is the widest range seen in calibration and training.
        target: the device; `Eve()` by default. Every later layer takes it from its input.
    """

    range: Tensor

    def __init__(self, range: Span | None = None, *, target: Target | None = None, device: Any = None) -> None:
        super().__init__(device=device)
        if range is not None and not (len(range) == 2 and np.isfinite(range).all() and range[0] < range[1]):
            raise TidlError(f"An input range is (lowest, highest), such as (0, 1); got {range}.")
        self.fixed_range = None if range is None else (float(range[0]), float(range[1]))
        self.model_target = target or Eve()
        self.name = "input"
        self.forget_calibration()
        self._models = ModelsBySize()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "target"] = as_tensor(target_to_json(self.model_target), self.range.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        self.refuse_other_target(state_dict, prefix, metadata)
        state_dict.pop(prefix + "target", None)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def refuse_other_target(self, state_dict: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any]) -> None:
        """Ranges and corrections that were found for other arithmetic would ruin the model silently."""
        stored, span = stored_target(state_dict, prefix, metadata), state_dict.get(prefix + "range", UNSET)
        if stored and span[0] <= span[1] and not stored.rounds_like(self.model_target):
            raise TidlError(
                f"The checkpoint is for {stored}, and this model for {self.model_target}. To carry the weights over, "
                "call float_model.load_state_dict(state, strict=False), then prepare and calibrate that."
            )

    @uncompiled
    def forward(self, x: Tensor) -> Tensor:
        return Carrier.of(self.enter(x))

    def enter(self, x: Tensor) -> FixedTensor:
        real = self.unquantized(x)

        def build() -> DeviceModel:
            builder = Builder(real.target)
            builder.enter(real.frame_shape, real.rank, self.name, self)
            return DeviceModel(real.target, builder.nodes, [0])

        version = id(self), self.name, real.target
        (fixed,) = run_alone(self._models.get(version, (real.frame_shape, real.rank), build), [real])
        if tape := active_tape.get():
            tape.entries[fixed.data_id] = x
        return fixed

    def unquantized(self, x: Tensor) -> FixedTensor:
        if not isinstance(x, Tensor) or x.dim() not in (2, 4) or not x.numel():
            got = f"a tensor of {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise TidlError(f"Input '{self.name}' got {got}, and needs a batch of N x C x H x W or of N x features.")
        if self.range.dtype != torch.float32:
            raise TidlError(
                f"The model was cast to {self.range.dtype}, and device layers need float32. Call model.float()."
            )
        real = (x if type(x) is Tensor else x.as_subclass(Tensor)).float()
        real = real[:, None, None] if x.dim() == 2 else real
        return FixedTensor(real, REAL, self.model_target, x.dim(), x.is_contiguous() or x.stride(1) != 1)


class Output(nn.Module):
    """Marks an output of the device, where the model goes on in float on the host."""

    def forward(self, x: Tensor | FixedTensor) -> Tensor:
        fixed = x.fixed if isinstance(x, Carrier) else x
        if not isinstance(fixed, FixedTensor):
            raise TidlError("qt.nn.Output got a tensor that no qt.nn layer made. Put it right behind one.")
        return leave(fixed)


def leave(fixed: FixedTensor) -> Tensor:
    real = fixed.real()
    if tape := active_tape.get():
        tape.exits.append((fixed, real))
    return real
