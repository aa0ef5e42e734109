"""Where real values enter and leave the device."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.nn.carrier import Carrier
from qemu_tidl.nn.fixed_tensor import REAL, FixedTensor
from qemu_tidl.nn.folding import Source
from qemu_tidl.nn.ranges import across_ranks, uncalibrated
from qemu_tidl.nn.stage import Stage
from qemu_tidl.nn.tape import Call, active_tape
from qemu_tidl.nn.uncompiled import uncompiled
from qemu_tidl.runtime.step import quantize_input
from qemu_tidl.targets import Eve
from qemu_tidl.targets.base import Parameters, Span, Target
from qemu_tidl.targets.folder import target_to_json

TARGET_KEY = "qemu_tidl_target"


class Input(Stage):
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

    def forget_calibration(self) -> None:
        super().forget_calibration()
        if self.fixed_range:
            self.range.copy_(self.range.new_tensor(self.fixed_range))

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        if self.fixed_range:  # what the caller asked for outranks the checkpoint
            self.forget_calibration()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The target goes into torch's metadata, where code that averages checkpoints cannot damage it."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]][TARGET_KEY] = json.dumps(target_to_json(self.model_target))

    def forward(self, x: Tensor) -> Tensor:
        return Carrier.of(self.enter(x))

    @uncompiled
    def enter(self, x: Tensor) -> FixedTensor:
        if not isinstance(x, Tensor) or x.dim() not in (2, 4) or not x.numel():
            got = f"a tensor of {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise TidlError(f"Input '{self.name}' got {got}, and needs a batch of N x C x H x W or of N x features.")
        if self.range.dtype != torch.float32:
            raise TidlError(
                f"The model was cast to {self.range.dtype}, and device layers need float32. Call model.float()."
            )
        tape, real = active_tape.get(), x.as_subclass(Tensor).float()
        real = real[:, None, None] if x.dim() == 2 else real
        fixed = FixedTensor(real, REAL, self.model_target, x.dim(), x.is_contiguous() or x.stride(1) != 1)
        layer, record = Layer(self.name, ops.Input(fixed.frame_shape, flat=x.dim() == 2)), None
        if not (tape and tape.in_float):
            target = self.target or self.model_target
            record = target.quantize(layer, [], Parameters(), np.zeros(0), self._span(real.detach()))
            kernel = target.kernel(layer, [], record)
            copy = real.clone(memory_format=torch.channels_last)
            fixed.values, fixed.format = quantize_input(copy, kernel), kernel.output
        if tape:
            tape.add(Call(layer, self, Source(), None, record), [], [fixed])
            tape.entries[fixed.data_id] = x
        return fixed

    def _span(self, real: Tensor) -> Span:
        extremes = torch.stack([real.amin(), real.amax()]).to(self.range)
        is_set = self.range[0] <= self.range[1]
        if self.training and not self.frozen and not self.fixed_range:
            extremes = across_ranks(extremes)
            widest = torch.stack([torch.minimum(extremes[0], self.range[0]), torch.maximum(extremes[1], self.range[1])])
            self.range.copy_(torch.where(extremes.isfinite().all(), torch.where(is_set, widest, extremes), self.range))
        *seen, low, high = self._scratch.readback([extremes, self.range], self.training).tolist()
        if not np.isfinite(seen).all():
            raise TidlError(f"Input '{self.name}' got NaN or infinite values. Check the data and its preprocessing.")
        if low > high:
            raise uncalibrated(self.name)
        return low, high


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
