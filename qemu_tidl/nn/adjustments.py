"""What calibration and pruning put between a layer's float parameters and its quantizer."""

from typing import Any

import torch
from torch import Tensor, nn

from qemu_tidl.graph import ops
from qemu_tidl.nn.folding import along_outputs
from qemu_tidl.targets.base import Parameters

_NAMES = ("input_gain", "output_gain", "weight_shift", "bias_shift", "keep")


class Adjustments(nn.Module):
    """Buffers that are None until they are set. The user's own parameters never change.

    input_gain, output_gain: per-channel factors that cancel between neighbouring layers, whatever the weights.
    weight_shift, bias_shift: small corrections of the rounding.
    keep: which weights survive pruning.
    """

    input_gain: Tensor | None
    output_gain: Tensor | None
    weight_shift: Tensor | None
    bias_shift: Tensor | None
    keep: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        for name in _NAMES:
            self.register_buffer(name, None)

    def pruned(self, weight: Tensor) -> Tensor:
        return weight if self.keep is None else weight * self.keep

    def on_inputs(self, op: ops.Op, weight: Tensor) -> Tensor:
        """The weight pruned, and with the gains of the layer before it divided out."""
        weight = self.pruned(weight)
        if self.input_gain is None:
            return weight
        if isinstance(op, ops.Scale):
            return weight / self.input_gain
        groups = op.groups if isinstance(op, ops.Filter) else 1
        gains = self.input_gain.reciprocal().view(groups, -1)
        if 1 < groups < len(weight):
            gains = gains.repeat_interleave(len(weight) // groups, 0)
        return weight * gains.view(*gains.shape, *[1] * (weight.dim() - 2))

    def adjusted(self, op: ops.Op, parameters: Parameters, corrected: bool = True) -> Parameters:
        """If not `corrected`, the result is a float layer that equals the user's but for the gains."""
        weight, bias, slope = parameters
        if weight is None:
            return parameters
        weight = self.on_inputs(op, weight)
        if self.output_gain is not None:
            weight = weight * along_outputs(self.output_gain, weight)
            bias = None if bias is None else bias * self.output_gain
        if corrected and self.weight_shift is not None:
            weight = weight + self.pruned(self.weight_shift)
        if corrected and self.bias_shift is not None:
            bias = self.bias_shift if bias is None else bias + self.bias_shift
        return Parameters(weight, bias, slope)

    def make_room(self, state_dict: dict[str, Any], prefix: str, device: torch.device) -> None:
        """Have just the buffers that a checkpoint has, so that torch can load it."""
        for name in _NAMES:
            stored = state_dict.get(prefix + name)
            setattr(self, name, None if stored is None else torch.empty_like(stored, device=device))
