"""Where real values enter and leave the device."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qemu_tidl.engine.device_model import DeviceModel, ModelsBySize
from qemu_tidl.engine.fixed_tensor import REAL, FixedTensor
from qemu_tidl.engine.node import Builder
from qemu_tidl.engine.state import LayerState
from qemu_tidl.engine.uncompiled import uncompiled
from qemu_tidl.errors import TidlError
from qemu_tidl.nn.carrier import Carrier
from qemu_tidl.nn.tape import active_tape, run_alone
from qemu_tidl.targets import Eve
from qemu_tidl.targets.base import Span, Target
from qemu_tidl.targets.folder import target_to_json

TARGET_KEY = "qemu_tidl_target"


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
        """The target goes into torch's metadata, where code that averages checkpoints cannot damage it."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]][TARGET_KEY] = json.dumps(target_to_json(self.model_target))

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
