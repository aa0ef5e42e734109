"""Switches for the late part of fine-tuning."""

from torch import nn

from qemu_tidl.engine.source import watch_resets
from qemu_tidl.engine.state import LayerState
from qemu_tidl.nn.recording import unwrapped


def freeze(model: nn.Module, *, batch_norm: bool = True, ranges: bool = True) -> None:
    """Stop updating BatchNorm's statistics and the ranges, even after `model.train()`. False thaws them.

    With both frozen, a training step's forward pass is the device's.
    """
    for module in unwrapped(model).modules():
        if isinstance(module, LayerState):
            module.frozen = ranges
        elif isinstance(module, nn.modules.batchnorm._BatchNorm):
            vars(module).update(frozen=batch_norm, is_refilling=False)
            watch_resets(module)
