"""Switches for the late part of fine-tuning."""

from torch import nn

from qemu_tidl.engine.state import LayerState


def freeze(model: nn.Module, *, batch_norm: bool = True, ranges: bool = True) -> None:
    """Stop updating BatchNorm's statistics and the ranges, even after `model.train()`. False thaws them.

    With both frozen, a training step's forward pass is the device's.
    """
    for module in model.modules():
        if isinstance(module, LayerState):
            module.frozen = ranges
        elif isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.frozen = batch_norm  # type: ignore[assignment]
