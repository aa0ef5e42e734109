"""Round the parameters of all layers at once, on the grids of a plan that may be some steps old.

This is `Grid.codes` for lists of tensors, with gradients. The tests hold the two to the same codes. Under a plan
that is held, nothing is clamped: a weight that outgrows its grid is rounded a little too finely, until the next plan.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qemu_tidl.engine.folding import Folded, Folding, picked, present
from qemu_tidl.engine.node import Node
from qemu_tidl.engine.planning import Measured, Planned
from qemu_tidl.engine.readback import on_host, uploaded
from qemu_tidl.engine.source import Norm, Transform
from qemu_tidl.engine.training.layers import Encoded, Scaling, through_affines
from qemu_tidl.engine.training.links import Gradients, joined, linked, times
from qemu_tidl.fixed.arrays import almost_half, rows
from qemu_tidl.fixed.grid import Grid
from qemu_tidl.graph import ops
from qemu_tidl.runtime.operations import linear, per_channel
from qemu_tidl.targets.base import Parameters

_FINE = 2.0**20
"""A scale at which rounding a weight changes nothing that matters."""


class _Encoder:
    def __init__(self, folding: Folding, compiled: bool) -> None:
        self.folding, self.nodes, self._compiled = folding, folding.nodes, compiled
        self._bounds = list(pairwise(accumulate(folding.sizes, initial=0)))
        self._slopes: dict[int, tuple[Tensor, Tensor]] = {}
        # A product takes the layout of its first factor, so these ones lay a weight out as the activations are,
        # and its gradient as the parameter is. A convolution would otherwise copy it twice, and autograd once more.
        self._as_parameter = [self._filled(shape, torch.contiguous_format) for shape in folding.shapes]
        self._channels_last = [
            self._filled(shape, torch.channels_last) if _has_layout(node) else None
            for node, shape in zip(self.nodes, folding.shapes, strict=True)
        ]
        self._gains = [
            x if gains is None else gains.float() for x, gains in zip(self._as_parameter, folding.gains, strict=True)
        ]

    def _filled(self, shape: Sequence[int], layout: torch.memory_format) -> Tensor:
        if len(shape) < 4 or shape[1] == 1 or shape[2:] == (1, 1):
            return self.folding.vector(1.0, 1)
        return torch.empty(
            (1, *shape[1:]), device=self.folding.device, dtype=torch.float32, memory_format=layout
        ).fill_(1)

    def _laid_out(self, weights: list[Tensor]) -> list[Tensor]:
        if indices := present(self._channels_last):
            copies = torch._foreach_mul(picked(self._channels_last, indices), picked(weights, indices))
            for index, copy in zip(indices, copies, strict=True):
                weights[index] = copy
        if self._compiled:  # where both layouts are the same, the compiler goes by the strides
            return [x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in weights]
        return weights

    def _table(self, columns: Sequence[Sequence[Any]]) -> Tensor:
        """Flat vectors on the device, from each layer's numbers or per-channel arrays."""
        table = np.empty((len(columns[0]), self._bounds[-1][1]), np.float32)
        for (start, stop), column in zip(self._bounds, columns, strict=True):
            for row, values in zip(table, column, strict=True):
                row[start:stop] = values
        return uploaded(table, self.folding.device)

    def _hold_slopes(self, plan: Sequence[Planned], measured: Sequence[Measured]) -> None:
        for index, (planned, (statistics, *_)) in enumerate(zip(plan, measured, strict=True)):
            if statistics.slope is not None:
                exact, then = uploaded([planned.plan.formula.slope, statistics.slope], self.folding.device)
                self._slopes[index] = exact, then

    def _slope(self, index: int) -> Tensor | None:
        """The plan's, moved by as much as the parameter has since."""
        if index not in self._slopes:
            return None
        (exact, then), now = self._slopes[index], self.folding.slope(self.nodes[index])
        assert now is not None
        return exact + (now - then)


