"""What calibration and pruning put between a layer's float parameters and its quantizer."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.arrays import handy
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.nn.folding import Folded, Transform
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

    @property
    def is_adjusted(self) -> bool:
        return any(self._buffers[name] is not None for name in _NAMES)

    def fit(self, layer: Layer, upgrade: Transform | None) -> None:
        """Bring a checkpoint's corrections to the shape that the layer's weights have on this target."""
        for name in ("weight_shift", "keep"):
            stored = self._buffers[name]
            if stored is not None and isinstance(layer.op, ops.Weighted) and stored.shape != layer.op.weight_shape:
                with torch.inference_mode(False), suppress(RuntimeError):
                    stored = upgrade(stored.clone()) if upgrade else stored
                if stored.shape != layer.op.weight_shape:
                    raise TidlError(
                        f"Layer '{layer.name}' was calibrated or pruned for another target or input size, where its "
                        "kernel has another size. Load the float weights, and calibrate or prune again."
                    )
                self._buffers[name] = stored

    def pruned(self, weight: Tensor) -> Tensor:
        return weight if self.keep is None else weight * self.keep

    def equalized(self, op: ops.Op, folded: Folded) -> Folded:
        """Pruned and with the gains: a float layer whose channels are the user's times `output_gain`."""
        own, factor, bias, slope, _ = folded
        if own is None:
            return folded
        gains, input_gain, gain = self.keep, self.input_gain, self.output_gain
        if input_gain is not None:
            gains = self.pruned(_along_inputs(op, input_gain.reciprocal(), own))
        if gain is not None:
            factor, bias = gain if factor is None else factor * gain, None if bias is None else bias * gain
        return Folded(own, factor, bias, slope, gains)

    @torch.no_grad()
    def corrected(self, folded: Folded) -> Parameters:
        """What the target quantizes. Gradients pass through `folded`."""
        (weight, bias, slope), weight_shift, bias_shift = folded.parameters(), self.weight_shift, self.bias_shift
        if weight is not None and weight_shift is not None:
            shift = self.pruned(weight_shift)
            weight = weight + shift if weight is folded.own else weight.add_(shift)
        if bias_shift is not None:
            bias = bias_shift if bias is None else bias + bias_shift
        return Parameters(None if weight is None else weight.detach(), *handy(bias, slope))

    def make_room(self, state_dict: dict[str, Any], prefix: str, device: torch.device) -> None:
        """Have just the buffers that a checkpoint has, so that torch can load it."""
        for name in _NAMES:
            stored = state_dict.get(prefix + name)
            setattr(self, name, None if stored is None else torch.empty_like(stored, device=device))


def _along_inputs(op: ops.Op, factors: Tensor, weight: Tensor) -> Tensor:
    if isinstance(op, ops.Scale):
        return factors
    groups = op.groups if isinstance(op, ops.Filter) else 1
    factors = factors.view(groups, -1)
    if 1 < groups < len(weight):
        factors = factors[:, None].expand(-1, len(weight) // groups, -1).flatten(0, 1)
    # With a factor for each tap too, torch's inner loop is a whole filter and not nine values.
    return factors.view(*factors.shape, *[1] * (weight.dim() - 2)).expand(-1, *weight.shape[1:]).contiguous()
