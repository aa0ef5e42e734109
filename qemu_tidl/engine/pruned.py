"""Carry pruning masks over to the user's parameters, so that a checkpoint's weights are the pruned ones."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qemu_tidl.engine.node import Node


def zero_pruned_weights(nodes: Sequence[Node]) -> None:
    """It changes no result: a weight is zeroed only if every layer that reads it masks it."""
    used: dict[Tensor, Tensor] = {}
    for node in nodes:
        if node.source.weight and isinstance(weight := node.source.weight(), nn.Parameter):
            own = _used(node, weight)
            used[weight] = own | used[weight] if weight in used else own
    for weight, mask in used.items():
        weight.data.masked_fill_(~mask, 0)


def _used(node: Node, weight: Tensor) -> Tensor:
    keep, arrange = node.state.keep, node.source.arrange
    if keep is None or arrange is None:
        return torch.ones_like(weight, dtype=torch.bool) if keep is None else keep
    # Arranging only moves weights and pads them with zeros, so their positions can be sent through it.
    positions = torch.arange(1, weight.numel() + 1, dtype=torch.float64, device=weight.device)
    used = torch.zeros(weight.numel() + 1, dtype=torch.bool, device=weight.device)
    used[arrange(positions.view(weight.shape))[keep].long()] = True
    return used[1:].view(weight.shape)