class LiveEncoder(_Encoder):
    """For layers whose BatchNorm normalizes by the batch. Their weights stay in the float layer's own units.

    The fold only decides each channel's grid here, so it is held with the plan.
    """

    def read(self) -> list[Tensor]:
        """The start of a step. It returns the tensors whose size the plan depends on."""
        self._own, self._chains = self.folding.own_weights(), self._scalings()
        return [*self._own, *(chain[-1].weight for chain in self._chains)]

    def parameters(self) -> list[Parameters]:
        self._folded = self.folding.fold()
        return self.folding.parameters(self._folded)

    def hold(self, plan: Sequence[Planned], measured: Sequence[Measured]) -> None:
        (factors,), columns, errors = on_host([self._folded.factor]), [], {}
        for index, ((node, (source, *_), (formula, grid, _), _), (start, stop)) in enumerate(
            zip(plan, self._bounds, strict=True)
        ):
            assert grid
            factor, scale, step = factors[start:stop], grid.scale * grid.factor, source.format.true_scale
            # A channel whose factor is zero keeps its float weights, so that the factor still gets a gradient.
            is_float = (abs(factor * scale) < 1 / _FINE**2) | isinstance(node.layer.op, ops.Scale)
            with np.errstate(divide="ignore", over="ignore"):
                code = np.where(is_float, step / _FINE, 1 / (factor * formula.accumulator_scale))
            levels = formula.accumulator_scale * formula.gain
            columns.append((np.where(is_float, 1, factor), np.where(is_float, _FINE, scale), code, levels))
            if isinstance(node.layer.op, ops.Scale):
                weight = measured[index].statistics.lowest
                error = grid.codes(weight) * formula.gain - weight * step * levels
                errors[index] = per_channel(uploaded(error, self.folding.device))
        table, gain = self._table(columns), self.folding.output_gain
        self._factors, self._scales, self._codes = map(self.folding.along_weights, table[:3])
        self._levels = [*(table[3] if gain is None else table[3] * gain).split(self.folding.sizes)] * 2
        steps = [planned.operands[0].format.true_scale for planned in plan]
        self._gradients = [*torch._foreach_mul(self._gains, steps), *self._levels]
        self._errors = errors
        self._hold_slopes(plan, measured)

    def encode(self, is_fresh: bool) -> list[Encoded]:
        own, chains, count = self._own, self._chains, len(self.nodes)
        del self._own, self._chains
        ends = [*(chain[-1].weight for chain in chains), *(chain[-1].bias for chain in chains)]
        with torch.no_grad():
            weights = self.folding.weights(own, self._factors)
            torch._foreach_mul_(weights, self._scales)
            torch._foreach_round_(weights)
            torch._foreach_mul_(weights, self._codes)
            values: Sequence[Tensor] = [*self._laid_out(weights), *torch._foreach_mul(ends, self._levels)]
        norms = [norm for chain in chains for *_, norm in chain if norm and not isinstance(norm, nn.SyncBatchNorm)]
        if norms:
            torch._foreach_add_([norm._buffers["num_batches_tracked"] for norm in norms], 1)
        sources = [*own, *ends]
        values = linked(values, [x.requires_grad for x in sources], sources, partial(times, self._gradients))
        return [
            Encoded(
                values[index],
                node.source.bias(),
                self._slope(index),
                None,
                [*chain[:-1], Scaling(values[count + index], values[2 * count + index], chain[-1].norm)],
                self._codes[index],
                self._errors.get(index),
            )
            for index, (node, chain) in enumerate(zip(self.nodes, chains, strict=True))
        ]

    def in_float(self) -> dict[Node, Transform]:
        """For each layer, what gives its sums without rounding, and without moving the running statistics."""

        def sums(node: Node, own: Tensor, gains: Tensor, chain: list[Scaling], x: Tensor) -> Tensor:
            op, bias, gain = node.layer.op, node.source.bias(), node.state.output_gain
            chain = chain if gain is None else [*chain, Scaling(gain, torch.zeros_like(gain))]
            return through_affines(
                op, linear(op, x, own * gains, None if bias is None else bias.float()), chain, track=False
            )

        parts = zip(self.nodes, self._own, self._gains, self._chains, strict=True)
        return {each[0]: partial(sums, *each) for each in parts}

    def _scalings(self) -> list[list[Scaling]]:
        """Each layer's affines, each in its own mode."""
        pairs = zip(self.nodes, self.folding.sizes, strict=True)
        return [[self._scaling(affine, size) for affine in node.source.affines] for node, size in pairs]

    def _scaling(self, affine: Any, size: int) -> Scaling:
        if not (isinstance(affine, Norm) and affine.is_live):
            return Scaling(*self.folding.scale_and_shift([affine.terms()], [size]))
        weight, bias = (1.0, 0.0) if isinstance(affine.module, nn.SyncBatchNorm) else affine.terms()[:2]
        return Scaling(self.folding.vector(weight, size), self.folding.vector(bias, size), affine.module)


