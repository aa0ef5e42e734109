"""Spare coarse weights the hundred steps that a BatchNorm's variance takes to notice that its channel has died.

Meanwhile the channel's fold would grow until all the layer's other weights round to zero, and no gradient would pass.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qemu_tidl.engine.node import Node
from qemu_tidl.engine.source import Norm


class DyingChannels:
    """Made before a step's forward pass."""

    def __init__(self, live: Sequence[Node]) -> None:
        norms = [x.module for node in live for x in node.source.affines if isinstance(x, Norm) and x.is_live]
        norms = [norm for norm in norms if norm.momentum]
        self._variances: list[Tensor] = [norm.running_var.data for norm in norms]
        self._if_constant = torch._foreach_mul(self._variances, [1 - x.momentum for x in norms]) if norms else []

    def settle(self) -> None:
        """After the pass: where the batch added nothing to a variance, that goes to its limit at once."""
        if self._variances:
            varies = ~torch.isclose(torch.cat(self._variances), torch.cat([*self._if_constant]), 2e-7, 0)
            torch._foreach_mul_(self._variances, varies.split([len(x) for x in self._variances]))
