"""From the user's tensors to the float parameters of device layers, for many layers at once.

A vector that is called flat here holds one value for each output channel of each layer, end to end.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import dropwhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qemu_tidl.engine.node import Node
from qemu_tidl.engine.source import NO_BIAS, Terms
from qemu_tidl.engine.state import STATELESS, LayerState
from qemu_tidl.graph import ops
from qemu_tidl.targets.base import Parameters

Join = Callable[[list[Tensor]], Tensor]

_DEAD_VARIANCE = 1e-4  # times eps: such a channel varies by a hundredth of its nominal spread
_IDENTITY = Terms()


class Folded(NamedTuple):
    """Two flat vectors. A layer's weight is its own times `factor`."""

    factor: Tensor
    bias: Tensor


class Folding:
    """For layers with weights. It reads their adjustments once, and their parameters on every call.

    Args:
        equalized: with calibration's gains, which scale each layer's channels.
        corrected: with its corrections of the rounding too.
        drop_dead: a dead channel never varies, and its scale of `weight / sqrt(eps)` would take the other channels'
            levels. This makes it the constant that it is.
    """

    def __init__(
        self, nodes: Sequence[Node], device: torch.device, *, equalized: bool, corrected: bool, drop_dead: bool
    ) -> None:
        self.nodes, self.device, self._drop_dead = nodes, device, drop_dead
        self.shapes = [node.layer.op.weight_shape for node in nodes]  # type: ignore[attr-defined]
        self.sizes = [shape[0] for shape in self.shapes]
        self._constants: dict[Any, Tensor] = {}
        gained, shifted = ([node.state if used else STATELESS for node in nodes] for used in (equalized, corrected))
        self.gains = [_gains(node, state) for node, state in zip(nodes, gained, strict=True)]
        """For each layer, the constants that broadcast over its own weight, if it has any."""
        self.output_gain = self._flat([state.output_gain for state in gained], 1.0)
        self._bias_shift = self._flat([state.bias_shift for state in shifted], NO_BIAS)
        self._shifts = [_pruned(state.weight_shift, state) for state in shifted]
        self._own_shifts = [state.own_shift for state in shifted]
        self._biased = [bool(x.source.affines) or y.bias_shift is not None for x, y in zip(nodes, shifted, strict=True)]
        self._ones = [None if x.source.weight else x.source.own_weight(x.layer.op, device) for x in nodes]

    def own_weights(self) -> list[Tensor]:
        pairs = zip(self.nodes, self._ones, strict=True)
        own = [node.source.own_weight(node.layer.op, self.device) if ones is None else ones for node, ones in pairs]
        if shifted := present(self._own_shifts):
            sums = torch._foreach_add(picked(own, shifted), picked(self._own_shifts, shifted))
            for index, weight in zip(shifted, sums, strict=True):
                own[index] = weight
        return own

    def fold(self, join: Join = torch.cat) -> Folded:
        """Each layer's affines by their running statistics, with its gain and its bias's correction."""
        sources = [node.source for node in self.nodes]
        factor, bias = None, self._flat([source.bias() for source in sources], NO_BIAS, join)
        for depth in range(max(len(source.affines) for source in sources)):
            terms = [x.affines[depth].terms() if depth < len(x.affines) else _IDENTITY for x in sources]
            scale, shift = self.scale_and_shift(terms, self.sizes, join, self._drop_dead)
            factor, bias = _times(factor, scale), shift if bias is None else bias * scale + shift
        if self.output_gain is not None:
            factor, bias = _times(factor, self.output_gain), None if bias is None else bias * self.output_gain
        if self._bias_shift is not None:
            bias = self._bias_shift if bias is None else bias + self._bias_shift
        count = sum(self.sizes)
        return Folded(
            self.vector(1.0 if factor is None else factor, count), self.vector(0.0 if bias is None else bias, count)
        )

    def scale_and_shift(
        self, terms: Sequence[Terms], sizes: Sequence[int], join: Join = torch.cat, drop_dead: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Flat, in double and then rounded, as TI's importer has it."""
        *columns, epsilons = zip(*terms, strict=True)
        weight, bias, mean, variance = (join([*map(self.vector, column, sizes)]) for column in columns)
        if (key := (epsilons, *sizes)) not in self._constants:
            values = torch.tensor(epsilons, dtype=torch.float64, device="cpu")
            self._constants[key] = values.repeat_interleave(values.new_tensor(sizes).long()).to(self.device)
        eps = self._constants[key]
        scale = (variance + eps).sqrt_().reciprocal_()
        if drop_dead:
            scale *= variance > eps * _DEAD_VARIANCE
        scale = scale * weight
        return scale.float(), (bias - mean * scale).float()

    def weights(self, own: Sequence[Tensor], factors: Sequence[Tensor]) -> list[Tensor]:
        """New tensors: `own * gains * factors + shifts`."""
        weights = list(own)
        if gained := present(self.gains):
            for index, product in zip(
                gained, torch._foreach_mul(picked(own, gained), picked(self.gains, gained)), strict=True
            ):
                weights[index] = product
        if len(gained) == len(weights) and not torch.is_grad_enabled():
            torch._foreach_mul_(weights, list(factors))
        else:
            weights = list(torch._foreach_mul(weights, list(factors)))
        if shifted := present(self._shifts):
            torch._foreach_add_(picked(weights, shifted), picked(self._shifts, shifted))
        return weights

    def parameters(self, folded: Folded | None = None, weights: Sequence[Tensor] | None = None) -> list[Parameters]:
        """A caller that has the fold or the weights already passes them."""
        if not self.nodes:
            return []
        folded = folded or self.fold()
        weights = weights or self.weights(self.own_weights(), self.along_weights(folded.factor))
        return [
            Parameters(weight, bias if biased or node.source.bias() is not None else None, self.slope(node))
            for node, weight, bias, biased in zip(
                self.nodes, weights, folded.bias.split(self.sizes), self._biased, strict=True
            )
        ]

    def slope(self, node: Node) -> Tensor | None:
        assert isinstance(node.layer.op, ops.Weighted)
        return self.vector(node.source.slope(), node.layer.op.weight_shape[0]) if node.source.slope else None

    def along_weights(self, flat: Tensor) -> list[Tensor]:
        """Each layer's part, shaped to multiply its weight."""
        parts = zip(flat.view(-1, 1, 1, 1).split(self.sizes), self.shapes, strict=True)
        return [part if len(shape) == 4 else part.view(-1, *[1] * (len(shape) - 1)) for part, shape in parts]

    def vector(self, value: Any, size: int) -> Tensor:
        """`size` float32 values from a number, or from a tensor that has one value or all."""
        if not isinstance(value, Tensor):
            if (key := (str(value), size)) not in self._constants:
                self._constants[key] = torch.full((size,), value, dtype=torch.float32, device=self.device)
            return self._constants[key]
        return value.float() if value.shape == (size,) else value.to(self.device).float().flatten().expand(size)

    def _flat(self, parts: Sequence[Tensor | None], default: float, join: Join = torch.cat) -> Tensor | None:
        if not present(parts):
            return None
        return join([self.vector(default if x is None else x, size) for x, size in zip(parts, self.sizes, strict=True)])


def correct_weight(node: Node, weight: Tensor, drop_dead: bool) -> None:
    """Set the layer's correction so that it folds to this weight."""
    folding = Folding([node], weight.device, equalized=True, corrected=False, drop_dead=drop_dead)
    (own,), factors = folding.own_weights(), folding.along_weights(folding.fold().factor)
    (factor,) = folding.weights([torch.ones_like(own)], factors)
    node.state.weight_shift = None
    node.state.own_shift = (weight.view(own.shape) / factor - own).masked_fill_(factor == 0, 0).contiguous()


def move_bias_shifts(live: Sequence[Node], device: torch.device) -> None:
    """Into the running mean of each layer's first live BatchNorm, which takes them over. `eval()` stays the same."""
    nodes = [
        replace(
            node, source=replace(node.source, affines=tuple(dropwhile(lambda x: not x.is_live, node.source.affines)))
        )
        for node in live
        if node.state.bias_shift is not None
    ]
    if nodes:
        folding = Folding(nodes, device, equalized=True, corrected=False, drop_dead=True)
        shifts: list[Any] = [node.state.bias_shift for node in nodes]
        changes = (torch.cat(shifts) / folding.fold().factor).nan_to_num_(0, 0, 0).split(folding.sizes)
        torch._foreach_sub_([node.source.affines[0].terms().mean.data for node in nodes], changes)
        torch._foreach_zero_(shifts)


def present(values: Sequence[Any]) -> list[int]:
    return [index for index, value in enumerate(values) if value is not None]


def picked(values: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    return [values[index] for index in indices]


def _times(factor: Tensor | None, other: Tensor) -> Tensor:
    return other if factor is None else factor * other


def _pruned(values: Tensor | None, state: LayerState) -> Tensor | None:
    return values if values is None or state.keep is None else values * state.keep


def _gains(node: Node, gained: LayerState) -> Tensor | None:
    if gained.input_gain is None:
        return node.state.keep
    op, factors = node.layer.op, gained.input_gain.reciprocal()
    assert isinstance(op, ops.Weighted)
    if not isinstance(op, ops.Scale):
        (count, *rest), groups = op.weight_shape, op.groups if isinstance(op, ops.Filter) else 1
        factors = factors.view(groups, -1)
        if 1 < groups < count:
            factors = factors[:, None].expand(-1, count // groups, -1).flatten(0, 1)
        # With a factor for each tap too, torch's inner loop is a whole filter and not nine values.
        factors = factors.view(*factors.shape, *[1] * (len(rest) - 1)).expand(-1, *rest).contiguous()
    return _pruned(factors, node.state)