class FoldedEncoder(_Encoder):
    """For layers that run as the device does. Under a fresh plan, their integers are exactly the device's.

    A bias's integers follow from rules that stay on the host. They are the plan's, moved by as much as the bias has.
    """

    def __init__(self, folding: Folding, compiled: bool) -> None:
        super().__init__(folding, compiled)
        # The gain in a convolution's gradient costs a pass over its weights this way, and not one over its outputs.
        self._gain_in_weight = [isinstance(node.layer.op, ops.Conv) and not compiled for node in self.nodes]

    def read(self) -> list[Tensor]:
        """The start of a step. It returns the tensors whose size the plan depends on."""
        self._are_used = [False] * len(self.nodes)
        self._own, self._folded = (
            self.folding.own_weights(),
            self.folding.fold(partial(joined, are_used=self._are_used)),
        )
        with torch.no_grad():
            self._weights = self.folding.weights(self._own, self.folding.along_weights(self._folded.factor))
        return self._weights

    def parameters(self) -> list[Parameters]:
        return self.folding.parameters(self._folded, self._weights)

    def hold(self, plan: Sequence[Planned], measured: Sequence[Measured]) -> None:
        columns, self._grids, self._has_bias = [], [], []
        for planned, (statistics, *_), in_weight in zip(plan, measured, self._gain_in_weight, strict=True):
            formula, grid, _ = planned.plan
            assert grid
            units, gain = formula.accumulator_scale, formula.gain if in_weight else 1
            exact, then = (0 if x is None else x for x in (formula.bias, statistics.bias))
            per_weight = planned.operands[0].format.true_scale * units * gain
            columns.append((grid.scale, gain, formula.gain, exact, then, units, per_weight, units * gain))
            self._grids.append(grid)
            self._has_bias.append(formula.bias is not None)
        # Weights that all round to zero, beside a far larger bias, would leave the layers before them no gradient.
        peaks = (np.maximum(-x.statistics.lowest, x.statistics.highest) for x in measured)
        layers = enumerate(zip(self._gain_in_weight, peaks, self._grids, strict=True))
        self._vanishing = [i for i, (in_weight, peak, grid) in layers if in_weight and (peak * grid.scale).max() < 1]
        table = self._table(columns)
        self._scales, self._weight_gains = map(self.folding.along_weights, table[:2])
        self.gains = table[2].view(-1, 1, 1).split(self.folding.sizes)
        """Each layer's output gain per channel."""
        self._exact_bias, self._bias_then, self._units, self._per_weight, self._per_bias = table[3:]
        self._faint = {
            i: uploaded(grid.faint, self.folding.device, bool)
            for i, grid in enumerate(self._grids)
            if grid.faint is not None
        }
        self._hold_slopes(plan, measured)

    def encode(self, is_fresh: bool) -> list[Encoded]:
        own, folded, codes, count = self._own, self._folded, self._weights, len(self.nodes)
        del self._own, self._folded, self._weights
        with torch.no_grad():
            unrounded = {i: codes[i] * self._scales[i] * self._weight_gains[i] for i in self._vanishing}
            codes = self._laid_out(self._rounded_(codes, is_fresh))
            weights = torch._foreach_mul(codes, self._weight_gains) if any(self._gain_in_weight) else codes
            weights = [unrounded.get(i, x) for i, x in enumerate(weights)]
            bias = torch.addcmul(self._exact_bias, folded.bias - self._bias_then, self._units)
        are_wanted = [any(getattr(x, "requires_grad", False) for x in node.source.state()) for node in self.nodes]
        rule = partial(self._gradients, own, folded, self._per_weight, self._per_bias, self._are_used)
        values = linked([*weights, *bias.split(self.folding.sizes)], are_wanted * 2, [*folded, *own], rule, own)
        return [
            Encoded(
                values[i],
                values[count + i] if self._has_bias[i] else None,
                self._slope(i),
                codes[i] if in_weight else None,
            )
            for i, in_weight in enumerate(self._gain_in_weight)
        ]

    def _rounded_(self, weights: list[Tensor], is_fresh: bool) -> list[Tensor]:
        grids: Sequence[Grid] = self._grids
        if any(grid.factor != 1 for grid in grids):
            torch._foreach_mul_(weights, [grid.factor for grid in grids])
        weights = [
            x if grid.peak is None or not is_fresh else grid.stretched_(x.contiguous())
            for x, grid in zip(weights, grids, strict=True)
        ]
        torch._foreach_mul_(weights, self._scales)
        if not is_fresh:
            torch._foreach_round_(weights)
            return weights
        for round_add in {grid.round_add for grid in grids}:
            _round_([x for x, grid in zip(weights, grids, strict=True) if grid.round_add == round_add], round_add)
        torch._foreach_clamp_min_(weights, [grid.low for grid in grids])
        torch._foreach_clamp_max_(weights, [grid.high for grid in grids])
        for index, is_faint in self._faint.items():
            firsts = weights[index].as_strided(is_faint.shape, weights[index].stride()[:1])
            firsts.masked_fill_(is_faint, grids[index].high)
        return weights

    def _gradients(
        self,
        own: list[Tensor],
        folded: Folded,
        per_weight: Tensor,
        per_bias: Tensor,
        are_used: list[bool],
        gradients: Gradients,
    ) -> Gradients:
        """A weight stands for `own * gains * factor * per_weight`, and a bias for `bias * per_bias`."""
        count, folding = len(own), self.folding
        of_own = times(self._gains, gradients[:count])
        are_used[:] = [gradient is not None for gradient in of_own]
        of_factor = of_bias = None

        def flat(parts: Gradients) -> Tensor:
            return torch.cat(
                [folding.vector(0.0 if x is None else x, n) for x, n in zip(parts, folding.sizes, strict=True)]
            )

        if folded.factor.requires_grad:
            of_factor = flat([None if x is None else rows(x).sum(1) for x in times(own, of_own)]) * per_weight
        if folded.bias.requires_grad:
            of_bias = flat(gradients[count:]) * per_bias
        slopes = folding.along_weights(folded.factor * per_weight)
        if torch.is_grad_enabled():
            return [of_factor, of_bias, *times(slopes, of_own)]
        if found := present(of_own):
            torch._foreach_mul_(picked(of_own, found), picked(slopes, found))
        return [of_factor, of_bias, *of_own]


def _has_layout(node: Node) -> bool:
    op = node.layer.op
    return isinstance(op, ops.Conv) and op.weight_shape[1] > 1 and op.window.kernel != (1, 1)


def _round_(values: list[Tensor], round_add: float | None) -> None:
    if round_add is None:
        torch._foreach_round_(values)
        return
    signs = torch._foreach_sign(values)
    torch._foreach_abs_(values)
    if round_add == 0.5:
        torch._foreach_add_(values, almost_half(4))
        torch._foreach_floor_(values)
    else:
        torch._foreach_copy_(values, [(x.double() + round_add).floor_() for x in values])
    torch._foreach_mul_(values, signs)
